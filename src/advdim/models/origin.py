"""Where a trained model's file came from: how its run resized the photos, and which of them it held out."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from advdim import storage
from advdim.data.collection import UNLABELLED_SPLIT, Collection, Photo
from advdim.data.decoding import inspected
from advdim.errors import InputError, first_line
from advdim.models.carried import described_in, splits_by, tag
from advdim.settings.common import REGIMES

NETWORKS, SUFFIX, SPLIT = "networks", ".safetensors", "split.parquet"  # in a run folder
TRAINED_SUFFIXES = (SUFFIX, ".pt2")  # as a study and `harden` write them


@dataclass(frozen=True)
class Origin:
    """A file from before 0.3.0 says little itself, so its run folder and its name are asked too."""

    file: Path

    @property
    def fit(self) -> str | None:
        return described_in(self.file).get("fit") or self._fit_of_its_study()

    @property
    def regime(self) -> str:
        in_name = re.search(rf"-({'|'.join(REGIMES)})-\d+(\.\w+)?$", self.file.stem)
        return described_in(self.file).get("regime") or (in_name[1] if in_name else "standard")

    def splits(self) -> tuple[dict[str, str], ...]:
        """By the tags of the photos' names, and by those of their contents.

        The folder may know of test photos that were added after training. It cannot undo what the file saw.
        """
        table, carried, found = self._split_beside(), described_in(self.file).get("split", {}), []
        for key in ("file", "digest"):
            beside = dict(zip(map(tag, table[key]), table["split"], strict=True)) if key in table else {}
            own = splits_by(key, carried)
            seen = {one: split for one, split in own.items() if split in ("train", "validation")}
            found.append(own | beside | seen)
        return tuple(found)

    def _fit_of_its_study(self) -> str | None:
        file = self.file.resolve()
        try:
            summary: dict[str, Any] = json.loads((file.parent.parent / "summary.json").read_bytes())
            names = {Path(network["checkpoint"]).name for network in summary["networks"]}
            return summary["settings"]["fit"] if file.name in names else None
        except (OSError, ValueError, KeyError, TypeError):  # the file was copied out of its study
            return None

    def _split_beside(self) -> dict[str, list[str]]:
        import pyarrow.parquet  # here, since an attack on tensors needs none of it

        file = self.file.resolve()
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
    by_name, by_digest = Origin(checkpoint).splits()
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
