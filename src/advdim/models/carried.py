"""What a trained model's file says of its photos, so that it can leave its run folder."""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from advdim import storage
from advdim.data.collection import Photo
from advdim.upgrade.networks import upgraded_description

CHECKPOINT_KEY, EXPORT_KEY = "advdim", "advdim.json"  # of the description, in a study's file and in any other
# Hexadecimal digits. A million photos then take a quarter of what a safetensors header may hold.
TAG_LENGTH = 12
# For each split, its photos' tags by "file" and by "digest", with spaces between them.
type CarriedSplit = dict[str, dict[str, str]]


def tag(name_or_digest: str) -> str:
    """Recognizes a photo, and does not tell its name to whoever gets the model."""
    return storage.key_of(name_or_digest)[:TAG_LENGTH]


def to_carry(photos: Iterable[Photo]) -> CarriedSplit:
    by_split: dict[str, list[Photo]] = {}
    for photo in photos:
        by_split.setdefault(photo.split or "train", []).append(photo)
    return {
        split: {
            "file": " ".join(tag(photo.name) for photo in part),
            "digest": " ".join(tag(photo.digest) for photo in part),
        }
        for split, part in by_split.items()
    }


def splits_by(key: str, carried: CarriedSplit) -> dict[str, str]:
    """Each photo's split, by the tag of its "file" or of its "digest"."""
    return {one: split for split, tags in carried.items() for one in tags[key].split()}


def described_in(path: Path) -> dict[str, Any]:
    """What the file says of itself. It always has a "regime" and a "fit", which may be None."""
    return upgraded_description(path, _stored_description(path))


def _stored_description(path: Path) -> dict[str, Any]:
    """Empty for a file that advdim did not write, and for a damaged one, whose loader names the cause."""
    try:
        if path.suffix.lower() == ".pt2":
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(f"/extra/{EXPORT_KEY}")]
                return json.loads(archive.read(names[0])) if names else {}
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
        return json.loads(metadata.get(CHECKPOINT_KEY) or metadata.get(EXPORT_KEY) or "{}")
    except (OSError, ValueError, zipfile.BadZipFile, SafetensorError):
        return {}
