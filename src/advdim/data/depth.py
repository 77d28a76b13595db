"""The depth of files whose type does not tell it, such as int32."""

from contextlib import closing
from dataclasses import replace

from advdim.data.collection import Collection, Photo
from advdim.data.decoding import attempts
from advdim.data.formats import File, array_in
from advdim.data.pixels import SIXTEEN_BIT, is_wide, white_of

WIDE_SUFFIXES = (".tif", ".tiff", ".npy")  # the formats that hold such a type


def with_one_white(collection: Collection) -> Collection:
    """A dark 16-bit scan fits 8 bits too, so the brightest file decides for all.

    It stops at once where the first readable file holds 8 bits or floats.
    """
    white = None
    with closing(attempts(_white, list(filter(_may_be_wide, collection.photos)), "Reading depths")) as whites:
        for found in (found for _, found in whites if not isinstance(found, str)):
            white = found or white
            if white in (None, SIXTEEN_BIT):
                break
    if white is None:
        return collection
    photos = [replace(photo, white=white) if _may_be_wide(photo) else photo for photo in collection.photos]
    return replace(collection, photos=photos)


def _may_be_wide(photo: Photo) -> bool:
    """An image in a table has no name to tell its format."""
    return photo.cell is not None or photo.path.suffix.lower() in WIDE_SUFFIXES


def _white(_photo: Photo, file: File) -> int | None:
    """None for a file of 8 bits or of floats, which says nothing of the others."""
    blank = array_in(file, peek=True)
    if blank is None or blank.dtype.kind == "f" or blank.itemsize == 1:
        return None
    values = array_in(file) if is_wide(blank) else blank
    assert values is not None
    return white_of(values)
