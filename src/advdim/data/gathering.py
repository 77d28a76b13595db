"""Any source of images as one tensor, which is filled as the source is read and never copied."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler

from advdim.data.images import Images
from advdim.data.pixels import as_tensor, check_room, from_stored, laid_out, unequal
from advdim.data.preprocessing import Preprocessing, planes
from advdim.data.streams import Label, count_of, is_array, samples
from advdim.data.viewing import picture_of
from advdim.errors import InputError

GROWTH = 1.25  # between two checks of the free memory, for a source of unknown length


def is_stream(source: Any) -> bool:
    """False for what is one block of numbers already, nested lists of them included."""
    inner = source
    while isinstance(inner, list | tuple) and inner:
        inner = inner[0]
    return not (is_array(source) or isinstance(source, Images) or isinstance(inner, int | float))


def refuse_shuffled(source: Any, what: str) -> None:
    if isinstance(source, DataLoader) and isinstance(source.sampler, RandomSampler):
        raise InputError(f"The loader shuffles, so the {what} would go to other images. Pass shuffle=False.")


def gathered(source: Any, preprocessing: Preprocessing | None = None) -> tuple[Tensor, Any]:
    """The images, and the labels that came with them or None.

    PIL images go through any `preprocessing`.
    """
    if isinstance(source, Images):
        return source.images, source.labels
    if not is_stream(source):
        return as_tensor(source), None
    stream = _as_tensors(source, preprocessing)
    if (start := next(stream, None)) is None:
        return torch.empty(0, 0, 0, 0), None
    first = start[0]
    dtype = torch.uint8 if first.dtype == torch.uint8 else torch.float32
    row = torch.empty(first.shape, dtype=dtype)
    buffer = bytearray()  # it grows in place, where NumPy's resize makes a copy
    labels: list[Label] = []
    room = 0
    for image, label in chain([start], stream):
        _check_alike(image, row, len(labels))
        if len(labels) == room:
            room = max(count_of(source) or 1, int(GROWTH * room) + 1)
            check_room(room, (room - len(labels)) * row.nbytes)
        values = image.detach().to("cpu", dtype).contiguous()
        in_levels = image.dtype == torch.uint8 and values.is_floating_point()
        buffer += (values / 255 if in_levels else values).numpy().data
        labels.append(label)
    images = torch.from_numpy(np.frombuffer(buffer, row.numpy().dtype)).view(len(labels), *row.shape)
    return images.to(first.device), None if all(label is None for label in labels) else labels


def _check_alike(image: Tensor, row: Tensor, index: int) -> None:
    if image.shape != row.shape:
        raise unequal(row.shape, image.shape)
    if image.dtype != torch.uint8 and row.dtype == torch.uint8:
        raise InputError(f"Expected images of one type, float or uint8; number {index} is {image.dtype}.")


def _as_tensors(source: Any, preprocessing: Preprocessing | None) -> Iterator[tuple[Tensor, Label]]:
    for image, label in samples(source):
        if isinstance(image, Image.Image):
            image = as_tensor(_pixels_of(image, preprocessing))
        yield laid_out(image[None])[0], label


def _pixels_of(image: Image.Image, preprocessing: Preprocessing | None) -> np.ndarray:
    if preprocessing:
        return preprocessing.of_picture(picture_of(image, preprocessing.channels))
    picture = image if image.mode == "L" else picture_of(image)
    return planes(picture) if isinstance(picture, Image.Image) else from_stored(picture)
