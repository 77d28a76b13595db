"""timm's models, with pretrained weights or those of a local file."""

from collections.abc import Sequence
from typing import Any

from timm.data import resolve_data_config

from advdim.data.class_names import imagenet
from advdim.errors import InputError
from advdim.models.backbones import create_timm
from advdim.models.contract import Classifier, Normalize, Resize, Resolution, resolution_of, size_of
from advdim.models.recipes import TimmRecipe
from advdim.models.weights import Weights, load_into

# The arguments of timm's train.py that decide what a network sees.
DATA_ARGUMENTS = ("input_size", "img_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")


def load_timm(name: str, weights: Weights | None, resolution: Resolution | None) -> Classifier:
    network = create_timm(name, pretrained=weights is None)
    if weights:
        found = weights.of_network(network.state_dict())
        return found.behind_its_layer(_with_weights(name, network, found, resolution))
    if not network.num_classes:
        raise InputError(f"{name} has no classifier head. Use it as a backbone in a study.")
    config = network.pretrained_cfg
    classes = config.get("label_names") or (imagenet()[1] if network.num_classes == 1000 else None)
    data = resolve_data_config(model=network)
    return timm_classifier(network, data, classes, [f"The weights are timm's pretrained ones for {name}."])


def _with_weights(name: str, blank: Any, weights: Weights, resolution: Resolution | None) -> Classifier:
    config = blank.pretrained_cfg
    # Another script may use the same words in another sense.
    trained = weights.arguments if "crop_pct" in weights.arguments else {}
    given = {key: trained[key] for key in DATA_ARGUMENTS if trained.get(key)}
    options = dict(trained.get("model_kwargs") or {}, global_pool=trained.get("gp"))
    options["num_classes"] = weights.outputs(_first(config["classifier"]))
    stem = weights.state.get(f"{_first(config.get('first_conv') or '')}.weight")
    channels = stem.shape[1] if stem is not None and _takes_pixels(blank, stem) else 3
    data = resolve_data_config(given | {"in_chans": channels}, config)
    if channels != 3:
        options["in_chans"] = channels
        data["input_size"] = (channels, *data["input_size"][1:])
    size = size_of(resolution) if resolution else tuple(data["input_size"][1:])
    if config.get("fixed_input_size") and size != tuple(config["input_size"][1:]):
        network = create_timm(name, pretrained=False, **(options | {"img_size": resolution_of(size)}))
        if not _fits(network, weights):  # trained at the usual size, to which photos are then resized
            network, size = create_timm(name, pretrained=False, **options), tuple(config["input_size"][1:])
        data["input_size"] = (data["input_size"][0], *size)
    else:
        network = create_timm(name, pretrained=False, **options)
    load_into(network, weights.state, weights.path)
    origin = "the training arguments in that file" if trained else f"timm's configuration of {name}"
    return timm_classifier(network, data, None, [weights.note, f"Preprocessing defaults come from {origin}."])


def _takes_pixels(blank: Any, stem: Any) -> bool:
    """Some stems rearrange the pixels first, and so have more channels than the image."""
    own = blank.state_dict()[f"{_first(blank.pretrained_cfg['first_conv'])}.weight"]
    return stem.ndim == 4 and own.shape[1] == 3


def _first(layers: str | Sequence[str]) -> str:
    return layers if isinstance(layers, str) else layers[0]


def _fits(network: Any, weights: Weights) -> bool:
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    return shapes == {name: tensor.shape for name, tensor in weights.state.items()}


def timm_classifier(
    network: Any, data: dict[str, Any], classes: list[str] | None, notes: list[str]
) -> Classifier:
    channels, *size = data["input_size"]
    # For other channels, timm averages the statistics of three.
    mean, std = (v if len(v) == channels else [sum(v) / len(v)] for v in (data["mean"], data["std"]))
    resize = [Resize(size)] if network.pretrained_cfg.get("fixed_input_size") else []
    recipe = TimmRecipe(data["interpolation"], data["crop_pct"], data["crop_mode"], tuple(mean), channels)
    return Classifier(
        network,
        [*resize, Normalize(mean, std)],
        classes=classes,
        resolution=resolution_of(size),
        channels=channels,
        recipe=recipe,
        notes=notes,
        architecture=(name := network.pretrained_cfg.get("architecture")) and f"timm:{name}",
    )
