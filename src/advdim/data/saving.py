"""Writing images so that they read back bit for bit."""

from pathlib import Path

import numpy as np
from PIL import Image

from advdim import storage
from advdim.data.formats import array_in
from advdim.data.pixels import EIGHT_BIT
from advdim.data.viewing import COLORS
from advdim.errors import InputError

TIFF = (".tif", ".tiff")


def lossless_suffixes(bands: int, levels: int) -> tuple[str, ...]:
    """The usual one first."""
    if levels == EIGHT_BIT and bands in COLORS:
        return (".png", ".bmp", *TIFF)
    return (".png", *TIFF) if bands == 1 else TIFF


def save_exactly(path: Path, pixels: np.ndarray) -> np.ndarray:
    """Write (C, H, W) in uint8 or uint16, and return what a reader gets from the file."""
    suffixes = lossless_suffixes(len(pixels), np.iinfo(pixels.dtype).max)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path.suffix} may change pixels, which would undo an example. Use {suffixes[0]}.")
    with storage.atomic(path) as scratch:
        image = pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)
        if suffixes == TIFF:
            import tifffile

            kind = "rgb" if len(pixels) == 3 else "minisblack"
            tifffile.imwrite(scratch, image, photometric=kind, planarconfig="contig")
        else:
            Image.fromarray(image).save(scratch, compress_level=3)
        if (read := array_in(scratch)) is None:
            with Image.open(scratch) as file:
                read = np.atleast_3d(np.array(file)).transpose(2, 0, 1)
        if not np.array_equal(read, pixels):
            raise OSError(f"{path} did not read back as written.")
    return read
