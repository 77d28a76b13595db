"""A list of photos with their labels, before any of them is decoded."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import mode
from typing import Any

from advdim.errors import InputError
from advdim.limits import check_classes
from advdim.storage import KEY_LENGTH, key_of

# HEIC is listed so that such photos are reported as unreadable, not passed over in silence.
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm"}
SUFFIXES |= {".pgm", ".avif", ".heic", ".dcm", ".dicom", ".npy"}
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
NO_LABEL = "no label"
UNLABELLED_SPLIT = "its split has no labels"  # benchmarks withhold those of their test images


@dataclass(frozen=True)
class Cell:
    """Where an image lies in a table or an array."""

    shard: Any
    column: str
    row: int


@dataclass(frozen=True)
class Span:
    """Where the (C, H, W) pixels of an image that came from memory lie in a file."""

    offset: int
    shape: tuple[int, ...]
    dtype: str
    prepared: bool  # a tensor is a model's input already, while a PIL image is still a photo


@dataclass(frozen=True)
class Photo:
    name: str  # as the user knows it: relative to the folder, or as typed in the CSV
    path: Path
    label: str | None = None
    split: str | None = None
    digest: str = ""  # of the file's bytes. `decoding.inspected` sets it, and the next three
    side: int = 0  # the shorter one
    bands: int = 3  # 3 for a gray image too
    levels: int = 255  # steps from black to white
    white: int | None = None  # of its collection, for a type that does not tell it. See depth.py
    cell: Cell | None = None
    span: Span | None = None


@dataclass(frozen=True)
class Collection:
    photos: list[Photo]
    skipped: dict[str, str] = field(default_factory=dict)  # why each named file was left out
    order: list[str] = field(default_factory=list)  # all classes, if the source declares their order
    indexed: bool = False  # the source gave each label as a model's output, the place in `order`

    @property
    def classes(self) -> list[str]:
        """In the source's own order, or else in the one that torchvision's ImageFolder gives them."""
        labels = {photo.label for photo in self.photos if photo.label is not None}
        return [name for name in self.order if name in labels] if self.order else sorted(labels)

    @property
    def fingerprint(self) -> str:
        reordered = [self.order] if self.order != sorted(self.order) else []
        return key_of([(p.name, p.label, p.split, p.digest) for p in self.photos], *reordered)

    @cached_property
    def bands(self) -> int:
        """Those of most photos."""
        return mode(photo.bands for photo in self.photos)

    @cached_property
    def levels(self) -> int:
        """Those of the deepest photo, whose grid holds the others' too."""
        return max(photo.levels for photo in self.photos)

    def without(self, reasons: dict[str, str]) -> "Collection":
        kept = [photo for photo in self.photos if photo.name not in reasons]
        if not kept:
            name, reason = next(iter(reasons.items()))
            raise InputError(f"None of the {len(self.photos)} images can be used. {name}: {reason}")
        return replace(self, photos=kept, skipped=self.skipped | reasons)

    def sample(self, limit: int | None, seed: int) -> "Collection":
        return replace(self, photos=sample(self.photos, limit, seed))


def sample(photos: list[Photo], limit: int | None, seed: int) -> list[Photo]:
    """All photos in a seeded random order, or a stratified sample of `limit`."""
    if limit is None:
        return sorted(photos, key=lambda photo: sample_key(photo.name, seed))
    order = stratified([photo.name for photo in photos], [photo.label for photo in photos], seed)
    return [photos[place] for place in order[:limit]]


def stratified(names: Sequence[str], labels: Sequence[Hashable], seed: int) -> list[int]:
    """A seeded order of their places, in which any first part has the classes in their true proportions.

    A larger sample therefore extends a smaller, and finished work stays useful.
    """
    sizes, taken, positions = Counter(labels), Counter[Hashable](), dict[int, float]()
    # A class is spread evenly from a random start, so that one too rare for the sample has its fair chance.
    starts: dict[Hashable, float] = {}
    for place in sorted(range(len(names)), key=lambda place: sample_key(names[place], seed)):
        label = labels[place]
        if label not in starts:
            starts[label] = int(key_of(seed, "start", names[place]), 16) / 16**KEY_LENGTH
        positions[place] = (starts[label] + taken[label]) / sizes[label]
        taken[label] += 1
    return sorted(positions, key=positions.__getitem__)


def sample_key(name: str, seed: int) -> str:
    return key_of(seed, "sample", name)


def folded(name: str) -> str:
    """A name without the differences that people do not mean: case, spacing, a final period, encoding."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".\0")


def words(name: str) -> list[str]:
    """Those of "val_annotations", "trainLabels" or "train-00001", in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)]


def split_named_in(name: str) -> str | None:
    return next((SPLITS[word] for word in words(name) if word in SPLITS), None)


def collected(photos: list[Photo], skipped: dict[str, str], order: Sequence[str] = ()) -> Collection:
    """A collection in which each class has one spelling: the declared one, or else the most common."""
    if order and {photo.label for photo in photos} <= set(order):  # "A" and "a" may then be two classes
        check_classes(len(order))
        return Collection(photos, skipped, list(order))
    spelling: dict[str, str] = {}
    for label, _ in Counter(photo.label for photo in photos if photo.label is not None).most_common():
        spelling.setdefault(folded(label), label)
    check_classes(len(spelling))
    usual = {label: spelling[folded(label)] for label in {photo.label for photo in photos} if label}
    return Collection(
        [replace(p, label=usual[p.label]) if p.label and usual[p.label] != p.label else p for p in photos],
        skipped,
    )


def with_labels(photos: list[Photo], labels: Sequence[int | str | None], names: list[str]) -> Collection:
    """A number is the model's output, as it is in the user's own evaluation. A negative one is no label."""
    numbers = [label for label in labels if isinstance(label, int) and label >= 0]
    if numbers:
        check_classes(max(numbers))
        if max(numbers) >= len(names) or len(set(names)) < len(names):
            names = [str(index) for index in range(max(numbers) + 1)]
    named = [(names[y] if y >= 0 else None) if isinstance(y, int) else y for y in labels]
    if not any(named):
        return Collection(photos)
    kept = [replace(photo, label=label) for photo, label in zip(photos, named, strict=True) if label]
    labelled = {photo.split for photo in kept}
    skipped = {
        photo.name: NO_LABEL if photo.split in labelled else UNLABELLED_SPLIT
        for photo, label in zip(photos, named, strict=True)
        if not label
    }
    return Collection(kept, skipped, list(names), indexed=True) if numbers else collected(kept, skipped)


def conflicts(photos: list[Photo], identities: list[str]) -> list[list[str]]:
    """The names of each set of identical photos whose labels differ."""
    copies: dict[str, list[Photo]] = {}
    for photo, identity in zip(photos, identities, strict=True):
        copies.setdefault(identity, []).append(photo)
    return [[p.name for p in group] for group in copies.values() if len({p.label for p in group}) > 1]
