"""A study's network as one safetensors file that describes itself."""

import copy
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from advdim import storage
from advdim.errors import InputError
from advdim.models import backbones
from advdim.models.carried import CHECKPOINT_KEY
from advdim.models.contract import Classifier
from advdim.models.defenses import behind
from advdim.models.denoiser import DnCNN
from advdim.models.jpeg import JPEG
from advdim.models.own_code import Code, own_backbone, own_defense, sketch
from advdim.models.weights import load_into, read_weights, unreadable, without_architecture
from advdim.upgrade.networks import upgraded_description

FORMAT_VERSION = 2  # only for a network that needs its author's code. Every other one is written as 1
STEADY_PASSES = 8  # a defense that draws one of a few choices seldom draws the same one so often
SAME_OUTPUTS = 2e-3  # relative to the largest; far above what another machine's arithmetic changes
FROZEN_PART, DENOISER_PART = "network.encoder.", "before.0."


def write_tensors(path: Path, state: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    storage.write_bytes(
        path, save({name: t.detach().cpu().contiguous().clone() for name, t in state.items()}, metadata)
    )


def digests_of(tensors: Iterable[Any]) -> list[str]:
    """Of their values, whatever file or device they came from. A state dict may hold other things too."""
    digests = []
    for tensor in filter(torch.is_tensor, tensors):
        values = (tensor.dequantize() if tensor.is_quantized else tensor).detach().cpu().contiguous()
        digests.append(storage.digest_of_bytes(values.flatten().view(torch.uint8).numpy().tobytes()))
    return digests


def weights_digest(model: torch.nn.Module) -> str:
    return storage.key_of(digests_of(model.state_dict().values()))


def save_checkpoint(
    path: Path,
    model: Classifier,
    backbone: str,
    regime: str | None = None,
    code: Mapping[str, Code] | None = None,
    **more: Any,
) -> None:
    """`code` is what built its "backbone", its "defense" or both. Only its name is stored.

    `more` joins the description.
    """
    front = next(iter(model.before), None)
    about: dict[str, Any] = {
        "format_version": FORMAT_VERSION if code else 1,
        "backbone": backbones.BACKBONES.get(backbone, backbone),
        "frozen": backbone in backbones.FROZEN,
        "classes": model.classes,
        "resolution": model.resolution,
        "channels": model.channels,
        "jpeg_quality": front.quality if isinstance(front, JPEG) else None,
        "regime": regime or model.regime,
    }
    if code:
        about |= {"code": {part: one.label for part, one in code.items()}, "outputs": _steady_outputs(model)}
    state = {
        name: t
        for name, t in model.state_dict().items()
        if not (about["frozen"] and name.startswith(FROZEN_PART))
    }
    write_tensors(path, state, {CHECKPOINT_KEY: json.dumps(about | more)})


def _steady_outputs(model: Classifier) -> list[float] | None:
    """By which to tell later that the same code was named. None if they are random."""
    assert isinstance(model.resolution, int)
    on_cpu = copy.deepcopy(model).cpu()
    first, *others = (sketch(on_cpu, model.resolution, model.channels) for _ in range(STEADY_PASSES))
    return first.tolist() if all(torch.equal(first, other) for other in others) else None


def read_metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise unreadable(path, error) from error


def needs_code(weights: str | Path | None) -> bool:
    """Whether this is a study's network that the user's own code built."""
    if not weights or (path := Path(weights).expanduser()).suffix.lower() != ".safetensors":
        return False
    return "code" in json.loads(read_metadata(path).get(CHECKPOINT_KEY, "{}"))


def load_checkpoint(path: Path, code: Sequence[Code] = ()) -> Classifier:
    """`code` builds its backbone, then its defense, where these are the user's own.

    Code that the file names is never run.
    """
    metadata = read_metadata(path)
    if CHECKPOINT_KEY not in metadata:
        raise without_architecture(path)
    about = upgraded_description(path, json.loads(metadata[CHECKPOINT_KEY]))
    if about["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} was written by a newer advdim (format {about['format_version']}). Upgrade to open it."
        )
    needed = about.get("code", {})
    if len(code) != len(needed):
        raise InputError(
            f"{path} needs the code of its {' and its '.join(needed)}, which runs only if you name it. Give "
            f"the model as {','.join(needed.values())} --weights {path}"
        )
    state, own = read_weights(path), dict(zip(needed, code, strict=True))
    classes, resolution, bands = about["classes"], about["resolution"], about.get("channels", 3)
    if "backbone" in own:
        model = own_backbone(own["backbone"], classes, resolution, bands)
    else:
        model = backbones.build(
            about["backbone"], classes, resolution, bands, frozen=about["frozen"], pretrained=False
        )
    if "defense" in own:
        model = behind(own_defense(own["defense"], resolution, bands), model)
    elif about["jpeg_quality"]:
        model = behind(JPEG(about["jpeg_quality"]), model)
    elif denoiser := {name: t for name, t in state.items() if name.startswith(DENOISER_PART)}:
        model = behind(DnCNN.from_state(denoiser, path), model)
    frozen = {
        name: t for name, t in model.state_dict().items() if about["frozen"] and name.startswith(FROZEN_PART)
    }
    load_into(model, frozen | state, path)
    if about.get("outputs"):
        trained = torch.tensor(about["outputs"])
        if not (sketch(model, resolution, bands) - trained).abs().max() <= SAME_OUTPUTS * trained.abs().max():
            raise InputError(
                f"With {' and '.join(one.name for one in code)}, {path} does not give the outputs that it "
                f"gave after training. Name {','.join(needed.values())} as it was then."
            )
    model.regime, model.fit = about["regime"], about["fit"]
    return model.eval()
