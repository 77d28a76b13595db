"""When the rows of an earlier run may stand for a model: only if it is provably the same."""

from importlib.metadata import version
from pathlib import Path

import torch

from advdim import storage
from advdim.attacks.attacker import Attacker
from advdim.models.checkpoint import digests_of

HUBS = ("timm", "torchvision", "hf")
FILES = (".pt2", ".onnx", ".safetensors")


def source_key(name: str) -> str | None:
    """What fixes the computation of the model `name`, besides its weights.

    None for a user's code. It may read any file or variable, and an edit may show on no image that we try.
    """
    hub, _, rest = name.partition(":")
    path = Path(name).expanduser()
    if hub.lower() in HUBS:
        files = sorted(Path(rest).glob("*.json")) if hub.lower() == "hf" else []
    elif path.suffix.lower() in FILES:
        # ONNX may keep its weights beside the graph, as NAME.onnx.data or NAME.data.
        beside = sorted(p for p in path.parent.glob("*data") if p.name.startswith(path.stem) and p.is_file())
        files = [path, *beside]
    else:
        return None
    libraries = [version(library) for library in ("torch", "torchvision", "timm")]
    return storage.key_of(name, libraries, [storage.digest_of(file) for file in files])


def fingerprint(attacker: Attacker) -> str:
    """Of a model's weights, of the constants of its preprocessing, and of its outputs on two images."""
    model, probe = attacker.model, attacker.probe
    with attacker.holding(0):
        outputs = [attacker.reference(image) for image in (probe, torch.rand_like(probe))]
    state = [*model.state_dict().values(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
    return storage.key_of(digests_of([*state, *outputs]), attacker.diagnosis.findings)
