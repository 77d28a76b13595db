"""The model contract: pixels in [0,1] go in, and logits of shape (N, classes) come out."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from advdim.data.preprocessing import Preprocessing, Size
from advdim.errors import InputError

type Model = Callable[[Tensor], Any]
type Logits = Callable[[Tensor], Tensor]
type Resolution = int | Size
type Preprocess = Callable[[Image.Image, Size], np.ndarray]  # to (C, H, W) in uint8; see recipes.py

DESCRIPTION = {"classes", "resolution", "channels", "recipe", "fit"}
DESCRIPTION |= {"notes", "regime", "architecture", "file"}
LIBRARIES = ("torch", "torchvision", "timm", "transformers")  # their modules register all that they call


def size_of(resolution: Resolution) -> Size:
    return (resolution, resolution) if isinstance(resolution, int) else resolution


def resolution_of(size: Sequence[int]) -> Resolution:
    """One number for a square."""
    height, width = map(int, size)
    return height if height == width else (height, width)


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values).float().view(-1, 1, 1), persistent=False)

    def extra_repr(self) -> str:
        mean, std = (", ".join(f"{v:.4g}" for v in t.flatten().tolist()) for t in (self.mean, self.std))
        return f"mean ({mean}) and std ({std})"

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class FlipChannels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.flip(1)


class Resize(nn.Module):
    """Bilinear and antialiased, for networks that take one size only."""

    def __init__(self, size: Sequence[int]) -> None:
        super().__init__()
        self.size = tuple(size)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-2:] == self.size:
            return images
        shrinks = images.shape[-1] > self.size[-1] or images.shape[-2] > self.size[-2]
        return nn.functional.interpolate(images, self.size, mode="bilinear", antialias=shrinks)


def clamped(values: Tensor, low: float, high: float) -> Tensor:
    """`clamp` gives no gradient to a value that lies on a bound, as black and white pixels do. This does."""
    bounded = values.clamp(low, high)
    return torch.where(bounded == values, values, bounded)


class Rounded(nn.Module):
    """With the gradient of the identity."""

    def forward(self, values: Tensor) -> Tensor:
        return values.detach().round() + (values - values.detach())


class Levels(Rounded):
    """Whole numbers from 0 to 255, for a graph that takes uint8."""

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(clamped(images, 0, 1) * 255)


class Classifier(nn.Module):
    """A network behind its preprocessing, with what is known of its classes and its input.

    `recipe` makes its input from a photo. `notes` are sentences for the report. `regime` and `fit` are how a
    study trained it. `architecture` is the name under which a library builds the network, such as
    "timm:resnet18". `file` holds its weights, and may know the photos that it was trained on.
    """

    def __init__(
        self,
        network: Model,
        before: Sequence[nn.Module] = (),
        *,
        classes: Sequence[str] | None = None,
        resolution: Resolution | None = None,
        channels: int = 3,
        recipe: Preprocess | None = None,
        fit: str | None = None,
        notes: Sequence[str] = (),
        regime: str | None = None,
        architecture: str | None = None,
        file: Path | None = None,
    ) -> None:
        super().__init__()
        self.before = nn.Sequential(*before)
        self.network = network
        self.classes = list(classes) if classes else None
        self.resolution = resolution
        self.channels = channels
        self.recipe = recipe
        self.fit = fit
        self.notes = list(notes)
        self.regime = regime
        self.architecture = architecture
        self.file = file

    def rebuilt(self, before: Sequence[nn.Module], network: Model | None = None) -> "Classifier":
        """The same description, with other layers in front, or with another network."""
        described = {name: getattr(self, name) for name in DESCRIPTION}
        return Classifier(self.network if network is None else network, before, **described)

    def preprocessing(
        self, size: Size, channels: int, fit: str | None = None, transform: Callable[[Any], Any] | None = None
    ) -> Preprocessing:
        """How a photo becomes its input. The user's `fit` or `transform` replaces its own way."""
        fit = fit or self.fit
        recipe = None if fit else self.recipe
        return Preprocessing(size, channels, fit or "squash", recipe, transform, ladder=bool(self.regime))

    def forward(self, images: Tensor) -> Tensor:
        return scores_of(self.network(self.before(images)))


def scores_of(output: Any) -> Tensor:
    """The tensor of scores inside whatever a model returns."""
    if isinstance(output, Tensor):
        return output
    if hasattr(output, "logits"):
        return scores_of(output.logits)
    if isinstance(output, Mapping):
        named = [k for k in ("logits", "out", "output", "scores") if k in output] or list(output)
        if len(named) > 1 and "logits" not in named:
            raise InputError(f"The model returns {named}. Name its class scores 'logits'.")
        return scores_of(output[named[0]])
    if isinstance(output, tuple | list) and output:
        return scores_of(output[0])
    if hasattr(output, "__array__"):
        return torch.as_tensor(output)
    raise InputError(f"Expected the model to return class scores, got {type(output).__name__}.")


def as_logits(scores: Tensor, count: int) -> Tensor:
    """(N, classes) in float32. A single score z stands for the two classes (0, z)."""
    if count == 1 and scores.ndim < 2:  # the model squeezed its batch away
        scores = scores.reshape(1, -1)
    if scores.shape[:1] != (count,) or sum(size > 1 for size in scores.shape[1:]) > 1:
        raise InputError(f"Expected scores of shape ({count}, classes), got {tuple(scores.shape)}.")
    logits = scores.reshape(count, -1).float()
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def _tensors(model: Model) -> Iterator[Tensor]:
    return chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else iter(())


def device_of(model: Model) -> torch.device | None:
    return next((tensor.device for tensor in _tensors(model)), None)


def in_float32(model: Model, device: torch.device) -> Model:
    """The model itself if it computes in float32 on `device`, or else a converted copy."""
    if not isinstance(model, nn.Module) or all(
        t.device == device
        and not t.is_inference()
        and (t.dtype == torch.float32 or not t.is_floating_point())
        for t in _tensors(model)
    ):
        return model
    return copy.deepcopy(model).to(device, torch.float32)


def _unregistered(module: nn.Module) -> list[Any]:
    """The functions and modules that a module holds outside its tree, where `eval` does not reach."""
    if type(module).__module__.partition(".")[0] in LIBRARIES:
        return []
    values = [value for name, value in vars(module).items() if name not in DESCRIPTION]
    held = chain.from_iterable(v if isinstance(v, list | tuple) else [v] for v in values)
    return [
        item
        for item in held
        if callable(item) and not (inspect.isbuiltin(item) or inspect.getmodule(item) is nn.functional)
    ]


def modules_of(model: Any) -> list[nn.Module]:
    """Those of a module, or those that a function refers to by name."""
    if isinstance(model, nn.Module):
        return list(model.modules())
    held = [getattr(model, "__self__", None), *getattr(model, "__dict__", {}).values()]
    if inspect.isfunction(model):
        with suppress(ValueError):  # it refers to a variable that has no value yet
            names = inspect.getclosurevars(model)
            held += [*names.nonlocals.values(), *names.globals.values()]
    return [module for item in held if isinstance(item, nn.Module) for module in item.modules()]


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Hold a model in eval mode, then give each module its own mode back.

    A plain function may call modules that we cannot see, so those are caught as they run.
    """
    training: list[nn.Module] = []

    def hold(root: nn.Module, inputs: object = None) -> None:
        for module in root.modules():
            if module.training:
                training.append(module)
                module.training = False

    hook = None
    hidden = [model]
    if isinstance(model, nn.Module):
        hold(model)
        hidden = [item for module in model.modules() for item in _unregistered(module)]
    for item in hidden:  # a bound method, such as net.forward, runs none of its module's hooks
        if isinstance(owner := getattr(item, "__self__", None), nn.Module):
            hold(owner)
    if hidden or device_of(model) is None:
        hook = nn.modules.module.register_module_forward_pre_hook(
            lambda module, _: hold(module) if module.training else None
        )
    try:
        yield
    finally:
        if hook:
            hook.remove()
        for module in training:
            module.training = True
