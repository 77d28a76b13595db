"""From an .onnx file to a classifier."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from advdim.errors import InputError, first_line
from advdim.models.contract import Classifier, Levels, Model, Resolution
from advdim.models.exporting.description import KEY, as_described, parsed
from advdim.models.layout import Arranged, Layout, described, layout_of, squashed
from advdim.models.loaders.onnx import graphs
from advdim.models.loaders.onnx.conversion import converted, with_free_batch
from advdim.models.loaders.onnx.dequantizing import in_float32, is_half, is_quantized
from advdim.models.loaders.onnx.metadata import as_its_metadata_says
from advdim.models.twins import SMOOTH_TOLERANCE, Shared, Twinned, agree
from advdim.models.weights import unreadable

DTYPES = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.FLOAT16: torch.float16,
    onnx.TensorProto.DOUBLE: torch.float64,
    onnx.TensorProto.UINT8: torch.uint8,
}
# How far a twin's scores may lie from ONNX Runtime's, relative to their norm. A wrong conversion is off by
# about 1. A twin that rounds is the last resort, and one value that rounds the other way can upset many.
TOLERANCE, ROUNDING_TOLERANCE = 1e-3, 0.5
CHECKED_IMAGES, CHECKED_SIDE = 3, 224
log = logging.getLogger(__name__)


class Runtime(Shared):
    def __init__(self, graph: bytes, dtype: torch.dtype) -> None:
        self.graph, self.dtype = graph, dtype
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        # Its threads would go on spinning while PyTorch's work.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Runtime, (self.graph, self.dtype)

    def __call__(self, pixels: Tensor) -> Tensor:
        feed = {self.session.get_inputs()[0].name: pixels.detach().cpu().to(self.dtype).contiguous().numpy()}
        return torch.from_numpy(self.session.run(None, feed)[0]).float().to(pixels.device)


def load_onnx(path: Path, output: str | None, resolution: Resolution | None) -> Classifier:
    """`output` names the class scores, where the graph has several outputs."""
    try:
        model = onnx.load(path)
    except Exception as error:  # protobuf, the checker and external data each fail in their own way
        raise unreadable(path, error) from error
    if not model.graph.node:
        raise unreadable(path, EOFError("it holds no graph."))
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    about = parsed(metadata[KEY], path) if KEY in metadata else None
    image = graphs.image_input(model, path)
    if (dtype := DTYPES.get(image.type.tensor_type.elem_type)) is None:
        raise InputError(f"{path} must take pixels as floats or uint8, but takes {graphs.type_name(image)}.")
    layout = layout_of(graphs.shape_of(image), path, resolution, last=graphs.is_channels_last(model, image))
    scores = graphs.scores_output(model, output, path)
    notes = [f"The class scores are the output {scores!r} of {path.name}."] * (len(model.graph.output) > 1)
    squash, logits = graphs.behind_squash(model, scores)
    model = graphs.ending_at(model, logits)
    try:
        runtime = Runtime(model.SerializeToString(), dtype)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise InputError(f"ONNX Runtime cannot load {path}: {first_line(error)}") from error
    # Dynamic quantization takes its scales from the batch, so one image would change another's scores.
    singly = not layout.largest and any("DynamicQuantize" in node.op_type for node in model.graph.node)
    real = Arranged(runtime, replace(layout, largest=1) if singly else layout)
    before = [Levels()] if dtype == torch.uint8 else []
    network: nn.Module = real
    try:
        network = Twinned(real, _twin(model, real, layout, _samples(layout, resolution, before)))
        notes.append("Scores come from ONNX Runtime, and gradients from a PyTorch twin that agrees with it.")
    except Exception as error:  # the converter fails in many ways, and the graph can be attacked without it
        notes.append(f"{path.name} has no gradient, since it could not be converted: {first_line(error)}")
        log.warning(notes[-1])
    classifier = described(squashed(network, squash), layout, before, notes)
    return as_described(classifier, about) if about else as_its_metadata_says(classifier, metadata, path)


def _samples(layout: Layout, resolution: Resolution | None, before: list[Levels]) -> Tensor:
    """Smooth, as photos are: on white noise a quantized graph is far from what it was calibrated on."""
    coarse = torch.rand(CHECKED_IMAGES, layout.channels, 4, 4, generator=torch.Generator().manual_seed(0))
    size = layout.size or resolution or CHECKED_SIDE
    return nn.Sequential(*before)(nn.functional.interpolate(coarse, size, mode="bilinear"))


def _twin(model: onnx.ModelProto, real: Arranged, layout: Layout, samples: Tensor) -> Model:
    """The first of several conversions that agrees with ONNX Runtime, from the fastest to the most exact."""
    truth, smooth = real(samples), in_float32(model)

    def checked(graph: onnx.ModelProto, layout: Layout, tolerance: float) -> Model:
        twin = Arranged(converted(graph), layout)
        with torch.inference_mode(False), torch.enable_grad():
            images = samples.clone().requires_grad_()
            scores = twin(images)
            torch.autograd.grad(scores.sum(), images)
        if not agree(scores, truth, tolerance):
            raise ArithmeticError("its twin's scores differ from ONNX Runtime's.")
        return twin

    tolerance = SMOOTH_TOLERANCE if is_quantized(model) or is_half(model) else TOLERANCE
    if layout.largest:
        with suppress(Exception):  # whole batches are faster, where the graph lets itself be freed
            free = replace(layout, smallest=1, largest=None)
            return checked(with_free_batch(smooth, layout.largest), free, tolerance)
    try:
        return checked(smooth, layout, tolerance)
    except ArithmeticError:
        if not is_quantized(model):
            raise
    return checked(in_float32(model, rounding=True), real.layout, ROUNDING_TOLERANCE)
