"""Trained networks: they outlive their run, and so does the record of what they were trained on."""

import re
import shutil
from pathlib import Path

from advdim import storage
from advdim.models.origin import NETWORKS, SPLIT, SUFFIX, TRAINED_SUFFIXES, own_split


def checkpoint_name(model: str, regime: str, resolution: int, seed: int | None = None) -> str:
    """`seed` is None for a study's first, whose name is then the same however many follow."""
    ending = "" if seed is None else f"-seed{seed}"
    return re.sub(r"[^\w.-]+", "_", f"{model}-{regime}-{resolution}{ending}{SUFFIX}")


def keep_networks(folder: Path, draft: Path) -> None:
    """Before `draft` replaces the run in `folder`, give each network that it lacks a copy of its split.

    One whose name a different network is about to take gets its digest added to that name.
    """
    networks = [path for path in (folder / NETWORKS).glob("*") if path.suffix in TRAINED_SUFFIXES]
    for old in sorted(networks):
        new, split = draft / NETWORKS / old.name, own_split(old)
        if storage.same_content(old, new):
            continue
        if not split.exists() and (folder / SPLIT).exists():
            with storage.atomic(split) as scratch:
                shutil.copyfile(folder / SPLIT, scratch)
        if new.exists():
            kept = old.with_suffix(f".{storage.digest_of(old)[:8]}{old.suffix}")
            old.replace(kept)
            if split.exists():
                split.replace(own_split(kept))
