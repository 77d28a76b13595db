"""The model contract: pixels in [0,1] go in, and logits of shape (N, classes) come out."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from advdim.errors import InputError

Model = Callable[[Tensor], Any]
Logits = Callable[[Tensor], Tensor]


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Resize(nn.Module):
    """Bilinear and antialiased, for networks that take one size only."""

    def __init__(self, size: Sequence[int]) -> None:
        super().__init__()
        self.size = tuple(size)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-2:] == self.size:
            return images
        shrinks = images.shape[-1] > self.size[-1] or images.shape[-2] > self.size[-2]
        return nn.functional.interpolate(images, self.size, mode="bilinear", antialias=shrinks)


class Classifier(nn.Module):
    """A network behind its preprocessing, with what is known of its classes and its input."""

    def __init__(
        self,
        network: Model,
        before: Sequence[nn.Module] = (),
        *,
        classes: Sequence[str] | None = None,
        resolution: int | None = None,
        channels: int = 3,
    ) -> None:
        super().__init__()
        self.before = nn.Sequential(*before)
        self.network = network
        self.classes = list(classes) if classes else None
        self.resolution = resolution
        self.channels = channels

    def forward(self, images: Tensor) -> Tensor:
        return scores_of(self.network(self.before(images)))


def scores_of(output: Any) -> Tensor:
    """The tensor of scores inside whatever a model returns."""
    if isinstance(output, Tensor):
        return output
    if hasattr(output, "logits"):
        return scores_of(output.logits)
    if isinstance(output, Mapping):
        named = [k for k in ("logits", "out", "output", "scores") if k in output] or list(output)
        if len(named) > 1 and "logits" not in named:
            raise InputError(f"The model returns {named}. Name its class scores 'logits'.")
        return scores_of(output[named[0]])
    if isinstance(output, tuple | list) and output:
        return scores_of(output[0])
    if hasattr(output, "__array__"):
        return torch.as_tensor(output)
    raise InputError(f"Expected the model to return class scores, got {type(output).__name__}.")


def as_logits(scores: Tensor, count: int) -> Tensor:
    """(N, classes) in float32. A single score z stands for the two classes (0, z)."""
    if count == 1 and scores.ndim < 2:  # the model squeezed its batch away
        scores = scores.reshape(1, -1)
    if scores.shape[:1] != (count,) or sum(size > 1 for size in scores.shape[1:]) > 1:
        raise InputError(f"Expected scores of shape ({count}, classes), got {tuple(scores.shape)}.")
    logits = scores.reshape(count, -1).float()
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def _tensors(model: Model) -> Iterator[Tensor]:
    return chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else iter(())


def device_of(model: Model) -> torch.device | None:
    return next((tensor.device for tensor in _tensors(model)), None)


def in_float32(model: Model, device: torch.device) -> Model:
    """The model itself if it computes in float32 on `device`, or else a converted copy."""
    if not isinstance(model, nn.Module) or all(
        t.device == device
        and not t.is_inference()
        and (t.dtype == torch.float32 or not t.is_floating_point())
        for t in _tensors(model)
    ):
        return model
    return copy.deepcopy(model).to(device, torch.float32)


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Hold a model in eval mode, then give each module its own mode back.

    A plain function may call modules that we cannot see, so those are caught as they run.
    """
    training: list[nn.Module] = []

    def hold(root: nn.Module, inputs: object = None) -> None:
        for module in root.modules():
            if module.training:
                training.append(module)
                module.training = False

    hook = None
    if isinstance(model, nn.Module):
        hold(model)
    if device_of(model) is None:
        hook = nn.modules.module.register_module_forward_pre_hook(
            lambda module, _: hold(module) if module.training else None
        )
    try:
        yield
    finally:
        if hook:
            hook.remove()
        for module in training:
            module.training = True
