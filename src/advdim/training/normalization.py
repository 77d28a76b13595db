"""Keeping batch normalization's running statistics true to the weights and the photos at hand."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from advdim.models.contract import Logits

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
MOMENTUM = 0.1  # PyTorch's. At TensorFlow's 0.01, the statistics lag the weights by a whole short fine-tune


def norms_of(network: nn.Module) -> list[Any]:
    return [m for m in network.modules() if isinstance(m, NORMS) and m.track_running_stats]


@contextmanager
def momentum(norms: list[Any], value: float | None) -> Iterator[None]:
    """With None, every batch counts alike."""
    before = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = value
    try:
        yield
    finally:
        for norm, own in zip(norms, before, strict=True):
            norm.momentum = own


@torch.no_grad()
def refresh_statistics(norms: list[Any], model: Logits, batches: Iterable[Tensor]) -> None:
    """Estimate them anew. `model` is in eval mode, so that dropout does not widen them."""
    if not norms:
        return
    with momentum(norms, None):
        for norm in norms:
            norm.reset_running_stats()
            norm.training = True
        for images in batches:
            model(images)
        for norm in norms:
            norm.training = False
