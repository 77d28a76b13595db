"""A study's network as one safetensors file that describes itself."""

import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from advdim import storage
from advdim.errors import InputError
from advdim.models import backbones
from advdim.models.contract import Classifier
from advdim.models.defenses import behind
from advdim.models.denoiser import DnCNN
from advdim.models.jpeg import JPEG
from advdim.models.weights import load_into, read_weights, unreadable, without_architecture

FORMAT_VERSION = 1
FROZEN_PART, DENOISER_PART = "network.encoder.", "before.0."


def write_tensors(path: Path, state: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    storage.write_bytes(
        path, save({name: t.detach().cpu().contiguous() for name, t in state.items()}, metadata)
    )


def save_checkpoint(path: Path, model: Classifier, backbone: str, regime: str | None = None) -> None:
    front = model.before[0]
    about = {
        "format_version": FORMAT_VERSION,
        "backbone": backbones.BACKBONES.get(backbone, backbone),
        "frozen": backbone in backbones.FROZEN,
        "classes": model.classes,
        "resolution": model.resolution,
        "jpeg_quality": front.quality if isinstance(front, JPEG) else None,
        "regime": regime or model.regime,
    }
    state = {
        name: t
        for name, t in model.state_dict().items()
        if not (about["frozen"] and name.startswith(FROZEN_PART))
    }
    write_tensors(path, state, {"advdim": json.dumps(about)})


def load_checkpoint(path: Path) -> Classifier:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except Exception as error:
        raise unreadable(path, error) from error
    if "advdim" not in metadata:
        raise without_architecture(path)
    about = json.loads(metadata["advdim"])
    if about["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} was written by a newer advdim (format {about['format_version']}). Upgrade to open it."
        )
    state = read_weights(path)
    model = backbones.build(
        about["backbone"], about["classes"], about["resolution"], frozen=about["frozen"], pretrained=False
    )
    if about["jpeg_quality"]:
        model = behind(JPEG(about["jpeg_quality"]), model)
    if denoiser := {name: t for name, t in state.items() if name.startswith(DENOISER_PART)}:
        model = behind(DnCNN.from_state(denoiser, path), model)
    frozen = {
        name: t for name, t in model.state_dict().items() if about["frozen"] and name.startswith(FROZEN_PART)
    }
    load_into(model, frozen | state, path)
    model.regime = about.get("regime")
    return model.eval()
