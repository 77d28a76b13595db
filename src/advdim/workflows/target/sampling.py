"""Which of the listed photos a model is attacked on."""

from dataclasses import replace
from pathlib import Path

from advdim.data.collection import UNLABELLED_SPLIT, Collection, Photo, sample
from advdim.data.decoding import inspected
from advdim.errors import InputError
from advdim.runs.checkpoints import with_study_split
from advdim.settings.common import OfModel


def split_for(
    settings: OfModel, everything: Collection, checkpoint: Path | None
) -> tuple[Collection, str | None]:
    """The photos, split as in the study that trained `checkpoint` if there is one; and the split to use."""
    studied = with_study_split(everything, checkpoint) if checkpoint else None
    everything = studied or everything
    splits = {photo.split for photo in everything.photos} - {None}
    if studied and not settings.split and "test" not in splits:
        raise InputError(
            f"The study trained or chose {settings.model} on all of these photos. Give it others, or pass "
            "--split all."
        )
    split = settings.split or next((name for name in ("test", "validation") if name in splits), None)
    if split not in (None, "all", *splits):
        labelled = "labelled " * (UNLABELLED_SPLIT in everything.skipped.values())
        raise InputError(f"{settings.images} has no {labelled}{split} split.")
    return everything, split


def inside(everything: Collection, split: str | None) -> list[Photo]:
    return [photo for photo in everything.photos if split in (None, "all", photo.split)]


def sampled(
    settings: OfModel, everything: Collection, split: str | None, allowed: set[str], spare: int
) -> tuple[Collection, list[Photo], list[Photo], int]:
    """All inspected photos, those to attack, the spare ones, and how many were meant for attack."""
    outside = [photo for photo in everything.photos if split not in (None, "all", photo.split)]
    ordered = sample(
        [photo for photo in inside(everything, split) if photo.name in allowed], None, settings.seed
    )
    count = min(
        settings.limit or len(ordered), len(ordered) - min(max(0, spare - len(outside)), len(ordered) // 2)
    )
    others = (sample(outside, None, settings.seed) + ordered[count:][::-1])[:spare]
    skipped = {
        name: why for name, why in everything.skipped.items() if why != UNLABELLED_SPLIT or split == "all"
    }
    collection = inspected(replace(everything, photos=ordered[:count] + others, skipped=skipped))
    spared = {photo.name for photo in others}
    photos = [photo for photo in collection.photos if photo.name not in spared]
    if not photos:
        raise InputError(
            f"None of the images can be read. {ordered[0].name}: {collection.skipped[ordered[0].name]}"
        )
    tested = {photo.digest for photo in photos}
    others = [photo for photo in collection.photos if photo.name in spared and photo.digest not in tested]
    return collection, photos, others, count
