"""A list of photos with their labels, before any of them is decoded."""

import unicodedata
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from advdim.errors import InputError
from advdim.limits import check_classes
from advdim.storage import key_of

# HEIC is listed so that such photos are reported as unreadable, not passed over in silence.
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm"}
SUFFIXES |= {".pgm", ".avif", ".heic"}
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(frozen=True)
class Photo:
    name: str  # as the user knows it: relative to the folder, or as typed in the CSV
    path: Path
    label: str | None = None
    split: str | None = None
    digest: str = ""  # of the file's bytes; set, with `side`, by `decoding.inspected`
    side: int = 0  # the shorter one


@dataclass(frozen=True)
class Collection:
    photos: list[Photo]
    skipped: dict[str, str] = field(default_factory=dict)  # why each named file was left out

    @property
    def classes(self) -> list[str]:
        """In the order that torchvision's ImageFolder gives them."""
        return sorted({photo.label for photo in self.photos if photo.label is not None})

    @property
    def fingerprint(self) -> str:
        return key_of([(p.name, p.label, p.split, p.digest) for p in self.photos])

    def without(self, reasons: dict[str, str]) -> "Collection":
        kept = [photo for photo in self.photos if photo.name not in reasons]
        if not kept:
            name, reason = next(iter(reasons.items()))
            raise InputError(f"None of the {len(self.photos)} images can be used. {name}: {reason}")
        return Collection(kept, self.skipped | reasons)

    def sample(self, limit: int | None, seed: int) -> "Collection":
        return replace(self, photos=sample(self.photos, limit, seed))


def sample(photos: list[Photo], limit: int | None, seed: int) -> list[Photo]:
    """A seeded sample in random order. A larger `limit` extends it, so finished work stays useful."""
    return sorted(photos, key=lambda photo: key_of(seed, "sample", photo.name))[:limit]


def folded(name: str) -> str:
    """A name without the differences that people do not mean: case, spacing, a final period, encoding."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".\0")


def collected(photos: list[Photo], skipped: dict[str, str]) -> Collection:
    """A collection in which each class has one spelling, the most common."""
    spelling: dict[str, str] = {}
    for label, _ in Counter(photo.label for photo in photos if photo.label is not None).most_common():
        spelling.setdefault(folded(label), label)
    check_classes(len(spelling))
    return Collection(
        [replace(p, label=spelling[folded(p.label)]) if p.label else p for p in photos], skipped
    )


def conflicts(photos: list[Photo], identities: list[str]) -> list[list[str]]:
    """The names of each set of identical photos whose labels differ."""
    copies: dict[str, list[Photo]] = {}
    for photo, identity in zip(photos, identities, strict=True):
        copies.setdefault(identity, []).append(photo)
    return [[p.name for p in group] for group in copies.values() if len({p.label for p in group}) > 1]
