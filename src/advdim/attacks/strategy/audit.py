"""What each tactic has gained on this model. A gain is the share by which an image came nearer."""

import copy

import numpy as np
from torch import Tensor

from advdim.attacks.findings import Audit

KEPT = 32  # of a tactic's gains at one length: later ones tell more, since other tactics have had their turn
RARE = 0.93  # the quantile of those gains that is taken for what the tactic can do
DIGITS = 4


class Gains:
    """They begin with those of an `earlier` part of the job, which then needs no sample of its own."""

    def __init__(self, earlier: Audit | None) -> None:
        self.table = copy.deepcopy(earlier.get("tactics", {})) if earlier else {}

    def of(self, name: str, level: int) -> list[float]:
        levels = self.table.setdefault(name, [])
        levels.extend([] for _ in range(len(levels), level + 1))
        return levels[level]

    def add(self, name: str, level: int, gains: Tensor) -> None:
        known = self.of(name, level)
        known.extend(round(gain, DIGITS) for gain in gains.tolist())
        del known[: -max(KEPT, len(gains))]

    def typical(self, name: str, level: int) -> float:
        return float(np.mean(self.of(name, level) or 0))

    def large(self, name: str, level: int) -> float:
        return float(np.quantile(self.of(name, level) or 0, RARE, method="higher"))

    def count(self, name: str, least: float) -> int:
        """How often a tactic has gained at least so much, at any length."""
        return sum(gain >= least for gains in self.table.get(name, ()) for gain in gains)

    def largest(self) -> float:
        """What the best tactic can do."""
        runs = [(name, level) for name, levels in self.table.items() for level in range(len(levels))]
        return max((self.large(*run) for run in runs), default=0.0)
