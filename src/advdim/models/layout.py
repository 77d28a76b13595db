"""Graphs and foreign models take their images in many shapes, and some take one batch size only."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from advdim import limits
from advdim.data.pixels import has_channels_last
from advdim.data.preprocessing import Size
from advdim.errors import InputError
from advdim.models.contract import Classifier, Model, Resize, Resolution, resolution_of, size_of

CHANNELS = (1, 3)
SQUASHES: dict[str, Callable[[], nn.Module]] = {
    "softmax": partial(nn.Softmax, 1),
    "logsoftmax": partial(nn.LogSoftmax, 1),
    "sigmoid": nn.Sigmoid,
}


@dataclass(frozen=True)
class Layout:
    channels: int
    size: Size | None  # None where any will do
    channels_last: bool
    rank: int  # 4; 3, with no axis for channels, or none for the batch; 2, flat
    smallest: int = 1  # batch
    largest: int | None = None
    flat: tuple[int, ...] = ()  # the shape of one flat image

    def arranged(self, images: Tensor) -> Tensor:
        """(N, C, H, W) as the model takes it."""
        pixels = images.permute(0, 2, 3, 1).contiguous() if self.channels_last else images
        if self.rank == 3:
            return images[:, 0] if self.channels == 1 else pixels[0]
        return pixels.reshape(-1, *self.flat) if self.rank == 2 else pixels

    @property
    def notes(self) -> list[str]:
        order = "height, width, channels" if self.channels_last else "channels, height, width"
        return [f"The model takes flat images, read in the order {order}."] * (self.rank == 2 < self.channels)


def layout_of(
    shape: Sequence[Any], name: object, resolution: Resolution | None, *, last: bool = False
) -> Layout:
    """From an input's shape, where all but a positive int is free. `last` is the order of a flat one."""
    sizes = [size if type(size) is int and size > 0 else None for size in shape]
    rank = len(sizes)
    long = [size for size in sizes[1:] if size != 1]
    if rank == 3 and 3 in (sizes[0], sizes[2]):
        sizes = [1, *sizes]
    elif len(long) == 1 and long[0] and rank <= 4:  # flat, perhaps with axes of size 1 left over
        channels, *size = _unflattened(long[0], name, resolution)
        flat = tuple(size or 1 for size in sizes[1:])
        return Layout(channels, (size[0], size[1]), last, 2, sizes[0] or 1, sizes[0], flat)
    if len(sizes) == 4:
        known = [size or limits.MAX_RESOLUTION for size in sizes[1:]]
        last = (sizes[3] in CHANNELS and sizes[1] not in CHANNELS) or (
            bool(sizes[3]) and has_channels_last(known)
        )
        bands, height, width = (sizes[3], *sizes[1:3]) if last else sizes[1:]
    elif rank == 3:
        last, (bands, height, width) = False, (1, *sizes[1:])
    else:
        raise InputError(f"{name} must take images, but takes the shape {tuple(shape)}.")
    return Layout(
        bands or 3, (height, width) if height and width else None, last, rank, sizes[0] or 1, sizes[0]
    )


def _unflattened(count: int, name: object, resolution: Resolution | None) -> tuple[int, int, int]:
    for channels in CHANNELS:  # no count is both a square and three times a square
        side = math.isqrt(count // channels)
        height, width = size_of(resolution or side)
        if channels * height * width == count:
            return channels, height, width
    raise InputError(
        f"{name} takes flat images of {count} numbers. Give their height and width as its resolution."
    )


class Arranged(nn.Module):
    """Runs a model on any number of (N, C, H, W) images, whatever its layout."""

    def __init__(self, model: Model, layout: Layout) -> None:
        super().__init__()
        self.model, self.layout = model, layout

    def forward(self, images: Tensor) -> Tensor:
        if torch.compiler.is_exporting() and not self.layout.largest:  # a split would fix the batch size
            return self.model(self.layout.arranged(images))
        scores = []
        for part in images.split(self.layout.largest or max(1, len(images))):
            missing = self.layout.smallest - len(part)
            padded = torch.cat([part, part[:1].expand(missing, -1, -1, -1)]) if missing > 0 else part
            output = self.model(self.layout.arranged(padded))
            scores.append((output.reshape(len(padded), -1) if output.ndim < 2 else output)[: len(part)])
        return scores[0] if len(scores) == 1 else torch.cat(scores)


def squashed(network: nn.Module, squash: str | None) -> nn.Module:
    """A graph's last softmax or sigmoid is cut off and repeated here, where the attack can see behind it."""
    return nn.Sequential(network, nn.Flatten(), SQUASHES[squash]()) if squash else network


def described(
    network: Model, layout: Layout, before: Sequence[nn.Module], notes: Sequence[str]
) -> Classifier:
    return Classifier(
        network,
        [*([Resize(layout.size)] if layout.size else []), *before],
        resolution=resolution_of(layout.size) if layout.size else None,
        channels=layout.channels,
        notes=[*notes, *layout.notes],
    )
