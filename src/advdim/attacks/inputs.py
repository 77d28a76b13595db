"""Checks on the tensors that a caller passes, with errors that name the fix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from advdim.attacks.rowwise import NORMS
from advdim.data.pixels import as_gray, as_tensor, check_values, laid_out
from advdim.data.streams import indices_of, is_block, refuse_shuffled
from advdim.errors import InputError, choose
from advdim.models.adapters import as_classifier
from advdim.models.contract import Model
from advdim.models.predicting import channels_for
from advdim.settings.typed import as_budgets, check_budgets, check_default_norm

type Budget = float | str
NAMED = 5  # images in a message


def checked_images(images: Any, *, box: bool = True) -> Tensor:
    images = laid_out(as_tensor(images))
    check_values(images, box=box)
    return images


def model_inputs(model: Model, source: Any, labels: Any, *, box: bool = True) -> tuple[Tensor, Any]:
    """Any source of images as one checked tensor; and `labels`, or else those that came with the images."""
    with torch.inference_mode(False):
        images, labels = pixels_and_labels(source, labels, model)
        images = checked_images(images, box=box)
        if images.shape[1] == 3 and channels_for(model, images.shape[2:]) == 1:
            images = as_gray(images)
    return images, labels


def pixels_and_labels(source: Any, labels: Any = None, model: Model | None = None) -> tuple[Tensor, Any]:
    """Neither is checked yet. One block of numbers is a collection in memory as it stands."""
    if is_block(source):
        return as_tensor(source), labels
    from advdim.loading import in_memory  # with pandas, which a tensor does not need

    if labels is not None:
        refuse_shuffled(source, "labels")
        return in_memory(source, model, labelled=False).images, labels
    data, classes = in_memory(source, model), None if model is None else as_classifier(model).classes
    return data.images, data.labels_for(classes) if classes else data.labels


def checked_norm(norm: str | None, eps: Budget | Sequence[Budget] | None) -> str:
    """L2 is the default only where there is no budget."""
    if norm is None and eps is not None:
        check_default_norm(as_budgets(eps))
    return choose("norm", "l2" if norm is None else norm, NORMS)


def checked_budgets(eps: Budget | Sequence[Budget], norm: str) -> tuple[float, ...]:
    budgets = as_budgets(eps)
    check_budgets(budgets, norm)
    return tuple(budgets)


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


def is_multi_hot(labels: Any, count: int) -> bool:
    """Rows of 0 and 1 that are not all one-hot."""
    try:
        given = as_tensor(labels)
    except InputError:
        return False
    if given.ndim != 2 or len(given) != count or given.shape[1] < 2:
        return False
    return bool(((given == 0) | (given == 1)).all() and (given.sum(1) != 1).any())


def checked_multi_hot(labels: Any, outputs: int) -> Tensor:
    with torch.inference_mode(False):
        given = as_tensor(labels).cpu().long().clone()
    if given.shape[1] != outputs:
        raise InputError(f"The model has {outputs} outputs, got multi-hot labels with {given.shape[1]}.")
    return given


def checked_classes(name: str, values: Any, count: int, classes: int | None) -> Tensor:
    """One class for each of `count` images, as an index or one-hot. A target may be given once for all."""
    try:
        given = as_tensor(values).cpu()
    except InputError as error:
        raise InputError(f"Expected {name} as class indices, got {type(values).__name__}.") from error
    given = indices_of(given) if given.shape[:1] == (count,) else given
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
