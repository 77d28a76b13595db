"""Per-image arithmetic on batches. Every function keeps the first dimension."""

from collections.abc import Callable

import torch
from torch import Tensor

State = dict[str, Tensor]
TINY = 1e-20
NORMS = ("l2", "linf", "l1", "l0")


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """(N,) shaped to broadcast against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(tuple(range(1, a.ndim)))


def size(a: Tensor, norm: str = "l2") -> Tensor:
    if norm == "l2":
        return dot(a, a).sqrt()
    dims = tuple(range(1, a.ndim))
    if norm == "linf":
        return a.abs().amax(dims)
    return (a if norm == "l1" else a.sign()).abs().sum(dims)


def scaled(a: Tensor, factor: Tensor) -> Tensor:
    return a * per_image(factor, a)


def unit(a: Tensor) -> Tensor:
    return scaled(a, 1 / size(a).clamp_min(TINY))


def on_grid_(a: Tensor) -> Tensor:
    """Rounds to 8-bit levels, in place."""
    return a.mul_(255).round_().div_(255)


def pick(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(per_image(condition, a), a, b)


def take(state: State, rows: Tensor) -> State:
    return {name: values[rows] for name, values in state.items()}


def bisect(enough: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, halvings: int) -> Tensor:
    """The least value between `low` and `high` that is `enough`, from above; `high` if none is."""
    for _ in range(halvings):
        middle = (low + high) / 2
        fine = enough(middle)
        low, high = torch.where(fine, low, middle), torch.where(fine, middle, high)
    return high
