"""A source that is drawn image by image, as a collection whose pixels fill one tensor with no copy."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from advdim.data.collection import Collection, Photo, with_labels
from advdim.data.pixels import as_tensor, check_room, from_stored, laid_out, unequal
from advdim.data.preprocessing import Preprocessing
from advdim.data.streams import Label, class_names_of, count_of, item_name, samples, values_of
from advdim.data.viewing import picture_of
from advdim.errors import InputError

GROWTH = 1.25  # between two checks of the free memory, for a source of unknown length


def gathered(
    source: Any, preprocessing: Preprocessing | None = None, *, labelled: bool = True
) -> tuple[Collection, Tensor]:
    """The images in the source's order. PIL images go through any `preprocessing`."""
    stream = _as_tensors(source, preprocessing)
    if (start := next(stream, None)) is None:
        return Collection([]), torch.empty(0, 0, 0, 0)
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
        labels.append(label if labelled else None)
    images = torch.from_numpy(np.frombuffer(buffer, row.numpy().dtype)).view(len(labels), *row.shape)
    nowhere = Path()
    photos = [Photo(item_name(index), nowhere) for index in range(len(labels))]
    return with_labels(photos, labels, class_names_of(source)), images.to(first.device)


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
    values = values_of(image)
    return values if values.dtype == np.uint8 else from_stored(values)
