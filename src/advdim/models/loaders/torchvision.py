"""torchvision's classifiers, with published weights or those of a local file."""

from typing import Any

import torchvision
from torch import nn

from advdim.data.class_names import imagenet
from advdim.errors import InputError, first_line, suggestion
from advdim.models.contract import Classifier, Normalize, Resize
from advdim.models.recipes import TorchvisionRecipe
from advdim.models.weights import Weights, load_into

INCEPTIONS = ("googlenet", "inception_v3")
AUXILIARY_HEADS = ("aux1.", "aux2.", "AuxLogits.")  # they run in training only


def load_torchvision(name: str, weights: Weights | None) -> Classifier:
    name, _, tag = name.partition(".")
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise InputError(f"torchvision has no classifier {name!r}. {suggestion(name, known)}")
    try:
        published = torchvision.models.get_model_weights(name)[tag.upper() or "DEFAULT"]
        network: Any = None if weights else torchvision.models.get_model(name, weights=published)
    except (KeyError, OSError, RuntimeError) as error:
        raise InputError(f"Cannot load torchvision's {name}: {first_line(error)}") from error
    preset = published.transforms()
    steps = (preset.interpolation.value, preset.resize_size[0], preset.crop_size[0])
    notes, channels = [f"The weights are torchvision's {published}."], 3
    if weights:
        network, found, channels = _with_weights(name, weights)
        trained, origin = found.arguments, f"torchvision's {published}"
        if _by_reference_script(found):
            steps = (trained["interpolation"], trained["val_resize_size"], trained["val_crop_size"])
            origin = "the training arguments in that file"
        notes = [found.note, f"Preprocessing defaults come from {origin}."]
    if getattr(network, "transform_input", False):
        notes.append("The network has transform_input=True, as its pretrained weights do.")
    side = getattr(network, "image_size", preset.crop_size[0] if name.startswith("maxvit") else None)
    mean, std = (v if channels == 3 else [sum(v) / 3] for v in (preset.mean, preset.std))
    model = Classifier(
        network,
        [*([Resize((side, side))] if side else []), Normalize(mean, std)],
        classes=None if weights else imagenet()[1],
        resolution=side or steps[2],
        channels=channels,
        recipe=TorchvisionRecipe(*steps, channels),
        notes=notes,
        architecture=f"torchvision:{name}",
    )
    return found.behind_its_layer(model) if weights else model


def _by_reference_script(weights: Weights) -> bool:
    """Whether torchvision's references/classification/train.py wrote the file."""
    return {"interpolation", "val_resize_size", "val_crop_size"} <= weights.arguments.keys()


def _with_weights(name: str, weights: Weights) -> tuple[nn.Module, Weights, int]:
    options: dict[str, Any] = {}
    if name in INCEPTIONS:
        # torchvision turns transform_input on with pretrained weights, and a state dict does not record it.
        from_scratch = _by_reference_script(weights) and not weights.arguments.get("weights")
        options = {"aux_logits": False, "init_weights": False, "transform_input": not from_scratch}
    blank = torchvision.models.get_model(name, **options)
    weights = weights.of_network(blank.state_dict())
    head = [key for key in blank.state_dict() if key.endswith(".weight")][-1].removesuffix(".weight")
    if name.startswith("vit_") and "encoder.pos_embedding" in weights.state:
        patches = weights.state["encoder.pos_embedding"].shape[1] - 1
        options["image_size"] = round(patches**0.5) * blank.patch_size
    network = torchvision.models.get_model(name, num_classes=weights.outputs(head), **options)
    stem_name, stem = next((key, m) for key, m in network.named_modules() if isinstance(m, nn.Conv2d))
    if (channels := weights.weight(stem_name).shape[1]) != 3:
        stem.in_channels, stem.weight = channels, nn.Parameter(stem.weight.detach()[:, [0] * channels])
    state = {key: tensor for key, tensor in weights.state.items() if not key.startswith(AUXILIARY_HEADS)}
    load_into(network, state, weights.path)
    return network, weights, channels
