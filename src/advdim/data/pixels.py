"""Pixels: their layout, their range and their levels, with errors that name the fix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advdim import memory
from advdim.errors import InputError, first_line
from advdim.limits import check_resolution

ROUNDING = 1e-5  # how far outside [0,1] resizing or arithmetic may leave a pixel
LEAST_LEVEL = 8  # a float image that is never negative and passes this is taken to run from 0 to 255
FLOAT_SLACK = 0.01  # of the range: how far filtering may have left a float image outside it
EIGHT_BIT, SIXTEEN_BIT = 255, 65535  # steps from black to white
OFF_LEVEL = 0.02  # of a step: five times what float32 loses on the finest grid
DIM = 0.3  # a deep image with no brighter pixel uses 14 of its 16 bits at most
FEW_BANDS, MANY_BANDS = 4, 16  # RGB with alpha; and a satellite's, which are still fewer than a side's pixels
NORMALIZED = (
    "They look normalized by mean and std. Remove Normalize from your transform, and normalize inside the "
    "model: torch.nn.Sequential(torchvision.transforms.Normalize(mean, std), model), or "
    "advdim.load_model(name, mean=mean, std=std). A timm:, torchvision: or hf: model does so already."
)


def as_tensor(values: Any, what: str = "images") -> Tensor:
    """With no copy where PyTorch can share the memory."""
    if isinstance(values, Tensor):
        return values.detach().as_subclass(Tensor)
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            return torch.stack(list(values)).detach()
        array = np.asarray(values)
        if not array.dtype.isnative or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        # DLPack shares a read-only array, such as a memory map, without a warning. Nothing writes to it.
        return torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        kind = type(values).__name__
        raise InputError(f"Expected {what} as numbers, got {kind} ({first_line(error)}).") from error


def has_channels_last(shape: Sequence[int]) -> bool:
    """Of one image with three axes. Channels come first unless the shape leaves no doubt."""
    first, middle, last = shape
    if first <= FEW_BANDS or (middle == last and last > FEW_BANDS):
        return False
    return last <= FEW_BANDS or first == middle > MANY_BANDS or last <= MANY_BANDS < min(first, middle)


def laid_out(images: Tensor) -> Tensor:
    """As (N, C, H, W), in uint8 or float. Channels that come last are moved, and uint16 is scaled."""
    shape = tuple(images.shape)
    if images.ndim != 4:
        fix = " For one image, pass image[None]; for gray ones, images[:, None]." if images.ndim == 3 else ""
        raise InputError(f"Expected images of shape (N, C, H, W), got {shape}.{fix}")
    if has_channels_last(shape[1:]):
        images = images.permute(0, 3, 1, 2)
    if min(images.shape[2:]) > 1:
        check_resolution(max(images.shape[2:]))
    if images.dtype == torch.uint16:
        return images.float().div_(images.new_full((), SIXTEEN_BIT, dtype=torch.float32))
    if not images.is_floating_point() and images.dtype != torch.uint8:
        raise InputError(f"Expected float images in [0,1], uint8 or uint16, got {images.dtype}.")
    return images


def check_values(images: Tensor, *, box: bool = True) -> None:
    if not images.is_floating_point() or not images.numel():
        return
    low, high = (float(value) for value in images.aminmax())
    if not (abs(low) < torch.inf and abs(high) < torch.inf):
        raise InputError("The images hold NaN or infinite values.")
    if box and (low < -ROUNDING or high > 1 + ROUNDING):
        fix = "Divide them by 255, or pass uint8." if low >= 0 and high > LEAST_LEVEL else NORMALIZED
        raise InputError(f"Expected pixels in [0,1], got values from {low:.3g} to {high:.3g}. {fix}")


def compact(image: Tensor) -> np.ndarray:
    """A checked image as uint8 if that loses nothing, or else as float32."""
    image = laid_out(image[None])[0]
    check_values(image)
    if image.dtype == torch.uint8:
        return image.cpu().contiguous().numpy()
    values = image.cpu().float().contiguous().numpy()
    levels = np.rint(values * np.float32(255)).astype(np.uint8)
    return levels if np.array_equal(as_unit(levels), values) else values.clip(0, 1)


def is_wide(values: np.ndarray) -> bool:
    """Whether they are whole numbers in a type of over 16 bits."""
    return values.dtype.kind in "iu" and values.itemsize > 2


def white_of(values: np.ndarray) -> int:
    """The value of white. A type of over 16 bits does not tell it, so the values must leave no doubt."""
    if values.dtype.kind == "b":
        return 1
    if values.dtype.kind in "iu" and values.itemsize <= 2:
        return 256**values.itemsize - 1
    low, high, whole = float(values.min()), float(values.max()), values.dtype.kind in "iu"
    for white in (EIGHT_BIT, SIXTEEN_BIT) if whole else (1, EIGHT_BIT):
        inside = low >= -FLOAT_SLACK * white and high <= (1 + FLOAT_SLACK) * white
        if inside and (white == 1 or whole or high > LEAST_LEVEL):
            return white
    raise ValueError(
        f"its values run from {low:.4g} to {high:.4g}, so its range is unknown; scale it to [0,1], or give a "
        "transform that does"
    )


def from_stored(values: np.ndarray, white: int | None = None) -> np.ndarray:
    """float32 in [0,1], from a file's own values. int8 and int16 have their zero in the middle."""
    white = white or white_of(values)
    black = np.iinfo(values.dtype).min if values.dtype.kind == "i" and values.itemsize <= 2 else 0
    return ((values.astype(np.float32) - black) / np.float32(white)).clip(0, 1)


def as_unit(pixels: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """float32 in [0,1], exactly as torchvision's ToTensor gives it."""
    return np.divide(pixels, np.float32(255 if pixels.dtype == np.uint8 else 1), out=out, dtype=np.float32)


def as_levels(pixels: np.ndarray, levels: int = EIGHT_BIT) -> np.ndarray:
    """Whole numbers, in uint8 if they fit and else in uint16."""
    if pixels.dtype == np.uint8 and levels == EIGHT_BIT:
        return pixels
    return np.rint(as_unit(pixels) * levels).astype(np.uint8 if levels == EIGHT_BIT else np.uint16)


def levels_of(images: Tensor, grids: Sequence[int] = (EIGHT_BIT, SIXTEEN_BIT)) -> int | None:
    """The first of these `grids` on which every pixel lies."""

    def lies_on(levels: int, image: Tensor) -> bool:
        steps = image.float() * levels
        return bool((steps - steps.round()).abs().max() <= OFF_LEVEL * levels / SIXTEEN_BIT)

    if images.dtype == torch.uint8:
        return EIGHT_BIT
    parts = images.split(max(1, 2**24 // max(1, images[:1].numel())))  # 64 MiB at a time
    return next((levels for levels in grids if all(lies_on(levels, part) for part in parts)), None)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Gray and RGB stand in for each other. No other band is ever dropped or made up."""
    if len(pixels) == channels:
        return pixels
    if (len(pixels), channels) == (1, 3):
        return pixels.repeat(3, 0)
    if (len(pixels), channels) == (3, 1):
        return as_gray(as_tensor(pixels)).numpy()
    raise ValueError(
        f"it has {len(pixels)} bands, where {channels} are expected; a transform can choose some"
    )


def for_the_eye(pixels: np.ndarray) -> tuple[np.ndarray, float]:
    """An image in [0,1], and by how much it was brightened: 12 bits in a 16-bit file would look black."""
    peak = float(pixels.max())
    factor = 1 / peak if pixels.dtype != np.uint8 and 0 < peak < DIM else 1.0
    return as_unit(pixels) * factor, factor


def as_gray(images: Tensor) -> Tensor:
    """(..., 3, H, W) to (..., 1, H, W) with Pillow's weights. Equal channels keep their exact values."""
    red, green, blue = images.float().split(1, -3)
    gray = red + 0.587 * (green - red) + 0.114 * (blue - red)
    return gray.round().to(torch.uint8) if images.dtype == torch.uint8 else gray


def check_room(count: int, need: int) -> None:
    """For `count` images, of which `need` bytes are not in memory yet."""
    if need > memory.available():
        raise InputError(
            f"{count:,} such images need another {need / 2**30:.0f} GiB. Pass fewer, or use advdim.measure, "
            "which keeps none in memory."
        )


def unequal(first: tuple[int, ...], second: tuple[int, ...]) -> InputError:
    return InputError(
        f"The images differ in shape: {tuple(first)} and {tuple(second)}. Resize them in your transform."
    )
