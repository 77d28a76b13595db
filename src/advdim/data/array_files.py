"""A whole data set in one .npz or .npy file, as MedMNIST and Keras ship theirs."""

import io
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from advdim import storage
from advdim.data.collection import Cell, Collection, Photo, split_named_in, with_labels, words
from advdim.data.pixels import from_stored, has_channels_last, white_of
from advdim.data.streams import IMAGE_KEYS, LABEL_KEYS, Label, class_of
from advdim.errors import InputError, first_line

ARRAY_SUFFIXES = (".npz", ".npy")


@dataclass(frozen=True, eq=False)
class Array:
    """A .npy file, or the `member` of an .npz file. Its images are read only when they are used."""

    path: Path
    member: str | None = None

    @property
    def name(self) -> str:
        return Path(self.member or self.path).stem

    @property
    def split(self) -> str | None:
        return split_named_in(self.name)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if not self.member:
            return self.content.shape
        with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as stream:
            first_version = np.lib.format.read_magic(stream) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
            )
            return read(stream)[0]

    @cached_property
    def content(self) -> np.ndarray:
        """Mapped from the disk. A member goes to the cache for that."""
        if not self.member:
            return np.load(self.path, "r", allow_pickle=False)
        key = storage.key_of(storage.current_digest(self.path), self.member)
        if not (unpacked := storage.cache_folder() / "arrays" / f"{key}.npy").exists():
            with (
                zipfile.ZipFile(self.path) as archive,
                archive.open(self.member) as stream,
                storage.atomic(unpacked) as scratch,
                scratch.open("wb") as out,
            ):
                shutil.copyfileobj(stream, out)
        return np.load(unpacked, "r", allow_pickle=False)

    @cached_property
    def white(self) -> int:
        """From the whole array, since a dark image alone would mislead."""
        try:
            return white_of(self.content)
        except ValueError as error:
            raise InputError(f"{self.path}: {error}.") from error

    def values(self, column: str, rows: Sequence[int]) -> Iterator[bytes]:
        """Each image as the content of a .npy file of its own."""
        for row in rows:
            image, file = self.content[row], io.BytesIO()
            if image.dtype.kind == "f" or image.itemsize > 2:
                image = from_stored(image, self.white)
            np.save(file, image)
            yield file.getvalue()


def list_arrays(path: Path) -> Collection:
    """Arrays go by their names, such as x_test and y_test. A .npy file finds its labels beside it."""
    try:
        arrays = _arrays_of(path)
        sets = [array for array in arrays if array.path == path and len(array.shape) in (3, 4)]
        if not sets:
            shapes = ", ".join(f"{array.name} {array.shape}" for array in arrays if array.path == path)
            raise InputError(f"{path} holds no images, as (N, H, W) or with bands. It holds {shapes}.")
        return _listed(path, sets, arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path} as NumPy arrays: {first_line(error)}") from error


def _arrays_of(path: Path) -> list[Array]:
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            return [Array(path, member) for member in archive.namelist()]
    own = [word for word in words(path.stem) if word not in IMAGE_KEYS]
    siblings = (other for other in sorted(path.parent.glob(f"*{path.suffix}")) if other != path)
    beside = [other for other in siblings if [w for w in words(other.stem) if w not in LABEL_KEYS] == own]
    return [Array(path), *(Array(other) for other in beside if _is_named(other.stem, LABEL_KEYS))]


def _is_named(name: str, keys: Sequence[str]) -> bool:
    return any(word in keys for word in words(name))


def _the_one(path: Path, arrays: list[Array], keys: Sequence[str], what: str) -> Array:
    named = [array for array in arrays if _is_named(array.name, keys)] or arrays
    if len(named) > 1:
        names = " and ".join(array.name for array in named)
        raise InputError(f"{path}: {names} could each hold the {what}. Call the right one {keys[-1]}.")
    return named[0]


def _listed(path: Path, sets: list[Array], arrays: list[Array]) -> Collection:
    photos, labels = list[Photo](), list[Label]()
    splits = list(dict.fromkeys(array.split for array in sets))
    for split in splits:
        images = _the_one(path, [array for array in sets if array.split == split], IMAGE_KEYS, "images")
        count = images.shape[0]
        if len(images.shape) == 3 and has_channels_last(images.shape):
            raise InputError(
                f"{path} holds one image, of shape {images.shape}. Give the folder that it is in."
            )
        for row in range(count):
            cell = Cell(images, "", row)
            photos.append(Photo(f"{images.name}/{row}", path, split=split if splits[1:] else None, cell=cell))
        labels += _labels(path, [array for array in arrays if array.split == split], count)
    if not photos:
        raise InputError(f"{path} holds no images.")
    return with_labels(photos, labels, [])


def _labels(path: Path, arrays: list[Array], count: int) -> list[Label]:
    fitting = [array for array in arrays if len(array.shape) in (1, 2) and array.shape[0] == count]
    if not fitting:
        if named := [array for array in arrays if _is_named(array.name, LABEL_KEYS)]:
            raise InputError(
                f"{path} holds {count} images, and {named[0].name} has the shape {named[0].shape}."
            )
        return [None] * count
    values = _the_one(path, fitting, LABEL_KEYS, "labels").content
    values = values.reshape(count) if values.size == count else values
    return [
        class_of(label) for label in (values.astype(str) if values.dtype.kind == "S" else values).tolist()
    ]
