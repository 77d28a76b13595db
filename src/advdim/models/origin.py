"""Which photos the run that trained a model's file has held out."""

from dataclasses import replace
from pathlib import Path

from advdim import storage
from advdim.data.collection import UNLABELLED_SPLIT, Collection, Photo
from advdim.data.decoding import inspected
from advdim.errors import InputError, first_line
from advdim.models.carried import described_in, splits_by, tag

NETWORKS, SUFFIX, SPLIT = "networks", ".safetensors", "split.parquet"  # in a run folder
TRAINED_SUFFIXES = (SUFFIX, ".pt2")  # as a study and `harden` write them


def _splits_of(file: Path) -> tuple[dict[str, str], ...]:
    """By the tags of the photos' names, and by those of their contents.

    The folder may know of test photos that were added after training. It cannot undo what the file saw.
    """
    table, carried, found = _split_beside(file.resolve()), described_in(file).get("split", {}), []
    for key in ("file", "digest"):
        beside = dict(zip(map(tag, table[key]), table["split"], strict=True)) if key in table else {}
        own = splits_by(key, carried)
        seen = {one: split for one, split in own.items() if split in ("train", "validation")}
        found.append(own | beside | seen)
    return tuple(found)


def _split_beside(file: Path) -> dict[str, list[str]]:
    import pyarrow.parquet  # here, since an attack on tensors needs none of it

    places = [own_split(file)]
    if file.parent.name == NETWORKS:
        places.append(file.parent.parent / SPLIT)
    if not (path := next((place for place in places if place.exists()), None)):
        return {}
    try:
        return pyarrow.parquet.read_table(path).to_pydict()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the study's split from {path}: {first_line(error)}") from error


def own_split(file: Path) -> Path:
    """Where a network that has outlived its run has its split. Two formats of one name have one each."""
    return file.with_name(f"{file.name.removesuffix(SUFFIX)}.{SPLIT}")


def split_for(
    everything: Collection, asked: str | None, trained: Path | None
) -> tuple[Collection, str | None]:
    """The photos, split as in the run that made the file `trained` if there was one; and the split to use."""
    studied = _with_study_split(everything, trained) if trained else None
    everything = studied or everything
    splits = {photo.split for photo in everything.photos} - {None}
    if studied and not asked and "test" not in splits:
        raise InputError(
            f"The study trained or chose {trained} on all of these photos. Give it others, or pass "
            "--split all."
        )
    split = asked or next((name for name in ("test", "validation") if name in splits), None)
    if split not in (None, "all", *splits):
        labelled = "labelled " * (UNLABELLED_SPLIT in everything.skipped.values())
        raise InputError(f"The images have no {labelled}{split} split.")
    return everything, split


def inside(everything: Collection, split: str | None) -> list[Photo]:
    return [photo for photo in everything.photos if split in (None, "all", photo.split)]


def _with_study_split(collection: Collection, checkpoint: Path) -> Collection | None:
    """The photos, split as in the run that trained `checkpoint`. None if it used none of them."""
    by_name, by_digest = _splits_of(checkpoint)
    if not by_name:
        return None

    if any(photo.cell for photo in collection.photos):  # images in a table have no file to digest yet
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
