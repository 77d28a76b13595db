"""Images that are in the caller's hands already: an array, a list, a Dataset or a DataLoader, one by one."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from advdim.data.images import Images
from advdim.data.pixels import as_tensor
from advdim.data.preprocessing import planes
from advdim.data.viewing import picture_of
from advdim.errors import InputError, first_line, lost_workers

IMAGE_KEYS = ("pixel_values", "image", "images", "img", "input", "inputs", "x")
LABEL_KEYS = ("label", "labels", "target", "targets", "class", "y")

type Label = int | str | None
type Sample = tuple[Tensor | Image.Image, Label]  # a tensor is (C, H, W)


def is_array(source: Any) -> bool:
    return hasattr(source, "__array__") and hasattr(source, "shape") and not isinstance(source, Image.Image)


def is_indexed(source: Any) -> bool:
    """Whether `source[i]` is its image number i, as with a map-style Dataset."""
    mapped = hasattr(source, "__getitem__") and isinstance(source, Sized)
    return mapped and not isinstance(source, IterableDataset | Mapping | list | tuple)


def is_block(source: Any) -> bool:
    """Whether it is one block of numbers already, nested lists of them included."""
    inner = source
    while isinstance(inner, list | tuple) and inner:
        inner = inner[0]
    return is_array(source) or isinstance(inner, int | float)


def refuse_shuffled(source: Any, what: str) -> None:
    if isinstance(source, DataLoader) and isinstance(source.sampler, RandomSampler):
        raise InputError(f"The loader shuffles, so the {what} would go to other images. Pass shuffle=False.")


def item_name(index: int) -> str:
    return f"item-{index}"


def class_names_of(source: Any) -> list[str]:
    while not hasattr(source, "classes") and hasattr(source, "dataset"):
        source = source.dataset
    classes = getattr(source, "classes", None)
    relabelled = getattr(source, "target_transform", None) is not None
    return [str(name) for name in classes] if isinstance(classes, list | tuple) and not relabelled else []


def values_of(image: Image.Image) -> np.ndarray:
    """(C, H, W), at its own size and depth."""
    picture = image if image.mode == "L" else picture_of(image)
    return planes(picture) if isinstance(picture, Image.Image) else np.ascontiguousarray(picture)


def count_of(source: Any) -> int | None:
    """The likely number of images. Only reading them all tells it for certain."""
    if isinstance(source, DataLoader):
        sampled = source.dataset if isinstance(source.dataset, IterableDataset) else source.sampler
        return len(sampled) if isinstance(sampled, Sized) else None
    return len(source) if isinstance(source, Sized) else None


def samples(source: Any) -> Iterator[Sample]:
    """Items may be images, (image, label) pairs or dicts, or batches of any of these."""
    if isinstance(source, Images):
        items: Iterable[Any] = [(source.images, source.labels)]
    elif is_array(source):
        if len(source.shape) != 4:
            raise InputError(f"Expected images of shape (N, C, H, W), got {tuple(source.shape)}.")
        items = (source[index] for index in range(len(source)))
    elif _is_batch(source):
        items = [source]
    elif isinstance(source, DataLoader):
        items = _loaded(source)
    elif is_indexed(source):
        items = (source[index] for index in range(len(source)))
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | str):
        items = source
    else:
        kind = type(source).__name__
        raise InputError(
            f"Expected images as a tensor, an array, a list, a Dataset or a DataLoader; got {kind}."
        )
    batched = isinstance(source, DataLoader) and source.batch_sampler is not None
    for item in items:
        if batched and isinstance(item, list) and isinstance(item[0], tuple | Mapping):  # left uncollated
            yield from (sample for part in item for sample in samples_of(part))
        else:
            yield from samples_of(item, batched=batched)


def _loaded(loader: DataLoader[Any]) -> Iterator[Any]:
    try:
        yield from loader
    except (RuntimeError, ConnectionError, EOFError) as error:
        if lost_workers(error):
            raise InputError(f"The DataLoader's workers stopped: {first_line(error)}") from error
        raise


def _is_batch(source: Any) -> bool:
    """One pair (images, labels), or a dict of them."""
    if isinstance(source, Mapping):
        return any(key in source for key in IMAGE_KEYS)
    if not isinstance(source, list | tuple) or len(source) != 2 or not is_array(source[0]):
        return False
    return len(source[0].shape) == 4 and len(getattr(source[1], "shape", ())) < 3


def samples_of(item: Any, *, batched: bool = False) -> Iterator[Sample]:
    image, label = _image_and_label(item)
    if isinstance(image, Image.Image):
        yield image, class_of(label)
        return
    if (
        isinstance(image, list | tuple)
        and image
        and (is_array(image[0]) or isinstance(image[0], Image.Image))
    ):
        batch: Any = image
    else:
        batch = as_tensor(image)
        if batch.ndim < 4 and not batched:
            batch, label = batch[None], [label]
    labels: Any = [None] * len(batch) if label is None else label
    if not hasattr(labels, "__len__") or getattr(labels, "shape", None) == ():
        labels = [labels]
    if len(labels) != len(batch):
        raise InputError(f"A batch of {len(batch)} images came with {len(labels)} labels.")
    for one, its in zip(batch, labels, strict=True):
        if not isinstance(one, Image.Image):
            one = as_tensor(one)
            one = one[None] if one.ndim == 2 else one
        yield one, class_of(its)


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image = next((key for key in IMAGE_KEYS if key in item), None)
        labels = [key for key in LABEL_KEYS if key in item]
        labels = labels or [key for key in item if "label" in str(key).lower() or "class" in str(key).lower()]
        if image is None or len(labels) > 1:
            raise InputError(
                f"Cannot tell the image and its class among the keys {', '.join(map(str, item))}. Return "
                "(image, label) pairs."
            )
        return item[image], item[labels[0]] if labels else None
    if isinstance(item, list | tuple) and item and not isinstance(item[-1], Image.Image):
        first = item[0][0] if isinstance(item[0], list | tuple) and item[0] else item[0]
        if is_array(first) or isinstance(first, Image.Image):
            return item[0], item[1] if len(item) > 1 else None
    return item, None


def class_of(label: Any) -> Label:
    """An index, a one-hot vector or a name."""
    if label is None or isinstance(label, str) or type(label) is int:
        return label
    values = as_tensor(label, "labels").flatten()
    values = indices_of(values[None]) if len(values) > 1 else values
    if values.shape != (1,) or not float(values[0]).is_integer():
        raise InputError(f"Expected a label as a class index or a one-hot vector, got {np.asarray(values)}.")
    return int(values[0])


def indices_of(labels: Tensor) -> Tensor:
    """One-hot rows become class indices. Anything else is returned as it is."""
    if labels.ndim != 2 or labels.shape[1] < 2:
        return labels
    marked = labels == 1
    if not (marked | (labels == 0)).all() or (marked.sum(1) != 1).any():
        raise InputError(
            "Expected labels as class indices, or one-hot with a single 1 in each row. For soft labels, pass "
            "labels.argmax(1)."
        )
    return marked.to(torch.uint8).argmax(1)
