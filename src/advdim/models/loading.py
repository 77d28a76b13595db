"""`advdim.load_model`: from a model's name to pixels in and logits out."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from advdim.errors import InputError, import_extra
from advdim.models.adapters import as_classifier as as_classifier
from advdim.models.checkpoint import load_checkpoint, needs_code
from advdim.models.contract import Classifier, Levels, Normalize, Resolution, device_of, resolution_of
from advdim.models.exporting.weights import around, bare_network, exported_description
from advdim.models.loaders.factory import load_factory
from advdim.models.loaders.factory import load_function as load_function
from advdim.models.loaders.huggingface import load_huggingface
from advdim.models.loaders.keras import load_keras
from advdim.models.loaders.pt2 import load_pt2
from advdim.models.own_code import Code, names_code, own_backbone
from advdim.models.weights import load_into, read_weights, without_architecture

FORMS = "timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, or a .pt2, .onnx, .keras or .safetensors file"
LIBRARIES = ("timm:", "torchvision:")
NORMALIZED = "Inside the model, pixels in [0,1] are normalized with"
UNNORMALIZED = "The model is given pixels in [0,1], with no normalization added."

type Statistic = float | Sequence[float]


def load_model(
    name: str | Path | Callable[..., Any] | Sequence[str | Callable[..., Any]],
    *,
    weights: str | Path | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    resolution: int | Sequence[int] | None = None,
    classes: Sequence[str] | None = None,
) -> Classifier:
    """Load a classifier in eval mode, with its own normalization inside.

    `name` is "timm:NAME", "torchvision:NAME", "hf:NAME", "file.py:factory", or the path of a .pt2, .onnx
    or .keras file or of a study's checkpoint. "model.onnx:NAME" names the output that holds the class scores.
    `weights` is a local checkpoint for timm, torchvision or a factory. For a study's network with a backbone
    or a defense of your own, it is the checkpoint, and `name` is that code, as it was given to the study.
    `mean` and `std`, of pixels in [0,1], replace the model's normalization or give it one. `resolution` is
    the size that it was trained at: one number, or (height, width). `classes` names its outputs, and makes
    CLIP or SigLIP a zero-shot classifier.
    """
    size, names = _checked_resolution(resolution), _checked_names(classes)
    file = Path(weights).expanduser() if weights else None
    if file and needs_code(file):
        given = name if isinstance(name, Sequence) or callable(name) else str(name)
        parts = given.split(",") if isinstance(given, str) else [given] if callable(given) else given
        model = load_checkpoint(file, [Code.of(part) for part in parts if callable(part) or names_code(part)])
    elif file and (about := exported_description(file)):
        model = _load_exported(str(name), file, about)
    else:
        model = _load(str(name), file, size, names)
    return described_by_user(model, mean=mean, std=std, resolution=size, classes=names).eval()


def described_by_user(
    model: Classifier,
    *,
    mean: Statistic | None,
    std: Statistic | None,
    resolution: int | Sequence[int] | None,
    classes: Sequence[str] | None,
) -> Classifier:
    """The same network, with whichever of these are given in place of its own."""
    model = normalized(model, mean, std)
    model.resolution = _checked_resolution(resolution) or model.resolution
    model.classes = _checked_names(classes) or model.classes
    return model


def _load_exported(name: str, path: Path, about: dict[str, Any]) -> Classifier:
    """`name` builds the network. All else is as the file describes it."""
    if about["factory_takes_classes"]:
        model = own_backbone(Code.of(name), about["classes"], about["resolution"])
    elif name.lower().startswith(LIBRARIES):
        model = _load(name, path, about["network_size"] and resolution_of(about["network_size"]), None)
    else:
        model = _load(name, None, None, about["classes"])
    load_into(network := bare_network(model), read_weights(path), path)
    model = around(network, about)
    model.notes.insert(0, f"The weights are those of {path.name}.")
    return model


def _load(name: str, weights: Path | None, size: Resolution | None, classes: list[str] | None) -> Classifier:
    """A loader is imported with its library, which takes seconds, only for a model of its kind."""
    hub, _, rest = name.partition(":")
    path = Path(name).expanduser()
    if hub.lower() == "timm":
        from advdim.models.loaders.timm import load_timm

        return load_timm(rest, weights, size)
    if hub.lower() == "torchvision":
        from advdim.models.loaders.torchvision import load_torchvision

        return load_torchvision(rest, weights)
    if names_code(name):
        return load_factory(name, weights)
    if weights:
        raise InputError("Local weights go with timm:NAME, torchvision:NAME or file.py:factory.")
    if hub.lower() == "hf":
        return load_huggingface(rest, classes, size)
    if graph := re.fullmatch(r"(.*\.onnx)(?::(.+))?", str(path) if path.is_file() else name, re.IGNORECASE):
        for package in ("onnx", "onnxruntime", "onnx2pytorch"):
            import_extra(package, "onnx")
        from advdim.models.loaders.onnx.loader import load_onnx

        return load_onnx(Path(graph[1]).expanduser(), graph[2], size)
    loaders = {".pt2": load_pt2, ".keras": load_keras, ".h5": load_keras}
    if path.suffix.lower() in loaders:
        return loaders[path.suffix.lower()](path, size)
    if path.suffix.lower() == ".safetensors":
        if not (about := exported_description(path)):
            return load_checkpoint(path)
        # A file may name a library's architecture, and neither code nor a repository.
        if not re.fullmatch(rf"({'|'.join(LIBRARIES)})[\w.-]+", about["architecture"] or ""):
            raise InputError(
                f"{path} holds weights alone. Give the model that they belong to, such as file.py:factory or "
                f"hf:NAME, with --weights {path}"
            )
        return _load_exported(about["architecture"], path, about)
    if path.is_file():
        read_weights(path)
        raise without_architecture(path)
    raise InputError(f"Cannot find the model {name!r}. Expected {FORMS}.")


def _checked_names(classes: Sequence[str] | None) -> list[str] | None:
    if isinstance(classes, str):
        raise InputError(f"Expected a list of class names, got {classes!r}.")
    return None if classes is None else [str(label) for label in classes]


def _checked_resolution(resolution: int | Sequence[int] | None) -> Resolution | None:
    if resolution is None:
        return None
    sides = np.atleast_1d(resolution)
    if sides.dtype.kind not in "iu" or sides.shape not in ((1,), (2,)) or sides.min() < 1:
        raise InputError(f"Expected the resolution in pixels, or (height, width); got {resolution!r}.")
    return resolution_of([sides[0], sides[-1]])


def normalized(model: Classifier, mean: Statistic | None, std: Statistic | None) -> Classifier:
    """The same network with `mean` and `std` in place of its own. Either may be None, to keep its own."""
    before = list(model.before)
    place = next((i for i, layer in enumerate(before) if isinstance(layer, Normalize)), len(before))
    own = before[place] if place < len(before) else Normalize([0.0], [1.0])
    assert isinstance(own, Normalize)
    in_levels = any(isinstance(layer, Levels) for layer in before)
    if mean is not None or std is not None:
        if in_levels:
            raise InputError("This model takes uint8 and normalizes inside. Leave out mean and std.")
        means = own.mean.flatten().tolist() if mean is None else _per_channel("mean", mean, model.channels)
        stds = own.std.flatten().tolist() if std is None else _per_channel("std", std, model.channels)
        if min(stds) <= 0:
            raise InputError(f"std must be positive, got {std}.")
        if mean is not None and max(means) > 1:
            raise InputError(f"mean and std are those of pixels in [0,1]: divide {mean} and its std by 255.")
        own = Normalize(means, stds).to(device_of(model) or "cpu")
        before[place : place + 1] = [own]
    result = model.rebuilt(before)
    result.notes = [note for note in model.notes if not note.startswith((NORMALIZED, UNNORMALIZED))]
    if place < len(before):
        result.notes.append(f"{NORMALIZED} {own.extra_repr()}.")
    else:
        result.notes.append("The model is given pixels as uint8." if in_levels else UNNORMALIZED)
    return result


def _per_channel(name: str, given: Statistic, channels: int) -> list[float]:
    try:
        values = np.asarray(given, float).flatten().tolist()
    except (TypeError, ValueError):
        values = []
    if len(values) not in (1, channels) or not all(map(math.isfinite, values)):
        count = "one number" if channels == 1 else f"one number or {channels}"
        raise InputError(f"Expected {name} to be {count}; got {given!r}.")
    return values
