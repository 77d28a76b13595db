"""From a file to a PIL image: as a viewer shows it, or as an evaluation script reads it."""

import io
import struct
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms

from advdim import limits
from advdim.data.pixels import LEAST_LEVEL

# A JPEG can be decoded at a fraction of its size. The size asked for is fixed, so that a rung's pixels do
# not depend on which other rungs are built with it.
DRAFT_UP_TO, DRAFT_SIDE = 400, 800
FLOAT_SLACK = 0.01  # of the range: how far filtering may have left a float TIFF outside it
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def opened(file: Path | bytes) -> Image.Image:
    """Only the header is read."""
    if (len(file) if isinstance(file, bytes) else file.stat().st_size) > limits.MAX_FILE_BYTES:
        raise ValueError(f"past the limit of {limits.MAX_FILE_BYTES // 2**20} MiB for a file")
    image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)
    if image.width * image.height > limits.MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def plain(file: Path | bytes) -> Image.Image:
    """`Image.open(file).convert("RGB")`, as torchvision, timm and Hugging Face read it, but upright."""
    return as_rgb(_loaded(file, draft=False)[0])


def viewed(file: Path | bytes, *, draft: bool = False) -> Image.Image:
    """Upright, in sRGB, with transparency over white."""
    image, profile = _loaded(file, draft=draft)
    if image.has_transparency_data and image.mode[0] not in "IF":
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK") and b"sRGB" not in profile:
        try:
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError:  # viewers too ignore a broken profile
            return as_rgb(image)
    return as_rgb(image)


def as_rgb(image: Image.Image) -> Image.Image:
    """Pillow alone would clip 16-bit and float images to white."""
    if image.mode[0] in "IF":
        values = np.asarray(image)
        image = Image.fromarray(
            (values * (255 / _white(image, values))).round().clip(0, 255).astype(np.uint8)
        )
    return image if image.mode == "RGB" else image.convert("RGB")


def _white(image: Image.Image, values: np.ndarray) -> int:
    """A 32-bit TIFF does not state its range, so its values must leave no doubt."""
    if image.mode != "F" and (image.mode != "I" or image.format != "TIFF"):
        return 65535
    low, high = float(values.min()), float(values.max())
    for white in (1, 255) if image.mode == "F" else (255, 65535):
        inside = low >= -FLOAT_SLACK * white and high <= (1 + FLOAT_SLACK) * white
        if inside and (white == 1 or image.mode == "I" or high > LEAST_LEVEL):
            return white
    raise ValueError(
        f"its values run from {low:.4g} to {high:.4g}, so its range is unknown; save it in 8 bits"
    )


def _loaded(file: Path | bytes, *, draft: bool) -> tuple[Image.Image, bytes | None]:
    with opened(file) as image:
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
