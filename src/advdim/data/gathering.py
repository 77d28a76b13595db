"""Any source of images as one tensor, which is filled as the source is read and never copied."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler

from advdim import memory
from advdim.data.images import Images
from advdim.data.pixels import as_tensor, check_layout, unequal
from advdim.data.preprocessing import Preprocessing, planes
from advdim.data.streams import Label, count_of, is_array, samples
from advdim.data.viewing import as_rgb
from advdim.errors import InputError

GROWTH = 1.25  # of the buffer for a source of unknown length


def is_stream(source: Any) -> bool:
    """False for what is one block of numbers already, nested lists of them included."""
    inner = source
    while isinstance(inner, list | tuple) and inner:
        inner = inner[0]
    return not (is_array(source) or isinstance(source, Images) or isinstance(inner, int | float))


def refuse_shuffled(source: Any, what: str) -> None:
    if isinstance(source, DataLoader) and isinstance(source.sampler, RandomSampler):
        raise InputError(f"The loader shuffles, so the {what} would go to other images. Pass shuffle=False.")


def gathered(
    source: Any, preprocessing: Preprocessing | None = None, *, keep_bytes: bool = True
) -> tuple[Tensor, Any]:
    """The images, and the labels that came with them or None. A stream gives a tensor of the caller's own.

    PIL images go through any `preprocessing`. Without `keep_bytes`, a stream of uint8 gives float32.
    """
    if isinstance(source, Images):
        return source.images, source.labels
    if not is_stream(source):
        return as_tensor(source), None
    buffer, labels, expected = np.empty((0, 0, 0, 0), np.float32), list[Label](), count_of(source) or 1
    device = torch.device("cpu")
    for image, label in _as_tensors(source, preprocessing):
        if not labels:
            check_layout(image[None])
            kind = np.uint8 if keep_bytes and image.dtype == torch.uint8 else np.float32
            buffer, device = np.empty((0, *image.shape), kind), image.device
        if image.shape != buffer.shape[1:]:
            raise unequal(buffer.shape[1:], image.shape)
        if image.dtype != torch.uint8 and (buffer.dtype == np.uint8 or not image.is_floating_point()):
            raise InputError(
                f"Expected images of one type, float or uint8; number {len(labels)} is {image.dtype}."
            )
        if len(labels) == len(buffer):
            buffer = _grown(buffer, max(expected, int(GROWTH * len(buffer)) + 1))
        row = torch.from_numpy(buffer[len(labels)]).copy_(image)
        if image.dtype == torch.uint8 and row.is_floating_point():
            row.div_(255)
        labels.append(label)
    images = torch.from_numpy(buffer[: len(labels)]).to(device)
    return images, None if all(label is None for label in labels) else labels


def _grown(buffer: np.ndarray, count: int) -> np.ndarray:
    need = (count - len(buffer)) * buffer.itemsize * int(np.prod(buffer.shape[1:]))
    if need > memory.available():
        raise InputError(
            f"{count:,} such images need another {need / 2**30:.0f} GiB. Pass fewer, or use advdim.measure, "
            "which keeps none in memory."
        )
    if not len(buffer):
        return np.empty((count, *buffer.shape[1:]), buffer.dtype)
    buffer.resize((count, *buffer.shape[1:]), refcheck=False)  # in place; no view of it is used afterwards
    return buffer


def _as_tensors(source: Any, preprocessing: Preprocessing | None) -> Iterator[tuple[Tensor, Label]]:
    for image, label in samples(source):
        if isinstance(image, Image.Image):
            image = image if image.mode == "L" and not preprocessing else as_rgb(image)
            image = as_tensor(preprocessing.of_image(image) if preprocessing else planes(image))
        yield image, label
