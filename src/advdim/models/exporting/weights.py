"""A network's own state dict as safetensors, with all that goes before the network in its metadata."""

from pathlib import Path
from typing import Any

from torch import nn

from advdim.errors import InputError
from advdim.models.backbones import Probe
from advdim.models.checkpoint import read_metadata, write_tensors
from advdim.models.contract import Classifier, FlipChannels, Normalize, Resize
from advdim.models.exporting.description import KEY, as_described, description, parsed
from advdim.models.layout import Arranged
from advdim.models.own_code import OwnNetwork
from advdim.models.twins import Twinned

DESCRIBED = (Resize, Normalize, FlipChannels)  # in this order


def bare_network(model: Classifier) -> nn.Module:
    """As its own library or its author's code builds it."""
    network = model.network.built if isinstance(model.network, OwnNetwork) else model.network
    if not isinstance(network, nn.Module) or any(
        isinstance(part, Arranged | Twinned | Probe) for part in network.modules()
    ):
        raise InputError(
            "safetensors holds weights alone, and no other library builds this network. Export it as .pt2."
        )
    return network


def save_weights(path: Path, model: Classifier, **more: Any) -> None:
    network, layers = bare_network(model), list(model.before)
    found: dict[type, Any] = {}
    for kind in reversed(DESCRIBED):
        found[kind] = layers.pop() if layers and type(layers[-1]) is kind else None
    if layers:
        raise InputError(
            f"safetensors holds weights alone, and would lose the layer {type(layers[0]).__name__} in front "
            "of the network. Export it as .pt2 or .onnx."
        )
    normalize = found[Normalize]
    about = description(
        model,
        architecture=model.architecture,
        factory_takes_classes=isinstance(model.network, OwnNetwork),
        network_size=found[Resize] and found[Resize].size,
        mean=normalize and normalize.mean.flatten().tolist(),
        std=normalize and normalize.std.flatten().tolist(),
        bgr=bool(found[FlipChannels]),
        **more,
    )
    write_tensors(path, network.state_dict(), {KEY: about, "format": "pt"})  # transformers asks for the last


def exported_description(path: Path | None) -> dict[str, Any] | None:
    """None for any other file."""
    if path is None or path.suffix.lower() != ".safetensors" or not (text := read_metadata(path).get(KEY)):
        return None
    return parsed(text, path)


def around(network: nn.Module, about: dict[str, Any]) -> Classifier:
    """`network` behind the layers that its file describes."""
    before: list[nn.Module] = [Resize(about["network_size"])] if about["network_size"] else []
    before += [Normalize(about["mean"], about["std"])] if about["mean"] else []
    before += [FlipChannels()] if about["bgr"] else []
    return as_described(Classifier(network, before, architecture=about["architecture"]), about)
