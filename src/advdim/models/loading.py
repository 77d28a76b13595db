"""`advdim.load_model`: from a model's name to pixels in and logits out."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from advdim.data.preprocessing import checked_size
from advdim.errors import InputError, import_extra
from advdim.models.adapters import as_classifier as as_classifier
from advdim.models.checkpoint import load_checkpoint, needs_code
from advdim.models.contract import Classifier, Resolution, resolution_of
from advdim.models.exporting.weights import around, bare_network, exported_description
from advdim.models.loaders.factory import load_factory
from advdim.models.loaders.factory import load_function as load_function
from advdim.models.loaders.huggingface import load_huggingface
from advdim.models.loaders.keras import load_keras
from advdim.models.loaders.pt2 import load_pt2
from advdim.models.normalizing import Statistic, in_bgr, normalized
from advdim.models.origin import TRAINED_SUFFIXES
from advdim.models.own_code import Code, names_code, own_backbone
from advdim.models.statements import statement_in
from advdim.models.weights import Weights, load_into, open_weights, read_weights, without_architecture

FORMS = "timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, or a .pt2, .onnx, .keras or .safetensors file"
LIBRARIES = ("timm:", "torchvision:")


def load_model(
    name: str | Path | Callable[..., Any] | Sequence[str | Callable[..., Any]],
    *,
    weights: str | Path | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    resolution: int | Sequence[int] | None = None,
    classes: Sequence[str] | None = None,
    bgr: bool = False,
) -> Classifier:
    """Load a classifier in eval mode, with its own normalization inside.

    Args:
        name: "timm:NAME", "torchvision:NAME", "hf:NAME" or "file.py:factory"; or the path of a .pt2, .onnx
            or .keras file or of a study's checkpoint. "model.onnx:NAME" names the output with the scores.
        weights: A local checkpoint for timm, torchvision or a factory. For a study's network with a backbone
            or a defense of your own, give the checkpoint here and that code as `name`.
        mean, std: The normalization, of pixels in [0,1]. It replaces the model's own, or gives it one.
        resolution: The size that it was trained at: one number, or (height, width).
        classes: The names of its outputs. They make CLIP or SigLIP a zero-shot classifier.
        bgr: For a network that takes blue first, as Caffe's do.
    """
    size, names = _checked_resolution(resolution), _checked_names(classes)
    file = Path(weights).expanduser() if weights else None
    if file and needs_code(file):
        given = name if isinstance(name, Sequence) or callable(name) else str(name)
        parts = given.split(",") if isinstance(given, str) else [given] if callable(given) else given
        model = load_checkpoint(file, [Code.of(part) for part in parts if callable(part) or names_code(part)])
    elif file and (about := exported_description(file)):
        model = _load_exported(str(name), file, about)
    elif file:
        model = _with_checkpoint(
            str(name), open_weights(file), mean=mean, std=std, resolution=size, classes=names
        )
    else:
        model = _load(str(name), None, size, names)
    source = file or Path(str(name)).expanduser()
    model.file = source if source.suffix.lower() in TRAINED_SUFFIXES else None
    return described_by_user(model, mean=mean, std=std, resolution=size, classes=names, bgr=bgr).eval()


def _with_checkpoint(name: str, weights: Weights, **told: Any) -> Classifier:
    said = statement_in(weights.entries, weights.path, **told)
    if names_code(name) and (said.mean or said.std):
        raise InputError(
            f"{weights.path} states the mean {said.mean} and the std {said.std}, and {name} may apply "
            "them itself. If it does, pass --mean 0 --std 1. If not, pass those values."
        )
    return said.applied_to(_load(name, weights, told["resolution"] or said.resolution, None), weights.path)


def described_by_user(
    model: Classifier,
    *,
    mean: Statistic | None,
    std: Statistic | None,
    resolution: int | Sequence[int] | None,
    classes: Sequence[str] | None,
    bgr: bool = False,
) -> Classifier:
    """The same network, with whichever of these are given in place of its own."""
    model = normalized(in_bgr(model) if bgr else model, mean, std)
    model.resolution = _checked_resolution(resolution) or model.resolution
    model.classes = _checked_names(classes) or model.classes
    return model


def _load_exported(name: str, path: Path, about: dict[str, Any]) -> Classifier:
    """`name` builds the network. All else is as the file describes it."""
    if about["factory_takes_classes"]:
        model = own_backbone(Code.of(name), about["classes"], about["resolution"], about["input_size"][0])
    elif name.lower().startswith(LIBRARIES):
        model = _load(
            name, open_weights(path), about["network_size"] and resolution_of(about["network_size"]), None
        )
    else:
        model = _load(name, None, None, about["classes"])
    load_into(network := bare_network(model), read_weights(path), path)
    model = around(network, about)
    model.notes.insert(0, f"The weights are those of {path.name}.")
    return model


def _load(
    name: str, weights: Weights | None, size: Resolution | None, classes: list[str] | None
) -> Classifier:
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
    return None if resolution is None else resolution_of(checked_size(resolution))
