"""How a photo becomes a model's input: by the model's own recipe, the user's transform, or a plain resize."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from advdim.data.formats import File
from advdim.data.pixels import as_gray, as_tensor, compact, from_stored, is_wide, white_of, with_channels
from advdim.data.viewing import COLORS, DRAFT_UP_TO, Picture, read
from advdim.errors import InputError, first_line
from advdim.limits import check_resolution

FITS = ("squash", "crop")
USUAL_SIDE = 224  # for a model that does not know its own size
type Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class Preprocessing:
    """`transform` comes before `recipe`, and that before `fit`. Pixels are (C, H, W), uint8 or float32."""

    size: Size
    channels: int = 3
    fit: str = "squash"
    recipe: Callable[[Image.Image, Size], np.ndarray] | None = None
    transform: Callable[[Any], Any] | None = None
    ladder: bool = False  # decode a large JPEG at a fraction of its size, as a study does

    def of_file(self, file: File, white: int | None = None) -> np.ndarray:
        """`white` is that of a type that does not tell its own."""
        viewer = not (self.transform or self.recipe)
        draft = viewer and self.ladder and max(self.size) <= DRAFT_UP_TO
        return self.of_picture(read(file, self.channels, viewer=viewer, draft=draft), white)

    def of_picture(self, picture: Picture, white: int | None = None) -> np.ndarray:
        if isinstance(picture, np.ndarray):
            if self.transform:
                return self._transformed(_as_stored(picture))
            return self._of_values(picture, white if white and is_wide(picture) else white_of(picture))
        if self.channels == 1 and (self.transform or not self.recipe):
            picture = picture.convert("L")
        if self.transform:
            return self._transformed(picture)
        return with_channels(self._resized(picture), self.channels)

    def _resized(self, image: Image.Image) -> np.ndarray:
        return self.recipe(image, self.size) if self.recipe else planes(resized(image, self.size, self.fit))

    def _of_values(self, values: np.ndarray, white: int) -> np.ndarray:
        """Band by band, and back onto the file's own levels."""
        bands = [self._resized(Image.fromarray(band)) for band in from_stored(values, white)]
        pixels = with_channels(np.concatenate(bands).clip(0, 1), self.channels)
        if values.dtype.kind != "f":
            pixels = np.rint(pixels * white) / np.float32(white)
        return compact(as_tensor(pixels))

    def of_input(self, pixels: np.ndarray) -> np.ndarray:
        """A model's input that the user has made changes only for another size, or for a gray model."""
        if self.channels == 1 and len(pixels) == 3:
            pixels = as_gray(as_tensor(pixels)).numpy()
        if pixels.shape[1:] == self.size:
            return pixels
        return np.stack(
            [np.asarray(resized(Image.fromarray(plane), self.size, self.fit)) for plane in pixels]
        )

    def _transformed(self, image: Image.Image | np.ndarray) -> np.ndarray:
        assert self.transform
        try:
            result = self.transform(image)
        except Exception as error:  # a fault in the transform must not pass for an unreadable photo
            raise InputError(f"The transform failed: {type(error).__name__}: {first_line(error)}") from error
        pixels = as_tensor(np.array(result) if isinstance(result, Image.Image) else result, "its result")
        if pixels.ndim == 2:
            pixels = pixels[None]
        elif pixels.ndim == 3 and pixels.shape[2] in COLORS and pixels.shape[0] not in COLORS:
            pixels = pixels.permute(2, 0, 1)
        elif pixels.ndim == 4 and len(pixels) == 1:
            pixels = pixels[0]
        if pixels.ndim != 3:
            raise InputError(f"Expected the transform to return one image, got {tuple(pixels.shape)}.")
        return compact(pixels)

    def __str__(self) -> str:
        if self.transform:
            return f"Your own transform, {_steps_of(self.transform)}."
        if self.recipe:
            return str(self.recipe)
        part = "center of the photo" if self.fit == "crop" else "whole photo"
        return f"A bilinear, antialiased resize of the {part}{', in gray' * (self.channels == 1)}."


def _as_stored(values: np.ndarray) -> Image.Image | np.ndarray:
    """What a transform is given: one band as Pillow opens it, and several as (H, W, C)."""
    return Image.fromarray(values[0]) if len(values) == 1 else np.array(values.transpose(1, 2, 0), order="C")


def _steps_of(function: Callable[..., Any]) -> str:
    """torchvision's transforms show their steps. Other objects show only an address, which is left out."""
    text = " ".join(repr(function).split())
    return getattr(function, "__name__", type(function).__name__ if " at 0x" in text else text)


def checked_size(resolution: int | Sequence[int]) -> Size:
    sides = np.atleast_1d(resolution)
    if sides.dtype.kind not in "iu" or sides.shape not in ((1,), (2,)):
        raise InputError(f"Expected the resolution in pixels, or (height, width); got {resolution!r}.")
    return check_resolution(int(sides[0])), check_resolution(int(sides[-1]))


def usual_size(sides: Sequence[int]) -> Size:
    """The photos' median short side, up to `USUAL_SIDE`."""
    return checked_size(min(USUAL_SIDE, sorted(sides)[len(sides) // 2]))


def resized(image: Image.Image, size: Size, fit: str) -> Image.Image:
    """Antialiased. `fit` is one of `FITS`, and is bilinear unless " bicubic" follows it."""
    kernel = Image.Resampling.BICUBIC if fit.endswith(" bicubic") else Image.Resampling.BILINEAR
    wanted = size[1], size[0]
    return ImageOps.fit(image, wanted, kernel) if fit.startswith("crop") else image.resize(wanted, kernel)


def planes(image: Image.Image) -> np.ndarray:
    """(C, H, W), in uint8 or float32. Pillow takes the channels apart three times as fast as NumPy."""
    if image.mode == "F":
        return np.asarray(image)[None]
    content = b"".join(image.tobytes("raw", band) for band in image.getbands())
    return np.frombuffer(content, np.uint8).reshape(-1, image.height, image.width)
