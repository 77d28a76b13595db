"""JAX functions, with JAX's own gradient."""

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from advdim.errors import import_extra
from advdim.models.contract import Classifier
from advdim.models.foreign import Foreign, Pullback
from advdim.models.layout import Arranged, Layout


class Jax(Foreign):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return Jax, (self.function,)

    @cached_property
    def compiled(self) -> tuple[Any, Any, Any]:
        jax = import_extra("jax", "jax")

        def scores(pixels: Any) -> Any:
            with jax.default_matmul_precision("float32"):  # on a GPU, the default keeps 10 bits
                return self.function(pixels).astype("float32")

        linearized = jax.jit(lambda pixels: jax.vjp(scores, pixels))
        return jax.jit(scores), linearized, jax.jit(lambda pullback, gradient: pullback(gradient)[0])

    def scores(self, pixels: np.ndarray) -> Any:
        return np.asarray(self.compiled[0](_padded(pixels, "edge")))[: len(pixels)]

    def linearized(self, pixels: np.ndarray) -> tuple[Any, Pullback]:
        _, linearize, pull = self.compiled
        scores, pullback = linearize(_padded(pixels, "edge"))
        count = len(pixels)
        return np.asarray(scores)[:count], lambda g: np.asarray(pull(pullback, _padded(g, "constant")))[
            :count
        ]


def _padded(batch: np.ndarray, mode: Any) -> np.ndarray:
    """To a power of two, since JAX compiles again for each batch size."""
    missing = 2 ** (len(batch) - 1).bit_length() - len(batch)
    return np.pad(batch, [(0, missing)] + [(0, 0)] * (batch.ndim - 1), mode) if missing else batch


def from_jax(function: Callable[[Any], Any], *, channels_last: bool = True, channels: int = 3) -> Classifier:
    """A JAX function from a batch of pixels in [0,1] to class scores, as a model with JAX's own gradient.

    It takes (N, H, W, C), as Flax does, or with `channels_last=False` (N, C, H, W).
    """
    network = Arranged(Jax(function), Layout(channels, None, channels_last, 4))
    return Classifier(network, channels=channels, notes=["Scores and gradients come from JAX."])


def as_jax(function: Any, probe: Tensor) -> Classifier | None:
    """`function` as a model, if JAX can trace it from images like `probe` to scores, in either order."""
    if (jax := sys.modules.get("jax")) is None:
        return None
    count, channels, height, width = probe.shape
    for last, shape in ((False, (count, channels, height, width)), (True, (count, height, width, channels))):
        try:
            scores = jax.eval_shape(lambda x: function(x), jax.ShapeDtypeStruct(shape, np.float32))
        except Exception:  # not that order, or not JAX
            continue
        if getattr(scores, "shape", ())[:1] == (count,):
            return from_jax(function, channels_last=last, channels=channels)
    return None
