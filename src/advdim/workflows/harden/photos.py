"""The photos of a hardening run: decoded once, and split so that no test photo is a copy of another's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advdim import storage
from advdim.data.collection import Photo, sample
from advdim.data.pixels import EIGHT_BIT, as_unit
from advdim.data.split import assign_splits
from advdim.data.store import Store
from advdim.errors import InputError
from advdim.progress import bar
from advdim.training.examples import Examples
from advdim.workflows.target.target import Target

CHUNK = 256  # photos in memory at once
THUMBNAIL = 16  # px
# Of a thumbnail's own contrast. Saving it again moves a large photo by about 0.01, and one of 32 px by 0.4 at
# most. Other images can be as near as that, but then many are: a copy is far nearer than the fifth nearest.
SAME_PHOTO, SAME_SMALL_PHOTO = 0.03, 0.45
NEIGHBORS, STANDS_OUT = 5, 0.35  # on MNIST and CIFAR-10 that ratio is over 0.48, and for copies under 0.3
COPY = "copy"  # the split of a test photo that looks the same as one that training saw


@dataclass(frozen=True)
class Split:
    photos: list[Photo]  # the readable ones, each with its split
    skipped: dict[str, str]
    pixels: Store  # a row for each photo

    def part(self, name: str, limit: int | None, seed: int) -> list[Photo]:
        return sample([photo for photo in self.photos if photo.split == name], limit, seed)

    def examples(self, photos: Sequence[Photo], target: Target) -> Examples:
        places = {photo.name: row for row, photo in enumerate(self.photos)}
        rows = np.array([places[photo.name] for photo in photos])
        labels = np.array([target.outputs[photo.label or ""] for photo in photos])
        return Examples(lambda at: self.pixels[rows[at]], labels, target.device)


def split_photos(target: Target, file: Path) -> Split:
    """`file` takes the pixels. A split that the source or the model's own training gave is kept."""
    (resolution,), skipped = target.resolutions, dict[str, str]()
    like = target.first(resolution).pixels
    store = Store(file, like.shape[1:], deep=like.dtype != np.uint8 or target.levels > EIGHT_BIT)
    identities, thumbnails = list[str](), list[Tensor]()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as out, bar("Decoding", len(target.photos)) as advance:
        for chunk in batched(target.photos, CHUNK):
            _, pixels, reasons = target.read(chunk, resolution)
            skipped |= reasons
            out.write(store.encoded(pixels))
            identities += [storage.digest_of_bytes(store.encoded(image)) for image in pixels]
            thumbnails.append(
                torch.nn.functional.adaptive_avg_pool2d(torch.tensor(as_unit(pixels)), THUMBNAIL)
            )
            advance(len(chunk))
    photos = [photo for photo in target.photos if photo.name not in skipped]
    photos = [replace(p, split="test") if p.split == COPY else p for p in photos]  # from an earlier hardening
    splits = np.array(assign_splits(photos, identities, target.settings.seed), object)
    small = torch.cat(thumbnails)
    tested, others = np.flatnonzero(splits == "test"), np.flatnonzero(splits != "test")
    splits[tested[copies(small[tested.tolist()], small[others.tolist()]).numpy()]] = COPY
    if missing := [name for name in ("validation", "test") if name not in splits]:
        raise InputError(f"Every {missing[0]} photo is a copy of one that training sees. Give other photos.")
    return Split(
        [replace(photo, split=split) for photo, split in zip(photos, splits, strict=True)],
        skipped,
        store,
    )


def copies(thumbnails: Tensor, others: Tensor) -> Tensor:
    """(N,) whether each is among the `others`, up to resizing and compression."""
    contrast = (thumbnails - thumbnails.mean((2, 3), keepdim=True)).flatten(1).norm(dim=1)
    others = others.flatten(1).double()  # cdist subtracts large squares
    count, parts = min(NEIGHBORS, len(others)), thumbnails.flatten(1).double().split(CHUNK)
    distances = torch.cat([torch.cdist(part, others).topk(count, largest=False).values for part in parts])
    nearest, usual = distances[:, 0], distances[:, -1]
    stands_out = (nearest <= STANDS_OUT * usual) & (nearest <= SAME_SMALL_PHOTO * contrast)
    return stands_out | (nearest <= SAME_PHOTO * contrast)
