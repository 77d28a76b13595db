"""Models that come as a graph: PyTorch's .pt2 and ONNX. Both must take pixels in [0,1]."""

import json
import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advdim.errors import InputError, import_extra
from advdim.models.contract import Classifier, Model, Resize, scores_of
from advdim.models.weights import unreadable


class Graph(nn.Module):
    """Runs a graph on any number of images, though it may take one batch size only."""

    def __init__(self, graph: Model, batch: int | None) -> None:
        super().__init__()
        self.graph, self.batch = graph, batch

    def train(self, mode: bool = True) -> "Graph":
        """An exported graph keeps the mode that it was exported in."""
        return self

    def forward(self, images: Tensor) -> Tensor:
        size = self.batch or max(2, len(images))  # a dynamic batch is exported as 2 or more
        padded = torch.cat([images, images[:1].expand(-len(images) % size, -1, -1, -1)])
        return torch.cat([scores_of(self.graph(part)) for part in padded.split(size)])[: len(images)]


def _wrapped(graph: Model, shape: Sequence[Any], path: Path) -> Classifier:
    if len(shape) != 4:
        raise InputError(f"{path} must take images of shape (N, C, H, W), but takes {tuple(shape)}.")
    batch, channels, height, width = (size if type(size) is int and size > 0 else None for size in shape)
    before = [Resize((height, width))] if height and width else []
    return Classifier(Graph(graph, batch), before, resolution=height, channels=channels or 3)


def load_pt2(path: Path) -> Classifier:
    logging.getLogger("torch.export").setLevel(logging.ERROR)  # it logs a traceback before it raises
    try:
        _refuse_pickles(path)
        program = torch.export.load(path)
    except InputError:
        raise
    except Exception as error:
        raise unreadable(path, error) from error
    name = program.graph_signature.user_inputs[0]
    example = next(node for node in program.graph.nodes if node.name == name).meta["val"]
    return _wrapped(program.module(), example.shape, path)


def _refuse_pickles(path: Path) -> None:
    """PyTorch would unpickle these parts with no restriction, so they must pass `weights_only` first."""
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if "aotinductor/" in name:
                raise InputError(f"{path} holds compiled code. Save the program with torch.export.save.")
            if name.endswith(".pt") and archive.getinfo(name).file_size:
                with archive.open(name) as part:
                    torch.load(part, map_location="cpu", weights_only=True)
            elif name.endswith("_config.json"):
                entries = json.loads(archive.read(name)).get("config", {}).values()
                if any(entry.get("use_pickle") for entry in entries):
                    raise InputError(
                        f"{path} holds pickled objects, which could run code. Export plain tensors."
                    )


class Onnx:
    """Scores with no gradient."""

    def __init__(self, session: Any, channels_last: bool) -> None:
        self.session, self.channels_last = session, channels_last
        self.input = session.get_inputs()[0]

    def __call__(self, images: Tensor) -> Tensor:
        pixels = images.detach().permute(0, 2, 3, 1) if self.channels_last else images.detach()
        pixels = pixels.half() if "float16" in self.input.type else pixels
        scores = self.session.run(None, {self.input.name: pixels.contiguous().cpu().numpy()})[0]
        return torch.from_numpy(scores).to(images.device)


def load_onnx(path: Path) -> Classifier:
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    try:
        session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    except Exception as error:
        raise unreadable(path, error) from error
    shape = session.get_inputs()[0].shape
    last = len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3)
    return _wrapped(Onnx(session, last), [shape[i] for i in (0, 3, 1, 2)] if last else shape, path)
