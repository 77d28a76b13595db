"""Watching and amending a model's operations as they run, with no tracing and no change to the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from advdim.attacks.constraints.stairs import Stairs
from advdim.models.contract import Logits, Model, scores_of

SQUASHES = {"softmax", "log_softmax", "sigmoid"}
STEPS = {"round", "floor", "ceil", "trunc", "sign"}
CASTS = {"to", "type", "byte", "int", "long", "short"}
THRESHOLDS = {"gt", "ge", "lt", "le", "greater", "less", "greater_equal", "less_equal"}
RANKS = {"median", "nanmedian", "kthvalue", "sort", "quantile"}
WEIGHTED = {"conv2d", "convolution", "linear", "matmul", "mm", "einsum"}

Hook = Callable[[str, Callable[..., Any], tuple[Any, ...]], Any]


class Intercept(TorchFunctionMode):
    """Sends each operation through `hook(name, call, args)`, where `call(*args)` performs it."""

    def __init__(self, hook: Hook) -> None:
        super().__init__()
        self.hook = hook

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "").split(".")[0].strip("_")
        return self.hook(name, lambda *given: func(*given, **(kwargs or {})), args)


def _floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class Trace:
    """What one forward pass did that matters to an attack."""

    def __init__(self, model: Model, images: Tensor) -> None:
        self.shape = images.shape
        self.squashed: tuple[str, Tensor] | None = None  # the last softmax or sigmoid, and its output
        self.rounding: tuple[str, Tensor] | None = None  # the first rounding of a whole image, and its input
        self.blocked = False  # a step function sits on the gradient's path
        self.stepped = False  # a step function ran, on that path or off it
        self.ranked = False
        self.depthwise = False  # a convolution has a filter for each channel
        with Intercept(self._see):
            self.scores = scores_of(model(images))

    def _see(self, name: str, call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if not args or not _floating(args[0]):
            return call(*args)
        before = args[0].detach().clone() if name in STEPS else args[0].detach()
        on_path = args[0].requires_grad
        result = call(*args)
        truncates = name in CASTS and isinstance(result, Tensor) and not result.is_floating_point()
        if (name in STEPS or truncates) and self.rounding is None and before.shape == self.shape:
            self.rounding = (name if name in STEPS else "floor", before)
        if name in THRESHOLDS and self.rounding is None and before.shape == self.shape and len(args) > 1:
            self.rounding = ("threshold", before - args[1])
        self.blocked |= on_path and name in STEPS
        self.stepped |= name in STEPS
        self.ranked |= on_path and name in RANKS
        self.depthwise |= name == "conv2d" and len(args) > 1 and args[1].shape[1] == 1 < args[0].shape[-3]
        if name in SQUASHES:
            self.squashed = (name, result)
        return result


def straight_through(model: Logits) -> Logits:
    """The same outputs, with step functions given the gradient of the identity."""

    def hook(name: str, call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if name in STEPS and _floating(args[0]) and args[0].requires_grad:
            return call(args[0].detach().clone(), *args[1:]) + (args[0] - args[0].detach())
        return call(*args)

    return _under(hook, model)


def reattached(model: Logits) -> Logits:
    """The same outputs, with `detach` and `no_grad` undone, so that the gradient is the function's own."""

    def logits(images: Tensor) -> Tensor:
        def hook(name: str, call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
            with torch.set_grad_enabled(wanted):
                return args[0].clone() if name == "detach" else call(*args)

        wanted = torch.is_grad_enabled()
        return _under(hook, model)(images)

    return logits


def _under(hook: Hook, model: Logits) -> Logits:
    def logits(images: Tensor) -> Tensor:
        with Intercept(hook):
            return model(images)

    return logits


def bypassed(model: Logits, like: Tensor, stairs: Stairs | None) -> Logits:
    """The same outputs, with all that precedes the first layer of weights given a linear gradient.

    This reaches past what no gradient crosses: integer casts, NumPy, a codec. The slope for each
    channel is fitted once on smooth images, so normalization is accounted for.
    """
    count = like[0].numel()

    def run(images: Tensor, amend: Callable[[Tensor], Tensor]) -> Tensor:
        wanted, waiting = torch.is_grad_enabled(), [True]

        def hook(name: str, call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
            with torch.set_grad_enabled(wanted or torch.is_grad_enabled()):  # overrides an inner no_grad
                first = args[0] if waiting and name in WEIGHTED and _floating(args[0]) else None
                if first is not None and len(first) == len(images):
                    waiting.clear()
                    return call(amend(first), *args[1:])
                return call(*args)

        with Intercept(hook):
            return model(images.detach())

    def shaped(images: Tensor, inner: Tensor) -> Tensor:
        if inner[0].numel() == count:
            return images
        return torch.nn.functional.interpolate(images, inner.shape[-2:], mode="bilinear")

    coarse = torch.rand(8, like.shape[1], 2, 2, device=like.device)
    smooth = torch.nn.functional.interpolate(coarse, like.shape[-2:], mode="bilinear")
    if stairs:  # on its levels, the slope through a rounding comes out as 1
        smooth = (smooth * stairs.levels + stairs.offset).floor() / stairs.levels
    slopes = []

    def fit(inner: Tensor) -> Tensor:
        source = shaped(smooth, inner)
        source = source - source.mean((0, 2, 3), keepdim=True)
        covariance = (source * inner.reshape(source.shape)).mean((0, 2, 3), keepdim=True)
        slopes.append(covariance / source.square().mean((0, 2, 3), keepdim=True))
        return inner

    with torch.no_grad():
        run(smooth, fit)

    def logits(images: Tensor) -> Tensor:
        def reconnect(inner: Tensor) -> Tensor:
            source = shaped(images, inner)
            return inner.detach() + (slopes[0] * (source - source.detach())).reshape(inner.shape)

        return run(images, reconnect)

    return logits
