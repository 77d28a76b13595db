"""From a file to the picture that a viewer shows, as square 8-bit RGB."""

import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageCms, ImageOps

from advdim import limits, storage
from advdim.data.collection import Collection, Photo
from advdim.errors import first_line
from advdim.progress import bar

T = TypeVar("T")
FITS = ("squash", "crop")
# A JPEG can be decoded at a fraction of its size. The size asked for is fixed, so that a rung's pixels do
# not depend on which other rungs are built with it.
DRAFT_UP_TO, DRAFT_SIDE = 400, 800
WORKERS = min(16, os.cpu_count() or 1)


def attempts(work: Callable[[Photo], T], photos: Sequence[Photo], what: str) -> Iterator[T | str]:
    """`work` on each photo in parallel and in order, with the reason for a result where it fails."""

    def attempt(photo: Photo) -> T | str:
        try:
            return work(photo)
        except Image.UnidentifiedImageError:
            return "empty file" if photo.path.stat().st_size == 0 else "not an image in a known format"
        except FileNotFoundError:
            return "file not found"
        except Image.DecompressionBombError:
            return f"past the limit of {limits.MAX_PIXELS:,} pixels"
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            return first_line(error)

    with ThreadPoolExecutor(WORKERS) as pool, bar(what, len(photos)) as advance, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        for start in range(0, len(photos), 16 * WORKERS):  # in batches, so that results never pile up
            for result in pool.map(attempt, photos[start : start + 16 * WORKERS]):
                advance(1)
                yield result


def _opened(path: Path) -> Image.Image:
    if path.stat().st_size > limits.MAX_FILE_BYTES:
        raise ValueError(f"past the limit of {limits.MAX_FILE_BYTES // 2**20} MiB for a file")
    image = Image.open(path)
    if image.width * image.height > limits.MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def inspected(collection: Collection) -> Collection:
    """Add each file's digest and size, and leave out those that are no images. Nothing is decoded."""

    def inspect(photo: Photo) -> Photo:
        with _opened(photo.path) as image:
            return replace(photo, side=min(image.size), digest=storage.digest_of(photo.path))

    pairs = list(zip(collection.photos, attempts(inspect, collection.photos, "Reading files"), strict=True))
    photos = [photo if isinstance(result, str) else result for photo, result in pairs]
    reasons = {photo.name: result for photo, result in pairs if isinstance(result, str)}
    return replace(collection, photos=photos).without(reasons)


def viewed(path: Path, *, draft: bool = False) -> Image.Image:
    """Upright, in sRGB, with transparency over white."""
    with _opened(path) as file:
        if draft:
            file.draft(None, (DRAFT_SIDE, DRAFT_SIDE))
        file.load()
        ImageOps.exif_transpose(file, in_place=True)
        image = file
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray((np.asarray(image) * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
            "RGB"
        )
    if profile and image.mode in ("RGB", "CMYK") and b"sRGB" not in profile:
        try:
            image = (
                ImageCms.profileToProfile(
                    image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
                )
                or image
            )
        except ImageCms.PyCMSError:  # viewers too ignore a broken profile
            return image.convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def resized(image: Image.Image, resolution: int, fit: str) -> np.ndarray:
    """(3, r, r) uint8, antialiased. `fit` is one of `FITS`, and is bilinear unless " bicubic" follows it."""
    size = (resolution, resolution)
    kernel = Image.Resampling.BICUBIC if fit.endswith(" bicubic") else Image.Resampling.BILINEAR
    if fit.startswith("crop"):
        image = ImageOps.fit(image, size, kernel)
    return np.asarray(image.resize(size, kernel)).transpose(2, 0, 1)


def decode(path: Path, resolutions: Sequence[int], fit: str) -> tuple[list[np.ndarray], str]:
    """The photo at each resolution, and an identity that is the same for the same pixels in any file."""
    views = {draft: viewed(path, draft=draft) for draft in {True, *(r <= DRAFT_UP_TO for r in resolutions)}}
    identity = storage.digest_of_bytes(views[True].tobytes())
    return [resized(views[r <= DRAFT_UP_TO], r, fit) for r in resolutions], identity


def decode_all(photos: Sequence[Photo], resolution: int, fit: str) -> tuple[np.ndarray, dict[str, str]]:
    """The readable photos as (N, 3, r, r) uint8, and why each of the others is not."""

    def one(photo: Photo) -> np.ndarray:
        return resized(viewed(photo.path, draft=resolution <= DRAFT_UP_TO), resolution, fit)

    images, reasons, count = np.empty((len(photos), 3, resolution, resolution), np.uint8), {}, 0
    for photo, result in zip(photos, attempts(one, photos, "Decoding"), strict=True):
        if isinstance(result, str):
            reasons[photo.name] = result
        else:
            images[count], count = result, count + 1
    return images[:count], reasons
