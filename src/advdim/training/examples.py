"""Labelled images on disk, served as batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Examples:
    read: Callable[[np.ndarray], np.ndarray]  # positions to (N, 3, r, r) uint8
    labels: np.ndarray
    device: torch.device

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        pixels, labels = torch.from_numpy(self.read(rows)), torch.from_numpy(self.labels[rows])
        if self.device.type == "cuda":  # the host then reads the next batch while the GPU works on this one
            pixels, labels = (
                part.pin_memory().to(self.device, non_blocking=True) for part in (pixels, labels)
            )
        return pixels.to(self.device).contiguous(memory_format=torch.channels_last) / 255, labels.to(
            self.device
        )

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self), size):
            yield self.batch(np.arange(start, min(start + size, len(self))))


def mirrored(images: Tensor) -> Tensor:
    flip = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(flip, images.flip(3), images)
