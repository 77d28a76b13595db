"""From a file to a picture: a photo as a viewer or an evaluation script shows it, or else all its values."""

import io
import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

from advdim import limits
from advdim.data.formats import File, array_in, source_of
from advdim.data.pixels import EIGHT_BIT, SIXTEEN_BIT

type Picture = Image.Image | np.ndarray  # an 8-bit photo, or (C, H, W) as a file stores it

COLORS = (1, 3)  # the bands of a gray and of an RGB photo, which stand in for each other
REAL_ALPHA = 0.5  # the least share of pixels that are wholly opaque or clear, in a band that is transparency
# A JPEG can be decoded at a fraction of its size. The size asked for is fixed, so that a rung's pixels do
# not depend on which other rungs are built with it.
DRAFT_UP_TO, DRAFT_SIDE = 400, 800
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Header(NamedTuple):
    side: int  # the shorter one
    bands: int = 3  # 3 for a gray image too
    levels: int = EIGHT_BIT

    @classmethod
    def of(cls, values: np.ndarray) -> "Header":
        bands = 3 if len(values) in COLORS else len(values)
        return cls(min(values.shape[1:]), bands, EIGHT_BIT if values.itemsize == 1 else SIXTEEN_BIT)


def header(file: File) -> Header:
    """Only a file with a band that may be transparency is decoded for it."""
    whole = array_in(file, alpha=True, peek=True)
    if whole is not None and (len(whole) not in (2, 4) or not _ends_in_transparency(file)):
        return Header.of(whole)
    if (colors := array_in(file, peek=True)) is not None:
        return Header.of(colors)
    with _opened(file) as image:
        return Header(min(image.size), levels=SIXTEEN_BIT if _is_deep(image) else EIGHT_BIT)


def _ends_in_transparency(file: File) -> bool:
    """TIFF writers call any fourth band alpha, a satellite's infrared too."""
    values = array_in(file, alpha=True)
    assert values is not None
    return bool(np.isin(values[-1], (0, 1, EIGHT_BIT, SIXTEEN_BIT)).mean() >= REAL_ALPHA)


def read(file: File, channels: int = 3, *, viewer: bool = True, draft: bool = False) -> Picture:
    """A photo comes upright: as a viewer shows it, or as torchvision, timm and Hugging Face read it."""
    if (values := array_in(file, alpha=channels not in COLORS)) is not None:
        return as_picture(values)
    image, profile = _loaded(file, draft=draft)
    if viewer and channels in COLORS and not _is_deep(image):
        return _viewed(image, profile)
    return picture_of(image, channels)


def picture_of(image: Image.Image, channels: int = 3) -> Picture:
    if _is_deep(image) or (channels not in COLORS and len(image.getbands()) == channels):
        values = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        return values.astype(np.uint16) if image.format == "PPM" and image.mode == "I" else values
    return image if image.mode == "RGB" else image.convert("RGB")


def as_picture(values: np.ndarray) -> Picture:
    """(C, H, W) values that an 8-bit photo can hold are one, wherever they were stored."""
    if values.dtype != np.uint8 or len(values) not in COLORS:
        return values
    return Image.merge("RGB", [Image.fromarray(band) for band in values] * (3 // len(values)))


def _is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def _opened(file: File) -> Image.Image:
    """Only the header is read."""
    image = Image.open(source_of(file))
    if image.width * image.height > limits.MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def _viewed(image: Image.Image, profile: bytes | None) -> Picture:
    """In sRGB, with transparency over white."""
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK") and b"sRGB" not in profile:
        with suppress(ImageCms.PyCMSError):  # viewers too ignore a broken profile
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return picture_of(image)


def _loaded(file: File, *, draft: bool) -> tuple[Image.Image, bytes | None]:
    with _opened(file) as image:
        if draft:
            image.draft(None, (DRAFT_SIDE, DRAFT_SIDE))
        image.load()
        turn = _turn(image)
    return image if turn is None else image.transpose(turn), image.info.get("icc_profile")


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` also writes all the tags back, and fails on any that is malformed."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers show such a photo as it is stored
        return None
