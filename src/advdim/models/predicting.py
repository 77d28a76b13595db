"""A model's outputs on a few clean images, for the checks that come before any attack."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advdim.models.adapters import adapted
from advdim.models.contract import Model, as_logits, device_of, evaluating, in_float32, scores_of

BATCH = 16


def clean_logits(model: Model, images: Tensor, device: torch.device | None = None) -> Tensor:
    """(N, classes) on the CPU, computed in eval mode and float32. The model and the images stay untouched."""
    device = device or device_of(model) or images.device
    exact = adapted(in_float32(model, device), images[:1].to(device))
    with torch.no_grad(), evaluating(exact):
        scores = [(scores_of(exact(x.to(device, copy=True))), len(x)) for x in images.split(BATCH)]
    return torch.cat([as_logits(*batch).cpu() for batch in scores])


def takes_gray(model: Model, size: Sequence[int]) -> bool:
    """It says so, or it starts with a convolution of one channel and does not make photos gray itself."""
    if getattr(model, "channels", None) == 1:
        return True
    layers = model.modules() if isinstance(model, nn.Module) else ()
    if next((layer.in_channels for layer in layers if isinstance(layer, nn.Conv2d)), None) != 1:
        return False
    try:
        clean_logits(model, torch.zeros(1, 3, *size))
    except (RuntimeError, ValueError, AssertionError):
        return True
    return False
