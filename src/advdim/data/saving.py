"""Writing 8-bit images so that they read back bit for bit."""

from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from advdim import storage
from advdim.errors import InputError

LOSSLESS = (".png", ".bmp", ".tif", ".tiff")


def save_exactly(path: Path, image: Tensor | np.ndarray) -> np.ndarray:
    """Write (C, H, W) uint8, and return what a reader gets from the file."""
    if path.suffix.lower() not in LOSSLESS:
        raise InputError(f"{path.suffix} may change pixels, which would undo an example. Use .png.")
    pixels = image.cpu().numpy() if isinstance(image, Tensor) else image
    with storage.atomic(path) as scratch:
        Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(
            scratch, compress_level=3
        )
        with Image.open(scratch) as file:
            read = np.atleast_3d(np.array(file)).transpose(2, 0, 1)
        if not np.array_equal(read, pixels):
            raise OSError(f"{path} did not read back as written.")
    return read
