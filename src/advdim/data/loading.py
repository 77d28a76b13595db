"""`advdim.load_images`."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from advdim import devices
from advdim.data.class_names import WORDNET_ID, imagenet, map_classes
from advdim.data.decoding import FITS, decode_all
from advdim.data.listing import list_images
from advdim.errors import InputError, choose
from advdim.limits import check_resolution


@dataclass(frozen=True, repr=False)
class Images:
    images: Tensor  # (N, 3, r, r) in [0,1]
    labels: Tensor | None  # (N,) indices into `classes`; None for unlabelled photos
    classes: list[str]
    files: list[str]
    splits: list[str | None]  # as the source gives them
    skipped: dict[str, str]  # why each unreadable file was left out

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        return (
            f"{len(self)} images of {self.images.shape[-1]} px, {len(self.classes)} classes, "
            f"{len(self.skipped)} left out"
        )


def load_images(
    source: str | Path,
    resolution: int = 224,
    *,
    classes: list[str] | None = None,
    fit: str = "squash",
    limit: int | None = None,
    seed: int = 0,
) -> Images:
    """Load a whole collection into memory.

    Labels follow `classes` (such as `model.classes`) if given. Otherwise numbers stand for themselves,
    WordNet ids for their ImageNet-1k index, and names for their place in alphabetical order.
    `fit` is "squash" for the whole photo or "crop" for its central square. `limit` takes a seeded sample.
    """
    everything = list_images(source)
    collection = everything if limit is None else everything.sample(limit, seed)
    need = 15 * len(collection.photos) * check_resolution(resolution) ** 2
    if need > devices.free_memory(torch.device("cpu")):
        raise InputError(
            f"These images need {need / 2**30:.0f} GiB. Pass a limit, or stream them with advdim.measure."
        )
    pixels, reasons = decode_all(collection.photos, resolution, choose("fit", fit, FITS))
    collection = collection.without(reasons)
    if collection.skipped:
        name, reason = next(iter(collection.skipped.items()))
        warnings.warn(f"{len(collection.skipped)} files left out, such as {name} ({reason}).", stacklevel=2)

    labels, names = None, list(classes or ())
    if everything.classes:
        mapping, _ = map_classes(everything.classes, len(classes) if classes else None, classes)
        labels = torch.tensor([mapping[photo.label or ""] for photo in collection.photos])
        if not classes:
            by_id = WORDNET_ID.fullmatch(everything.classes[0]) and max(mapping.values()) >= len(mapping)
            names = list(imagenet()[0]) if by_id else [str(i) for i in range(max(mapping.values()) + 1)]
            for label, index in mapping.items():
                names[index] = label
    photos = collection.photos
    images = torch.from_numpy(pixels) / 255
    return Images(
        images, labels, names, [p.name for p in photos], [p.split for p in photos], collection.skipped
    )
