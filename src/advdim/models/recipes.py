"""From a photo to a model's input, by the resize, crop and interpolation of the library that owns it.

A recipe is called with a PIL image and a size, and returns (C, H, W) in uint8, in RGB order. At the model's
own size these are its owner's pixels; at another, the same steps are scaled. A deeper image comes one band at
a time, in the mode F, and goes back as float32. `str` describes a recipe for
the report, and `repr` identifies it. A recipe imports its library when it is called, since most runs
need none of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from advdim.data.preprocessing import Size, planes, resized
from advdim.errors import InputError


def _with_channels(image: Image.Image, channels: int) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode in (mode, "F") else image.convert(mode)


@dataclass(frozen=True)
class CropRecipe:
    """That of a study with `fit = "crop"`, for a network that has left its run folder."""

    def __call__(self, image: Image.Image, size: Size) -> np.ndarray:
        return planes(resized(_with_channels(image, 3), size, "crop"))

    def __str__(self) -> str:
        return "A bilinear, antialiased resize of the center of the photo."


@dataclass(frozen=True)
class OwnRecipe:
    """Stands for the user's code, which made the images that a model was hardened on. No file holds code."""

    def __call__(self, image: Image.Image, size: Size) -> np.ndarray:
        raise InputError(
            "This model was trained on images that your own code prepared. Give that code as --transform. If "
            "it only resized them, give --fit squash or --fit crop."
        )

    def __str__(self) -> str:
        return "The user's own code, which this file does not hold."


@dataclass(frozen=True)
class TimmRecipe:
    interpolation: str
    crop_pct: float
    crop_mode: str
    mean: tuple[float, ...]  # fills the margins in the mode "border"
    channels: int = 3

    def __call__(self, image: Image.Image, size: Size) -> np.ndarray:
        return _timm_transform(self, tuple(size))(_with_channels(image, self.channels)).numpy()

    def __str__(self) -> str:
        resize = {"squash": "the whole photo", "border": "the long side, with margins"}.get(
            self.crop_mode, "the short side"
        )
        crop = f"the central {100 * self.crop_pct:.3g}%"
        return f"timm's own transform: a {self.interpolation} resize of {resize}, then {crop}."


@lru_cache(maxsize=64)
def _timm_transform(recipe: TimmRecipe, size: Size) -> Callable[[Image.Image], torch.Tensor]:
    from timm.data import create_transform

    return create_transform(
        (recipe.channels, *size),
        interpolation=recipe.interpolation,
        crop_pct=recipe.crop_pct,
        crop_mode=recipe.crop_mode,
        mean=recipe.mean,
        normalize=False,
    )


@dataclass(frozen=True)
class TorchvisionRecipe:
    interpolation: str
    resize: int
    crop: int
    channels: int = 3

    def __call__(self, image: Image.Image, size: Size) -> np.ndarray:
        from torchvision import transforms
        from torchvision.transforms import functional

        height, width = (round(side * self.resize / self.crop) for side in size)
        if height == width:
            resize = transforms.Resize(height, transforms.InterpolationMode(self.interpolation))
        else:
            from timm.data.transforms import ResizeKeepRatio

            resize = ResizeKeepRatio((height, width), interpolation=self.interpolation)
        cropped = functional.center_crop(resize(_with_channels(image, self.channels)), list(size))
        return functional.pil_to_tensor(cropped).numpy()

    def __str__(self) -> str:
        crop = f"the central {100 * self.crop / self.resize:.3g}%"
        return f"torchvision's own transform: a {self.interpolation} resize of the short side, then {crop}."


@dataclass(frozen=True)
class ProcessorRecipe:
    """A Hugging Face processor does all in one call, so its last steps are undone: the model repeats them."""

    processor: Any = field(repr=False, compare=False)
    name: str
    settings: str  # the processor's, as JSON
    size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool

    def __call__(self, image: Image.Image, size: Size) -> np.ndarray:
        if image.mode == "F":
            raise InputError(
                "A Hugging Face processor would cut these images to 8 bits. Give --fit or --transform."
            )
        scaled = {
            name: self._scaled(dict(own), size)
            for name in ("size", "crop_size", "pad_size")
            if tuple(size) != self.size and (own := getattr(self.processor, name, None))
        }
        values = processed(self.processor, _with_channels(image, len(self.mean)), **scaled)
        if values.shape[1:] != tuple(size):  # some processors make only squares, or do not resize at all
            from torchvision.transforms import functional

            cover = max(wanted / side for wanted, side in zip(size, values.shape[1:], strict=True))
            values = functional.resize(values, [round(side * cover) for side in values.shape[1:]])
            values = functional.center_crop(values, list(size))
        mean, std = (np.array(v, np.float32)[:, None, None] * 255 for v in (self.mean, self.std))
        levels = values.numpy()[:: -1 if self.bgr else 1] * std + mean
        return levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)

    def _scaled(self, lengths: dict[str, int | None], size: Size) -> dict[str, int]:
        down, across = (wanted / own for wanted, own in zip(size, self.size, strict=True))
        factors = {"height": down, "width": across}
        return {key: round(n * factors.get(key, max(down, across))) for key, n in lengths.items() if n}

    def __str__(self) -> str:
        return f"The resize and crop of the model's own Hugging Face processor, {self.name}."


def processed(processor: Any, image: Image.Image, **options: Any) -> torch.Tensor:
    return processor(images=image, return_tensors="pt", **options)["pixel_values"][0].float()
