"""What the engine asks of an attack."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.goal import Problem
from advdim.attacks.rowwise import Record, per_image
from advdim.models.contract import Logits


@dataclass
class Found(Record):
    best: Tensor  # the smallest perturbation that fooled the model
    distance: Tensor  # its size; infinite while there is none
    steps: Tensor  # passes through the model so far
    doubtful: Tensor  # the attack itself suspects that `best` is far from the least
    margin: Tensor  # the margin that is left, for the attacks that hold their radius fixed

    @classmethod
    def nothing(cls, x: Tensor) -> Self:
        zero = x.new_zeros(len(x))
        return cls(x.new_zeros(x.shape), zero + torch.inf, zero, zero > 0, zero + torch.inf)


@dataclass
class State(Record):
    """An attack adds its own fields."""

    problem: Problem
    found: Found
    done: Tensor

    @classmethod
    def of(cls, problem: Problem, **own: Any) -> Self:
        return cls(
            problem, Found.nothing(problem.x), torch.zeros_like(problem.label, dtype=torch.bool), **own
        )

    def keep(self, delta: Tensor, distance: Tensor, fooled: Tensor) -> None:
        found, better = self.found, fooled & (distance < self.found.distance) & ~self.done
        torch.where(per_image(better, delta), delta, found.best, out=found.best)
        found.distance = distance.where(better, found.distance)


class Rule(Protocol):
    """Hashable, and equal to another only if their steps are the same: it names a recorded graph."""

    def update(self, model: Logits, constraints: Constraints, state: Any) -> None:
        """Take one step in `state`, with no wait for the host. Slots that are done may step on, and must then
        neither raise nor change what they found.
        """
