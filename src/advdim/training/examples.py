"""Labelled images on disk, served as batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor, nn

SHIFT = 1 / 16  # of the side; more takes longer to learn than a fine-tune lasts


@dataclass(frozen=True)
class Examples:
    read: Callable[[np.ndarray], np.ndarray]  # positions to (N, C, H, W), in uint8 or in [0,1]
    labels: np.ndarray
    device: torch.device
    layout: torch.memory_format = torch.contiguous_format

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        pixels, labels = torch.from_numpy(self.read(rows)), torch.from_numpy(self.labels[rows])
        if self.device.type == "cuda":  # the host then reads the next batch while the GPU works on this one
            pixels, labels = (
                part.pin_memory().to(self.device, non_blocking=True) for part in (pixels, labels)
            )
        images = pixels.to(self.device).contiguous(memory_format=self.layout)
        return images / 255 if images.dtype == torch.uint8 else images, labels.to(self.device)

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in batched(range(len(self)), size):
            yield self.batch(np.array(rows))


def mirrored(images: Tensor) -> Tensor:
    flip = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(flip, images.flip(3), images)


def shifted(images: Tensor, share: float = SHIFT) -> Tensor:
    """Each image moved by whole pixels, up to `share` of its side. Its reflection fills the gap."""
    for axis in (2, 3):
        side = images.shape[axis]
        most, shape = int(share * side), [len(images), 1, 1, 1]
        by = torch.randint(-most, most + 1, shape, device=images.device)
        places = torch.arange(side, device=images.device).view([side] + [1] * (3 - axis))
        source = (side - 1 - (side - 1 - (places + by).abs()).abs()).expand_as(images)
        images = torch.gather(images, axis, source, out=torch.empty_like(images))
    return images


@torch.no_grad()
def laid_out(model: nn.Module, examples: Examples) -> torch.memory_format:
    """Move `model` to the examples' device, in eval mode, and return the layout that it now has.

    Channels-last convolves faster, but a network that calls `view` on its feature maps cannot take it, nor
    can one with 3-D kernels.
    """
    images = examples.batch(np.zeros(2, int))[0]
    model.to(examples.device).eval()
    try:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        model(images.contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return torch.contiguous_format
    return torch.channels_last
