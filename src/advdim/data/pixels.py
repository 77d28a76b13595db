"""Checks on the pixels that a caller passes, with errors that name the fix."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from advdim.errors import InputError, first_line
from advdim.limits import check_resolution

ROUNDING = 1e-5  # how far outside [0,1] resizing or arithmetic may leave a pixel
LEAST_LEVEL = 8  # a float image that is never negative and passes this is taken to run from 0 to 255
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


def check_layout(images: Tensor) -> None:
    shape = tuple(images.shape)
    if images.ndim != 4:
        fix = " For one image, pass image[None]." if images.ndim == 3 else ""
        raise InputError(f"Expected images of shape (N, C, H, W), got {shape}.{fix}")
    if shape[3] in (1, 3, 4) and shape[1] > 4:
        raise InputError(
            f"Expected the layout (N, C, H, W), got {shape}, which has its channels last. Pass "
            "images.permute(0, 3, 1, 2)."
        )
    if not images.is_floating_point() and images.dtype != torch.uint8:
        raise InputError(f"Expected float images in [0,1] or uint8, got {images.dtype}.")
    if min(shape[2:]) > 1:
        check_resolution(max(shape[2:]))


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
    check_layout(image[None])
    check_values(image)
    if image.dtype == torch.uint8:
        return image.cpu().contiguous().numpy()
    values = image.cpu().float().contiguous().numpy()
    levels = np.rint(values * np.float32(255)).astype(np.uint8)
    return levels if np.array_equal(as_unit(levels), values) else values.clip(0, 1)


def as_unit(pixels: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """float32 in [0,1], exactly as torchvision's ToTensor gives it."""
    return np.divide(pixels, np.float32(255 if pixels.dtype == np.uint8 else 1), out=out, dtype=np.float32)


def as_levels(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels * 255).astype(np.uint8)


def as_gray(images: Tensor) -> Tensor:
    """(..., 3, H, W) to (..., 1, H, W) with Pillow's weights. Equal channels keep their exact values."""
    red, green, blue = images.float().split(1, -3)
    gray = red + 0.587 * (green - red) + 0.114 * (blue - red)
    return gray.round().to(torch.uint8) if images.dtype == torch.uint8 else gray


def stacked(images: list[np.ndarray]) -> np.ndarray:
    """uint8 if every image is."""
    if len(shapes := {image.shape for image in images}) > 1:
        raise unequal(*sorted(shapes)[:2])
    return np.stack(images if all(i.dtype == np.uint8 for i in images) else [as_unit(i) for i in images])


def unequal(first: tuple[int, ...], second: tuple[int, ...]) -> InputError:
    return InputError(
        f"The images differ in shape: {tuple(first)} and {tuple(second)}. Resize them in your transform."
    )
