"""A hierarchical data set: the same photos and the same split at every resolution, kept on disk."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from advdim import storage
from advdim.data.collection import Collection, Photo, conflicts
from advdim.data.copies import firsts
from advdim.data.decoding import attempts, picture
from advdim.data.pixels import EIGHT_BIT
from advdim.data.preprocessing import Preprocessing
from advdim.data.split import assign_splits
from advdim.data.store import Store
from advdim.data.viewing import DRAFT_UP_TO, read
from advdim.errors import InputError
from advdim.limits import check_resolution

LADDER = (64, 128, 256, 400)
FEW = 0.05  # the share of photos that the default top rung may leave out
TOO_MANY = 0.25


@dataclass(frozen=True)
class Ladder:
    collection: Collection  # every photo has its split
    rows: dict[str, int]  # each photo's row in every rung
    rungs: dict[int, Store]
    conflicts: list[list[str]]
    key: str
    copies: frozenset[str] = frozenset()  # the held-out photos that repeat another, and are in no figure

    def photos(self, split: str) -> list[Photo]:
        return [p for p in self.collection.photos if p.split == split and p.name not in self.copies]

    def dimension(self, resolution: int) -> int:
        return self.collection.bands * resolution**2

    def rows_of(self, photos: Sequence[Photo]) -> np.ndarray:
        return np.array([self.rows[photo.name] for photo in photos], dtype=int)

    def labels_of(self, photos: Sequence[Photo]) -> np.ndarray:
        index = {name: i for i, name in enumerate(self.collection.classes)}
        return np.array([index[photo.label or ""] for photo in photos], dtype=int)


def fit_ladder(collection: Collection, resolutions: Sequence[int] | None) -> tuple[Collection, list[int]]:
    """The rungs, and the (inspected) photos that hold the top one. Nothing is ever upsampled."""
    sides = sorted(photo.side for photo in collection.photos)
    held = sides[int(FEW * len(sides))]
    if not resolutions:
        top = min(LADDER[-1], held)
        resolutions = [r for r in LADDER if r * 1.1 < top] + [top]
    rungs = sorted({check_resolution(r) for r in resolutions})
    small = {
        p.name: f"{p.side} px on its short side, under the top rung"
        for p in collection.photos
        if p.side < rungs[-1]
    }
    if len(small) > TOO_MANY * len(sides):
        raise InputError(
            f"{len(small)} of {len(sides)} photos are smaller than {rungs[-1]} px, and upsampling adds no "
            f"information. Use resolutions up to {held}."
        )
    return collection.without(small), rungs


def _files(
    collection: Collection, resolutions: Sequence[int], folder: Path, fit: str
) -> tuple[dict[int, Store], Path]:
    """The rungs, and the index of what decoding found in each photo."""
    key, deep = (
        storage.key_of([photo.digest for photo in collection.photos], fit),
        collection.levels > EIGHT_BIT,
    )
    suffix = ".f32" if deep else ".u8"
    rungs = {r: Store(folder / f"{key}-{r}{suffix}", (collection.bands, r, r), deep) for r in resolutions}
    return rungs, folder / f"{key}.json"


def _outcomes(index: Path, count: int) -> list[dict[str, str]] | None:
    """What decoding found in each photo, if the index is there and whole."""
    outcomes = storage.read_json(index, list)
    return outcomes if len(outcomes) == count else None


def _decoded(photo: Photo, resolutions: Sequence[int], bands: int, fit: str) -> tuple[list[np.ndarray], str]:
    """The photo at each resolution, and an identity that is the same for the same pixels in any file."""
    drafts = {True, *(r <= DRAFT_UP_TO for r in resolutions)}
    views = {
        draft: picture(photo) if photo.span else read(photo.path, bands, draft=draft) for draft in drafts
    }
    rungs = [
        Preprocessing((r, r), bands, fit).of_picture(views[r <= DRAFT_UP_TO], photo.white)
        for r in resolutions
    ]
    return rungs, storage.digest_of_bytes(views[True].tobytes())


def build_ladder(
    collection: Collection, resolutions: Sequence[int], folder: Path, *, fit: str, seed: int
) -> Ladder:
    """Decode each (inspected) original once, for all the rungs that `folder` does not hold in full."""
    photos, (rungs, index) = collection.photos, _files(collection, resolutions, folder, fit)
    lacking = {
        r: rung
        for r, rung in rungs.items()
        if not rung.path.exists() or rung.path.stat().st_size != len(photos) * rung.row_bytes
    }

    def decode(photo: Photo, _file: object) -> tuple[list[np.ndarray], str]:
        return _decoded(photo, list(lacking), collection.bands, fit)

    if lacking or _outcomes(index, len(photos)) is None:
        outcomes = []
        with ExitStack() as stack:
            scratch = [stack.enter_context(storage.atomic(rung.path)) for rung in lacking.values()]
            files = [stack.enter_context(path.open("wb")) for path in scratch]
            for _, result in attempts(decode, photos, "Building the ladder"):
                outcomes.append({"reason": result} if isinstance(result, str) else {"identity": result[1]})
                for place, (file, rung) in enumerate(zip(files, lacking.values(), strict=True)):
                    file.write(
                        bytes(rung.row_bytes) if isinstance(result, str) else rung.encoded(result[0][place])
                    )
        storage.write_text(index, json.dumps(outcomes))
    return foreseen_ladder(collection, resolutions, folder, fit=fit, seed=seed)


def foreseen_ladder(
    collection: Collection, resolutions: Sequence[int], folder: Path, *, fit: str, seed: int
) -> Ladder:
    """The ladder with no decoding. Until it is built, every photo is taken to be readable."""
    rungs, index = _files(collection, resolutions, folder, fit)
    photos = collection.photos
    outcomes = _outcomes(index, len(photos)) or [{"identity": photo.digest} for photo in photos]
    kept = collection.without(
        {p.name: o["reason"] for p, o in zip(photos, outcomes, strict=True) if "reason" in o}
    )
    identities = [outcome["identity"] for outcome in outcomes if "identity" in outcome]
    splits = assign_splits(kept.photos, identities, seed)
    kept = replace(
        kept, photos=[replace(p, split=split) for p, split in zip(kept.photos, splits, strict=True)]
    )
    rows = {photo.name: row for row, photo in enumerate(photos)}
    first = firsts(zip(identities, (photo.label for photo in kept.photos), strict=True))
    copies = frozenset(
        p.name for p, new in zip(kept.photos, first, strict=True) if not new and p.split != "train"
    )
    key = storage.key_of(kept.fingerprint, fit)
    if (kept.bands, kept.levels) != (3, EIGHT_BIT):  # up to 0.2.0, the same files were cut down to that
        key = storage.key_of(key, kept.bands, kept.levels)
    return Ladder(kept, rows, rungs, conflicts(kept.photos, identities), key, copies)
