"""Which of the listed photos a model is attacked on."""

from dataclasses import replace
from typing import NamedTuple

from advdim.data.collection import UNLABELLED_SPLIT, Collection, Photo, sample
from advdim.data.copies import distinct
from advdim.data.decoding import inspected
from advdim.models.origin import inside
from advdim.settings.common import OfModel


class Sample(NamedTuple):
    collection: Collection  # all photos that were inspected
    photos: list[Photo]  # those to attack
    spare: list[Photo]
    meant: int  # for attack, readable or not
    copies: int  # that were passed over


def sampled(
    settings: OfModel, everything: Collection, split: str | None, allowed: set[str], spare: int
) -> Sample:
    outside = [photo for photo in everything.photos if split not in (None, "all", photo.split)]
    eligible = [photo for photo in inside(everything, split) if photo.name in allowed]
    ordered = sample(eligible, len(eligible) if settings.limit else None, settings.seed)
    available = len(ordered) - min(max(0, spare - len(outside)), len(ordered) // 2)
    wanted = min(settings.limit or available, available)
    skipped = {
        name: why for name, why in everything.skipped.items() if why != UNLABELLED_SPLIT or split == "all"
    }

    collection, drawn, copies = replace(everything, photos=[], skipped=skipped), 0, 0
    while more := ordered[drawn : min(wanted + copies, available)]:  # another photo replaces each copy
        read = _inspected_with(collection, more)
        collection = replace(read, photos=distinct(read.photos, in_each_split=settings.TRAINS))
        drawn, copies = drawn + len(more), copies + len(read.photos) - len(collection.photos)
    photos = collection.photos

    others = (sample(outside, None, settings.seed) + ordered[drawn:][::-1])[:spare]
    collection, tested = _inspected_with(collection, others), {photo.digest for photo in photos}
    others = distinct([photo for photo in collection.photos[len(photos) :] if photo.digest not in tested])
    return Sample(collection, photos, others, drawn - copies, copies)


def _inspected_with(collection: Collection, more: list[Photo]) -> Collection:
    return inspected(replace(collection, photos=collection.photos + more)) if more else collection
