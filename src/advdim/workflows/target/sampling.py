"""Which of the listed photos a model is attacked on."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from advdim.data.collection import UNLABELLED_SPLIT, Collection, Photo, sample
from advdim.data.copies import distinct
from advdim.data.decoding import inspected
from advdim.models.origin import inside


@dataclass(frozen=True)
class Wanted:
    split: str | None  # None for the one that is held out
    limit: int | None = None
    spare: int = 0  # other photos, to fit or tune on; without enough, up to half of all are set aside
    to_train: bool = False  # then it must be seen that a test photo is a training photo too


class Sample(NamedTuple):
    collection: Collection  # all photos that were inspected
    photos: list[Photo]  # those to attack
    spare: list[Photo]
    meant: int  # for attack, readable or not
    copies: int  # that were passed over


def sampled(everything: Collection, wanted: Wanted, allowed: set[str], seed: int) -> Sample:
    split, spare = wanted.split, wanted.spare
    outside = [photo for photo in everything.photos if split not in (None, "all", photo.split)]
    eligible = [photo for photo in inside(everything, split) if photo.name in allowed]
    ordered = sample(eligible, len(eligible) if wanted.limit else None, seed)
    available = len(ordered) - min(max(0, spare - len(outside)), len(ordered) // 2)
    count = min(wanted.limit or available, available)
    skipped = {
        name: why for name, why in everything.skipped.items() if why != UNLABELLED_SPLIT or split == "all"
    }

    collection, drawn, copies = replace(everything, photos=[], skipped=skipped), 0, 0
    while more := ordered[drawn : min(count + copies, available)]:  # another photo replaces each copy
        read = _inspected_with(collection, more)
        collection = replace(read, photos=distinct(read.photos, in_each_split=wanted.to_train))
        drawn, copies = drawn + len(more), copies + len(read.photos) - len(collection.photos)
    photos = collection.photos

    others = (sample(outside, None, seed) + ordered[drawn:][::-1])[:spare]
    collection, tested = _inspected_with(collection, others), {photo.digest for photo in photos}
    others = distinct([photo for photo in collection.photos[len(photos) :] if photo.digest not in tested])
    return Sample(collection, photos, others, drawn - copies, copies)


def _inspected_with(collection: Collection, more: list[Photo]) -> Collection:
    return inspected(replace(collection, photos=collection.photos + more)) if more else collection
