"""A whole model as a .pt2 or an ONNX graph: pixels in [0,1] go in, in a batch of any size."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advdim.errors import import_extra
from advdim.models.contract import Classifier, Logits
from advdim.models.exporting.description import KEY, description

INPUT, OUTPUT = "images", "scores"
OPSET = 18  # the oldest that PyTorch's exporter writes without converting


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own affairs, and log a traceback before they raise."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _program(model: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    program = torch.export.export(model, (example.clone(),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds paths and source lines of this machine
    return program


def save_pt2(path: Path, model: Classifier, example: Tensor, **more: Any) -> Logits:
    """Returns the file as PyTorch alone runs it."""
    content = io.BytesIO()  # PyTorch's own writer aborts the process on a full disk
    with _quiet():
        torch.export.save(_program(model, example), content, extra_files={KEY: description(model, **more)})
        path.write_bytes(content.getbuffer())
        return torch.export.load(path).module()


def save_onnx(path: Path, model: Classifier, example: Tensor, **more: Any) -> Logits:
    """Returns the file as ONNX Runtime alone runs it."""
    for package in ("onnx", "onnxruntime", "onnxscript", "onnx2pytorch"):
        import_extra(package, "onnx")
    from advdim.models.loaders.onnx.loader import Runtime

    with _quiet():
        program = torch.onnx.export(
            _program(model, example),
            input_names=[INPUT],
            output_names=[OUTPUT],
            opset_version=OPSET,
            dynamic_shapes=[{0: "batch"}],
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.metadata_props[KEY] = description(model, **more)
    program.save(path, external_data=False)
    return Runtime(path.read_bytes(), torch.float32)


WRITERS: dict[str, Callable[..., Logits]] = {".pt2": save_pt2, ".onnx": save_onnx}
