"""Copies of one photo count once, or they would weigh on a figure and narrow its interval.

Copies whose labels differ count once for each label. A model can be right on only one of them, so a doubtful
label never flatters it.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import batched

import torch
from torch import Tensor

from advdim import storage
from advdim.data.collection import Photo

READ_AT_ONCE = 64  # images: few waits for a GPU, and little memory on the host


def firsts(identities: Iterable[Hashable]) -> list[bool]:
    """Whether each is the first of its kind."""
    places: dict[Hashable, int] = {}
    return [places.setdefault(identity, place) == place for place, identity in enumerate(identities)]


def distinct(photos: Sequence[Photo], *, in_each_split: bool = False) -> list[Photo]:
    """Of inspected photos, the first with each content and label."""
    first = firsts((photo.digest, photo.label, photo.split if in_each_split else None) for photo in photos)
    return [photo for photo, kept in zip(photos, first, strict=True) if kept]


def counted(images: Tensor, *labels: Tensor | None) -> Tensor:
    """(N,) bool, on the device of `images`: False for one that repeats an earlier one, and its `labels`."""

    def digests(pixels: Tensor) -> list[str]:
        return [storage.digest_of_bytes(one.tobytes()) for one in pixels.detach().cpu().float().numpy()]

    # One line of pixels tells most images apart, which saves reading the rest.
    contents = digests(images[:, 0, images.shape[2] // 2])
    seen = Counter(contents)
    for rows in batched((row for row, line in enumerate(contents) if seen[line] > 1), READ_AT_ONCE):
        for row, digest in zip(rows, digests(images[list(rows)]), strict=True):
            contents[row] = digest
    classes = [map(str, values.tolist()) for values in labels if values is not None]
    return torch.tensor(firsts(zip(contents, *classes, strict=True)), dtype=torch.bool, device=images.device)


def copies_note(count: int) -> list[str]:
    """A sentence for the reader, if there are copies."""
    who = "1 image is a copy of another" if count == 1 else f"{count:,} images are copies of others"
    return [f"{who}. Each photo counts once in every figure."] if count else []
