"""The figures that will be reported. Each is a question about a budget: who can be fooled within it?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from advdim.attacks.algorithms.bounded import largest_resisted
from advdim.attacks.strategy.efforts import STRAGGLERS, Level
from advdim.bounds.budget import within
from advdim.bounds.quantile import rank

JUST_BELOW = 0.98  # of a quantile: the budget at which it is challenged
LEAST_REACH = 0.1  # the gap to a quantile up to which an image contends, though no tactic has gained as much


@dataclass(frozen=True)
class Quantile:
    rate: float
    members: Tensor  # (N,) bool: the images at hand that it is taken over
    known: Tensor  # (N,) their distances from an earlier attack, which a fresh one may not match
    others: Tensor  # the distances of further images that count

    @classmethod
    def over(cls, rate: float, members: Tensor, zeros: int = 0) -> "Quantile":
        """`zeros` more images count as fooled with no change."""
        unknown = torch.full(members.shape, torch.inf, device=members.device)
        return cls(rate, members, unknown, unknown.new_zeros(zeros))

    @cached_property
    def count(self) -> int:
        return int(self.members.sum()) + len(self.others)

    def value(self, distance: Tensor) -> Tensor:
        """With no wait for the host: images that are no members sort last."""
        at_hand = distance.minimum(self.known).where(self.members, torch.inf)
        return torch.cat([at_hand, self.others]).sort().values[rank(self.count, self.rate) - 1]

    def among(self, rows: Tensor, distance: Tensor) -> "Quantile":
        """The same figure with only `rows` at hand, when all images have reached this `distance`."""
        known, elsewhere = distance.minimum(self.known), self.members.index_fill(0, rows, False)
        return Quantile(
            self.rate, self.members[rows], known[rows], torch.cat([self.others, known[elsewhere]])
        )

    def to(self, device: torch.device) -> "Quantile":
        return Quantile(self.rate, *(values.to(device) for values in (self.members, self.known, self.others)))


@dataclass(frozen=True)
class Figures:
    least: bool = True  # each image's least distance is wanted
    budgets: tuple[float, ...] = ()  # at which the user has asked for robust accuracy
    customary: tuple[float, ...] = ()  # at which it is given unasked
    quantiles: tuple[Quantile, ...] = ()

    def to(self, device: torch.device) -> "Figures":
        return replace(self, quantiles=tuple(quantile.to(device) for quantile in self.quantiles))

    def below(self, distance: Tensor) -> Tensor:
        """The largest radius at which fooling each image would move a figure; 0 if there is none."""
        radius = largest_resisted(distance.new_tensor([0.0, *self.budgets, *self.customary]), distance)
        for quantile in self.quantiles:
            budget = JUST_BELOW * quantile.value(distance)
            radius = torch.where(quantile.members & (distance > budget), radius.maximum(budget), radius)
        return radius

    def fell(self, before: Tensor, after: Tensor, effort: Level) -> bool:
        """Whether a robust accuracy or a quantile has moved between these distances."""
        stragglers = dict.fromkeys(self.customary, effort.stragglers) | dict.fromkeys(
            self.budgets, STRAGGLERS
        )
        for budget, share in stragglers.items():
            newly_fooled = within(after, budget) & ~within(before, budget)
            if newly_fooled.sum() > math.floor(share * len(before)):
                return True
        return any(q.value(after) < (1 - effort.moves) * q.value(before) for q in self.quantiles)


def contending(quantiles: Sequence[Quantile], distance: Tensor, gain: float = 0.0) -> Tensor:
    """Whether each image would move a quantile if its distance fell by the share `gain`, or by a tenth."""
    near, after_gain = torch.zeros_like(distance, dtype=torch.bool), 1 - max(LEAST_REACH, gain)
    for quantile in quantiles:
        value = quantile.value(distance)
        near |= quantile.members & (distance > JUST_BELOW * value) & (after_gain * distance <= value)
    return near


def contenders(quantiles: Sequence[Quantile], distance: Tensor, most: int, gain: float) -> Iterator[Tensor]:
    """For a job that was attacked in parts: the rows that decide a quantile, `most` at a time and each once.

    `gain` is a large one among those seen in the job. The caller lowers `distance` in place, which may bring
    further rows near.
    """
    waiting = torch.ones_like(distance, dtype=torch.bool)
    while True:
        rows = (contending(quantiles, distance, gain) & waiting).nonzero()[:most, 0]
        if not len(rows):
            return
        waiting[rows] = False
        yield rows
