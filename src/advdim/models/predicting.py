"""A model's outputs on a few clean images, for the checks that come before any attack."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advdim.models.adapters import adapted, first_convolution_takes
from advdim.models.contract import (
    Classifier,
    Model,
    as_logits,
    device_of,
    evaluating,
    in_float32,
    scores_of,
)

BATCH = 16


def clean_logits(model: Model, images: Tensor, device: torch.device | None = None) -> Tensor:
    """(N, classes) on the CPU, computed in eval mode and float32. The model and the images stay untouched."""
    device = device or device_of(model) or images.device
    exact = adapted(in_float32(model, device), images[:1].to(device))
    with torch.no_grad(), evaluating(exact):
        scores = [(scores_of(exact(x.to(device, copy=True))), len(x)) for x in images.split(BATCH)]
    return torch.cat([as_logits(*batch).cpu() for batch in scores])


def channels_for(model: Model, size: Sequence[int], bands: int = 3) -> int:
    """How many to give it, of images with so many `bands`. Gray and RGB images count as 3."""

    def takes(channels: int) -> bool:
        try:
            clean_logits(model, torch.zeros(1, channels, *size))
        except (RuntimeError, ValueError, AssertionError, IndexError):
            return False
        return True

    stated = getattr(model, "channels", 3)
    if stated == 1 or (stated != 3 and isinstance(model, Classifier)):
        return stated
    if bands != 3 and takes(bands):
        return bands
    # It may make photos gray itself. A perceptron has no convolution to tell.
    flat = isinstance(model, nn.Module) and any(isinstance(layer, nn.Linear) for layer in model.modules())
    first = first_convolution_takes(model) or int(flat)
    return first if first and first != 3 and not takes(3) and takes(first) else 3
