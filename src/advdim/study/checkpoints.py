"""A study's trained networks: they outlive their run, and so does the record of what they were trained on."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd

from advdim import storage
from advdim.data.collection import Collection, Photo
from advdim.errors import InputError, first_line
from advdim.study.settings import REGIMES

NETWORKS, SUFFIX = "networks", ".safetensors"
SPLIT = "split.parquet"


def checkpoint_name(model: str, regime: str, resolution: int) -> str:
    return re.sub(r"[^\w.-]+", "_", f"{model}-{regime}-{resolution}{SUFFIX}")


def regime_in_name(checkpoint: Path) -> str | None:
    """For checkpoints that do not store their regime."""
    match = re.search(rf"-({'|'.join(REGIMES)})-\d+(\.\w+)?$", checkpoint.stem)
    return match[1] if match else None


def _own_split(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(f".{SPLIT}")


def keep_networks(folder: Path, draft: Path) -> None:
    """Before `draft` replaces the run in `folder`, give each network that it lacks a copy of its split.

    One whose name a different network is about to take gets its digest added to that name.
    """
    for old in sorted((folder / NETWORKS).glob(f"*{SUFFIX}")):
        new, split = draft / NETWORKS / old.name, _own_split(old)
        if storage.same_content(old, new):
            continue
        if not split.exists() and (folder / SPLIT).exists():
            with storage.atomic(split) as scratch:
                shutil.copyfile(folder / SPLIT, scratch)
        if new.exists():
            kept = old.with_suffix(f".{storage.digest_of(old)[:8]}{SUFFIX}")
            old.replace(kept)
            if split.exists():
                split.replace(_own_split(kept))


def with_study_split(collection: Collection, checkpoint: Path) -> Collection | None:
    """The photos, split as in the study that trained `checkpoint`. None if it used none of them."""
    checkpoint = checkpoint.resolve()
    places = [
        _own_split(checkpoint),
        *[checkpoint.parent.parent / SPLIT] * (checkpoint.parent.name == NETWORKS),
    ]
    path = next((place for place in places if place.exists()), None)
    if path is None:
        return None
    try:
        table = pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the study's split from {path}: {first_line(error)}") from error
    by_name, by_digest = (
        dict(zip(table.get(key, ()), table["split"], strict=False)) for key in ("file", "digest")
    )

    def by_content(photo: Photo) -> str | None:
        return by_digest.get(storage.digest_of(photo.path)) if by_digest and photo.path.is_file() else None

    splits = [by_content(photo) for photo in collection.photos]
    if any(splits) or not by_digest:  # names mean nothing where the content shows that it is another set
        splits = [split or by_name.get(p.name) for split, p in zip(splits, collection.photos, strict=True)]
    if not any(splits):
        return None
    unseen = None if "test" in splits else "test"
    photos = [replace(p, split=split or unseen) for split, p in zip(splits, collection.photos, strict=True)]
    return replace(collection, photos=photos)
