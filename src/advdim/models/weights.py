"""Reading weights without running code from the file."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from advdim.errors import InputError, first_line


def unreadable(path: Path, error: BaseException) -> InputError:
    if not path.is_file():
        return InputError(f"{path} does not exist.")
    with path.open("rb") as file:
        head = file.read(200).lstrip().lower()
    if head.startswith((b"<!doctype", b"<html", b"<?xml")):
        return InputError(f"{path} is a web page, not a model. Download it again.")
    if head.startswith(b"version https://git-lfs"):
        return InputError(f"{path} is a Git LFS pointer, not a model. Run 'git lfs pull'.")
    if "Unsupported global" in str(error):
        return InputError(
            f"{path} holds Python objects, which could run code. Save model.state_dict() instead."
        )
    return InputError(f"{path} cannot be read and may be cut short: {first_line(error)}")


def without_architecture(path: Path) -> InputError:
    return InputError(f"{path} holds weights alone. Name their architecture: timm:NAME --weights {path}")


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        state = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each format fails in its own way
        raise unreadable(path, error) from error
    for wrapper in ("state_dict", "model_state_dict", "model", "net"):
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    if not isinstance(state, Mapping) or not state or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"{path} holds no state dict.")
    return {name.removeprefix("module.").removeprefix("_orig_mod."): tensor for name, tensor in state.items()}


def load_into(network: torch.nn.Module, state: dict[str, Tensor], path: Path) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        detail = " ".join(str(error).split()[5:])[:200]
        raise InputError(f"{path} does not fit this architecture: {detail}") from error
