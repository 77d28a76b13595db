"""Checks on the tensors that a caller passes, with errors that name the fix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from advdim.errors import InputError
from advdim.limits import check_resolution

NAMED = 5  # images in a message
ROUNDING = 1e-5  # how far outside [0,1] resizing or arithmetic may leave a pixel


def checked_images(images: Any, *, box: bool = True) -> Tensor:
    images = torch.as_tensor(images).detach()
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
    if not images.numel():
        return images
    if min(shape[2:]) > 1:
        check_resolution(max(shape[2:]))
    if images.is_floating_point():
        low, high = (float(value) for value in images.aminmax())
        if not (abs(low) < torch.inf and abs(high) < torch.inf):
            raise InputError("The images hold NaN or infinite values.")
        if box and (low < -ROUNDING or high > 1 + ROUNDING):
            fix = (
                "Divide them by 255, or pass uint8."
                if low >= 0 and high > 8
                else "If they are normalized by mean and std, pass the raw pixels and normalize inside "
                "the model."
            )
            raise InputError(f"Expected pixels in [0,1], got values from {low:.3g} to {high:.3g}. {fix}")
    return images


def as_float(images: Tensor, device: torch.device, *, box: bool = True) -> Tensor:
    with torch.inference_mode(False):
        pixels = images.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
        if images.dtype == torch.uint8:
            return pixels.div_(pixels.new_full((), 255))  # by a number, a GPU would round otherwise
        return pixels.clamp_(0, 1) if box else pixels


def check_logits(logits: Tensor, names: Sequence[object]) -> Tensor:
    """The logits of clean images. NaN would be read as the first class, and as a model that nothing fools."""
    broken = (logits.isnan().any(1) | logits.amax(1).isinf()).nonzero()[:, 0].tolist()
    if broken:
        listed = ", ".join(str(names[row]) for row in broken[:NAMED]) + ", ..." * (len(broken) > NAMED)
        raise InputError(
            f"The model returns NaN or infinite scores for {len(broken)} of {len(logits)} clean images: "
            f"{listed}. It must take pixels in [0,1]."
        )
    return logits


def checked_classes(name: str, values: Any, count: int, classes: int | None) -> Tensor:
    """One class index for each of `count` images. Only a target may be given once for all."""
    try:
        given = torch.as_tensor(values).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Expected {name} as class indices, got {type(values).__name__}.") from error
    if given.ndim == 0 and (name == "target" or count == 1):
        given = given.expand(count)
    if given.shape not in ((count,), (count, 1)) or (given != given.long()).any():
        raise InputError(
            f"Expected {name} as {count} class indices, got {given.dtype} of shape {tuple(given.shape)}."
        )
    with torch.inference_mode(False):
        given = given.reshape(count).long().clone()
    if count and classes and not (given.min() >= 0 and given.max() < classes):
        span = f"{int(given.min())} to {int(given.max())}"
        raise InputError(f"The model has classes 0 to {classes - 1}, got {name} from {span}.")
    return given
