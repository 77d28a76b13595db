"""Reading many photos side by side, with the reason for each that cannot be read."""

import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from advdim import limits, storage
from advdim.data.collection import Collection, Photo
from advdim.data.pixels import EIGHT_BIT, as_levels, as_unit, check_room, unequal
from advdim.data.preprocessing import Preprocessing
from advdim.data.viewing import Picture, as_picture, header
from advdim.errors import InputError, first_line
from advdim.progress import bar

WORKERS = min(16, os.cpu_count() or 1)
AHEAD = 8 * WORKERS  # results that may wait to be used: enough to keep the workers busy


def in_parallel[S, T](work: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
    """In order. Unlike `Executor.map`, it draws items only as results are used, so they never pile up."""
    waiting: deque[Future[T]] = deque()
    with ThreadPoolExecutor(WORKERS) as pool:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def attempts[T](
    work: Callable[[Photo, Path | bytes], T], photos: Sequence[Photo], what: str
) -> Generator[tuple[int, T | str]]:
    """Each photo's place, and `work` on it and its file or the reason why that fails.

    Files come in order, and images in a table in the order of their rows.
    """

    def attempt(entry: tuple[int, Path | bytes]) -> tuple[int, T | str]:
        place, file = entry
        try:
            return place, work(photos[place], file)
        except (InputError, MemoryError):
            raise
        except Image.UnidentifiedImageError:
            empty = not (file.stat().st_size if isinstance(file, Path) else file)
            return place, "empty file" if empty else "not an image in a known format"
        except FileNotFoundError:
            return place, "file not found"
        except Image.DecompressionBombError:
            return place, f"past the limit of {limits.MAX_PIXELS:,} pixels"
        except Exception as error:  # decoders raise any type on a damaged file
            return place, first_line(error)

    with bar(what, len(photos)) as advance, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        for result in in_parallel(attempt, _files(photos)):
            advance(1)
            yield result


def _files(photos: Sequence[Photo]) -> Iterator[tuple[int, Path | bytes]]:
    tables: dict[tuple[object, str], dict[int, int]] = {}
    for place, photo in enumerate(photos):
        if photo.cell:
            tables.setdefault((photo.cell.shard, photo.cell.column), {})[photo.cell.row] = place
        else:
            yield place, photo.path
    for places in tables.values():
        rows, first = sorted(places), photos[next(iter(places.values()))]
        assert first.cell
        for row, value in zip(rows, first.cell.shard.values(first.cell.column, rows), strict=True):
            if isinstance(value, dict):
                value = value["bytes"] or (value.get("path") and first.path.parent / value["path"])
            yield places[row], value or b""


def inspected(collection: Collection) -> Collection:
    """Add each file's digest and size, and leave out those that are no images. Few are decoded for it.

    An image in a table goes unchanged into the cache, so that any process can then read it as a file.
    """

    def inspect(photo: Photo, file: Path | bytes) -> tuple[Photo, bytes | None]:
        if photo.digest:
            return photo, None
        side, bands, levels = header(file)
        photo = replace(photo, cell=None, side=side, bands=bands, levels=photo.white or levels)
        if isinstance(file, Path):
            return replace(photo, path=file, digest=storage.digest_of(file)), None
        digest = storage.digest_of_bytes(file)
        path = storage.cache_folder() / "images" / digest
        return replace(photo, path=path, digest=digest), None if path.exists() else file

    photos, reasons = list(collection.photos), {}
    for place, result in attempts(inspect, collection.photos, "Reading files"):
        if isinstance(result, str):
            reasons[photos[place].name] = result
        else:
            photos[place], content = result
            if content:  # here, so that a full disk is an error and not an unreadable photo
                storage.write_bytes(photos[place].path, content)
    return replace(collection, photos=photos).without(reasons)


def stored(photo: Photo) -> np.ndarray:
    """The pixels of an image that came from memory."""
    assert photo.span
    count = int(np.prod(photo.span.shape))
    return np.fromfile(photo.path, photo.span.dtype, count, offset=photo.span.offset).reshape(
        photo.span.shape
    )


def picture(photo: Photo) -> Picture:
    """Of an image that came from memory."""
    return as_picture(as_levels(stored(photo)) if photo.levels == EIGHT_BIT else stored(photo))


def decoded(photos: Sequence[Photo], preprocessing: Preprocessing) -> Iterator[tuple[int, np.ndarray | str]]:
    def decode(photo: Photo, file: Path | bytes) -> np.ndarray:
        if not photo.span:
            return preprocessing.of_file(file, photo.white)
        if photo.span.prepared:
            return preprocessing.of_input(stored(photo))
        return preprocessing.of_picture(picture(photo))

    return attempts(decode, photos, "Decoding")


class Read(NamedTuple):
    photos: list[Photo]  # the readable ones
    pixels: np.ndarray  # theirs, as (N, C, H, W)
    skipped: dict[str, str]  # why each of the others is not

    @property
    def files(self) -> list[str]:
        return [photo.name for photo in self.photos]


def read_all(photos: Sequence[Photo], preprocessing: Preprocessing, *, floats: bool = False) -> Read:
    """In float32 in [0,1], or in uint8 if every photo is and `floats` are not asked for."""
    images, reasons = np.empty((0, preprocessing.channels, *preprocessing.size), np.uint8), {}
    for place, result in decoded(photos, preprocessing):
        if isinstance(result, str):
            reasons[photos[place].name] = result
            continue
        if not len(images):
            images = _room_for(len(photos), result.shape, np.dtype(np.float32 if floats else result.dtype))
        if result.shape != images.shape[1:]:
            raise unequal(images.shape[1:], result.shape)
        if images.dtype == np.uint8 and result.dtype != np.uint8:
            images = as_unit(images)
        if images.dtype == np.uint8:
            images[place] = result
        else:
            as_unit(result, out=images[place])
    readable = [place for place, photo in enumerate(photos) if photo.name not in reasons]
    for row, place in enumerate(readable):  # in place, since there may be no room for a copy
        if row != place:
            images[row] = images[place]
    return Read([photos[place] for place in readable], images[: len(readable)], reasons)


def _room_for(count: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    check_room(count, count * math.prod(shape) * dtype.itemsize)
    return np.empty((count, *shape), dtype)
