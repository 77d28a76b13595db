"""One stratified 80/10/10 split, decided by the seed and the photos' content."""

from advdim.data.collection import Photo
from advdim.errors import InputError
from advdim.storage import key_of

ORDER = ("train", "validation", "test")


def assign_splits(photos: list[Photo], identities: list[str], seed: int) -> list[str]:
    """Keep the splits that the source gives, and draw the others from its training photos.

    Identical photos stay together, in the earliest split that any of them has.
    """
    given = {photo.split for photo in photos}
    # A set that comes with train and val alone means val for testing.
    renamed = {"validation": "test"} if "test" not in given else {}
    missing = [
        name for name in ("test", "validation") if name not in {renamed.get(s or "", s) for s in given}
    ]
    split_of: dict[str, str] = {}
    label_of: dict[str, str | None] = {}
    for photo, identity in zip(photos, identities, strict=True):
        split = renamed.get(photo.split or "", photo.split or "train") if len(given) > 1 else "train"
        split_of[identity] = min(split, split_of.get(identity, split), key=ORDER.index)
        label_of.setdefault(identity, photo.label)
    if len(given) == 1:
        missing = ["test", "validation"]

    pools: dict[str | None, list[str]] = {photo.label: [] for photo in photos}
    for identity, split in split_of.items():
        if split == "train":
            pools[label_of[identity]].append(identity)
    for label, pool in pools.items():
        if len(pool) <= len(missing):
            need = len(missing) + 1
            raise InputError(
                f"The class {label!r} has {len(pool)} distinct photos to train on; it needs at least {need}."
            )
        pool.sort(key=lambda identity: key_of(seed, "split", identity))
        size = max(1, round(len(pool) / 10))
        for place, split in enumerate(missing):
            split_of.update(dict.fromkeys(pool[place * size : (place + 1) * size], split))
    return [split_of[identity] for identity in identities]
