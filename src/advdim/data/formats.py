"""Files that hold more than an 8-bit photo does: any depth, and any number of bands."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from advdim import limits
from advdim.data.pixels import has_channels_last
from advdim.errors import import_extra

type File = Path | bytes

SNIFFED = 132  # bytes; DICOM's mark is the last four
TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_MARK, PNG_DEPTH_AT = b"\x89PNG", 24
PNG_SAMPLES = {0: (1, 0), 2: (3, 0), 4: (1, 1), 6: (3, 1)}  # by color type: the bands, and those of alpha


def array_in(file: File, *, alpha: bool = False, peek: bool = False) -> np.ndarray | None:
    """(C, H, W) as it is stored, or None for a photo that Pillow reads with no loss.

    `alpha` keeps a band that the file calls transparency. `peek` reads the header alone, and gives zeros.
    """
    if (len(file) if isinstance(file, bytes) else file.stat().st_size) > limits.MAX_FILE_BYTES:
        raise ValueError(f"past the limit of {limits.MAX_FILE_BYTES // 2**20} MiB for a file")
    if isinstance(file, bytes):
        start = file[:SNIFFED]
    else:
        with file.open("rb") as stream:
            start = stream.read(SNIFFED)
    if start.endswith(b"DICM"):  # its preamble may be a TIFF header
        return _dicom(file, peek)
    if start.startswith(TIFF_MARKS):
        return _tiff(file, alpha, peek)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy(file)
    if start.startswith(PNG_MARK) and start[PNG_DEPTH_AT : PNG_DEPTH_AT + 1] == bytes([16]):
        return _deep_png(file, start, alpha, peek)
    return None


def source_of(file: File) -> Any:
    """What a reader opens."""
    return io.BytesIO(file) if isinstance(file, bytes) else file


def _blank(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """It takes no memory. A file that would take too much is refused here, before it is decoded."""
    if math.prod(shape) > limits.MAX_VALUES:
        raise ValueError(f"past the limit of {limits.MAX_VALUES:,} values")
    return np.broadcast_to(np.zeros((), dtype), shape)


def _bands_first(values: np.ndarray) -> np.ndarray:
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif":
        raise ValueError(f"it holds {values.dtype} of shape {values.shape}, which is no image")
    if values.ndim == 2:
        return values[None]
    return values.transpose(2, 0, 1) if has_channels_last(values.shape) else values


def _tiff(file: File, alpha: bool, peek: bool) -> np.ndarray | None:
    """The pages of a stack are bands too."""
    import tifffile

    with tifffile.TiffFile(source_of(file)) as tiff:
        series = tiff.series[0]
        page, blank = series.keyframe, _blank(series.shape, series.dtype)
        transparent = not alpha and len(page.extrasamples) == 1 and page.extrasamples[0] != 0
        plain_bands = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        one_photo = len(series.pages) == 1 and (transparent or not page.extrasamples or not plain_bands)
        if one_photo and page.bitspersample <= 8:
            return None
        values = blank if peek else series.asarray()
    if transparent:
        values = values[(slice(None),) * series.axes.index("S") + (slice(-1),)]
    values = np.moveaxis(values, [series.axes.index(axis) for axis in "YX"], [-2, -1])
    return _bands_first(values.reshape(-1, *values.shape[-2:]))


def _deep_png(file: File, start: bytes, alpha: bool, peek: bool) -> np.ndarray:
    """Pillow would drop the low byte of every color."""
    width, height = np.frombuffer(start, ">u4", 2, offset=16).tolist()
    bands, transparency = PNG_SAMPLES[start[PNG_DEPTH_AT + 1]]
    values = _blank((height, width, bands + transparency), np.uint16)
    if not peek:
        from imagecodecs import png_decode

        values = np.atleast_3d(png_decode(file if isinstance(file, bytes) else file.read_bytes()))
    return values.transpose(2, 0, 1)[: bands + transparency if alpha else bands]


def _dicom(file: File, peek: bool) -> np.ndarray:
    """The stored values, with no rescale or window. Frames are bands."""
    data = import_extra("pydicom", "dicom").dcmread(source_of(file), stop_before_pixels=peek)
    shape = (int(data.get("NumberOfFrames") or 1), data.Rows, data.Columns, data.SamplesPerPixel)
    blank = _blank(shape, np.uint8 if data.BitsAllocated <= 8 else np.uint16)
    values = blank if peek else data.pixel_array.reshape(shape)
    return values.transpose(0, 3, 1, 2).reshape(-1, data.Rows, data.Columns)


def _npy(file: File) -> np.ndarray:
    values = np.load(source_of(file), None if isinstance(file, bytes) else "r", allow_pickle=False)
    return _bands_first(values)
