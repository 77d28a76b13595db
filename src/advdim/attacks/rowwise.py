"""Per-image arithmetic on batches. Every function keeps the first dimension."""

import copy
from collections.abc import Callable, Iterator
from typing import Self

import torch
from torch import Tensor

TINY = 1e-20  # keeps a divisor off zero
NORMS = ("l2", "linf", "l1", "l0")
TOP_LEVEL = 255  # of an 8-bit image


class Record:
    """The base of dataclasses whose fields are tensors with a row for each image, or other records."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        mapped = copy.copy(self)
        for name, value in vars(self).items():
            setattr(mapped, name, value.map(function) if isinstance(value, Record) else function(value))
        return mapped

    def tensors(self) -> Iterator[Tensor]:
        for value in vars(self).values():
            yield from value.tensors() if isinstance(value, Record) else [value]

    def take(self, rows: Tensor) -> Self:
        return self.map(lambda values: values.index_select(0, rows))

    def put(self, rows: Tensor, other: Self) -> None:
        for mine, theirs in zip(self.tensors(), other.tensors(), strict=True):
            mine.index_copy_(0, rows, theirs)


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """(N,) shaped to broadcast against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).flatten(1).sum(1)


def size(a: Tensor, norm: str = "l2") -> Tensor:
    flat = a.flatten(1)
    if norm == "l2":
        return torch.linalg.vector_norm(flat, dim=1)
    if norm == "linf":
        return flat.amax(1).maximum(-flat.amin(1))
    return (flat.abs() if norm == "l1" else flat.sign().abs_()).sum(1)


def over(a: Tensor | float, b: Tensor) -> Tensor:
    """a / b, for a divisor that may be zero and is never negative."""
    return a / b.clamp_min(TINY)


def scaled(a: Tensor, factor: Tensor) -> Tensor:
    return a * per_image(factor, a)


def unit(a: Tensor) -> Tensor:
    return scaled(a, over(1, size(a)))


def on_grid_(a: Tensor, levels: int) -> Tensor:
    """Rounds to whole levels, in place. The divisor is a tensor, or a GPU would multiply by its inverse."""
    return a.mul_(levels).round_().div_(a.new_full((), levels))


def pick(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(per_image(condition, a), a, b)


def bisect(enough: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, halvings: int) -> Tensor:
    """The least value between `low` and `high` that is `enough`, from above; `high` if none is."""
    for _ in range(halvings):
        middle = (low + high) / 2
        fine = enough(middle)
        low, high = torch.where(fine, low, middle), torch.where(fine, middle, high)
    return high
