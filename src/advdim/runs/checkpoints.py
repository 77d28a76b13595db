"""Trained networks: they outlive their run, and so does the record of what they were trained on."""

import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd

from advdim import storage
from advdim.data.collection import Collection, Photo
from advdim.errors import InputError, first_line
from advdim.models.carried import described_in, splits_by, tag
from advdim.runs.run import SUMMARY
from advdim.settings.common import REGIMES

NETWORKS, SUFFIX = "networks", ".safetensors"
TRAINED_SUFFIXES = (SUFFIX, ".pt2")
SPLIT = "split.parquet"


def checkpoint_name(model: str, regime: str, resolution: int, seed: int | None = None) -> str:
    """`seed` is None for a study's first, whose name is then the same however many follow."""
    ending = "" if seed is None else f"-seed{seed}"
    return re.sub(r"[^\w.-]+", "_", f"{model}-{regime}-{resolution}{ending}{SUFFIX}")


def regime_in_name(checkpoint: Path) -> str | None:
    """For checkpoints that do not store their regime."""
    match = re.search(rf"-({'|'.join(REGIMES)})-\d+(\.\w+)?$", checkpoint.stem)
    return match[1] if match else None


def _own_split(checkpoint: Path) -> Path:
    """Of two files that differ only in their format, each has its own."""
    return checkpoint.with_name(f"{checkpoint.name.removesuffix(SUFFIX)}.{SPLIT}")


def keep_networks(folder: Path, draft: Path) -> None:
    """Before `draft` replaces the run in `folder`, give each network that it lacks a copy of its split.

    One whose name a different network is about to take gets its digest added to that name.
    """
    networks = [path for path in (folder / NETWORKS).glob("*") if path.suffix in TRAINED_SUFFIXES]
    for old in sorted(networks):
        new, split = draft / NETWORKS / old.name, _own_split(old)
        if storage.same_content(old, new):
            continue
        if not split.exists() and (folder / SPLIT).exists():
            with storage.atomic(split) as scratch:
                shutil.copyfile(folder / SPLIT, scratch)
        if new.exists():
            kept = old.with_suffix(f".{storage.digest_of(old)[:8]}{old.suffix}")
            old.replace(kept)
            if split.exists():
                split.replace(_own_split(kept))


def study_fit(checkpoint: Path) -> str | None:
    """How the study that trained `checkpoint` resized its photos."""
    if fit := described_in(checkpoint).get("fit"):
        return fit
    try:  # a file from before 0.3.0 does not say, but its study may still list it
        summary = json.loads((checkpoint.resolve().parent.parent / SUMMARY).read_bytes())
        names = {Path(network["checkpoint"]).name for network in summary["networks"]}
        return summary["settings"]["fit"] if checkpoint.resolve().name in names else None
    except (OSError, ValueError, KeyError, TypeError):  # the file was copied out of its study
        return None


def _split_beside(checkpoint: Path) -> pd.DataFrame:
    """All that there is for a file from before 0.3.0."""
    places = [
        _own_split(checkpoint),
        *[checkpoint.parent.parent / SPLIT] * (checkpoint.parent.name == NETWORKS),
    ]
    path = next((place for place in places if place.exists()), None)
    if path is None:
        return pd.DataFrame()
    try:
        return pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the study's split from {path}: {first_line(error)}") from error


def _known_splits(checkpoint: Path) -> Iterator[dict[str, str]]:
    """By the tags of the photos' names, and then by those of their contents.

    The folder may know of test photos that were added after training. It cannot undo what the file has seen.
    """
    table, carried = _split_beside(checkpoint), described_in(checkpoint).get("split", {})
    for key in ("file", "digest"):
        beside = dict(zip(map(tag, table[key]), table["split"], strict=True)) if key in table else {}
        own = splits_by(key, carried)
        seen = {one: split for one, split in own.items() if split in ("train", "validation")}
        yield own | beside | seen


def with_study_split(collection: Collection, checkpoint: Path) -> Collection | None:
    """The photos, split as in the run that trained `checkpoint`. None if it used none of them."""
    by_name, by_digest = _known_splits(checkpoint.resolve())
    if not by_name:
        return None

    if any(photo.cell for photo in collection.photos):  # images in a table have no file to digest yet
        from advdim.data.decoding import inspected

        collection = inspected(collection)

    def by_content(photo: Photo) -> str | None:
        if not by_digest or not photo.path.is_file():
            return None
        return by_digest.get(tag(photo.digest or storage.digest_of(photo.path)))

    splits = [by_content(photo) for photo in collection.photos]
    # Names mean nothing where the content shows that it is another set. Decoded pixels cannot show that.
    if any(splits) or not by_digest or collection.photos[0].span:
        splits = [
            split or by_name.get(tag(p.name)) for split, p in zip(splits, collection.photos, strict=True)
        ]
    if not any(splits):
        return None
    unseen = None if "test" in splits else "test"
    photos = [replace(p, split=split or unseen) for split, p in zip(splits, collection.photos, strict=True)]
    return replace(collection, photos=photos)
