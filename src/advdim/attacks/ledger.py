"""The best verified example for each problem, whichever attack offered it."""

import torch
from torch import Tensor

from advdim.attacks.constraints import Constraints
from advdim.attacks.engine import Rule
from advdim.attacks.judge import Judge
from advdim.attacks.rowwise import State, size, take
from advdim.models.contract import Logits

REDRAWS = 8


class Ledger:
    def __init__(self, problem: State, constraints: Constraints, judge: Judge) -> None:
        self.problem, self.constraints, self.judge = problem, constraints, judge
        x = problem["x"]
        self.rows = torch.arange(len(x), device=x.device)
        self.examples = x.clone()
        self.distance = x.new_full((len(x),), torch.inf)
        self.steps = x.new_zeros(len(x))
        self.findings: dict[str, int] = {}  # images concerned, by finding
        self.spot_checked = self.spot_queries = 0

    def part(self, rows: Tensor) -> State:
        return take(self.problem, rows)

    def delta(self, rows: Tensor) -> Tensor:
        return self.examples[rows] - self.problem["x"][rows]

    def held(self, rows: Tensor) -> Tensor:
        """Those of `rows` that have an example."""
        return rows[self.distance[rows].isfinite()]

    def solve(
        self, rows: Tensor, rule: Rule, model: Logits, *, capture: bool = False, **extra: Tensor
    ) -> State:
        """Run `rule` and count its steps. What it finds has yet to be offered."""
        found = self.judge.engine.solve(rule, model, self.part(rows) | extra, capture=capture)
        self.steps[rows] += found["steps"]
        return found

    def trim(self, rows: Tensor, halvings: int) -> None:
        """Bring each example back along its ray, as far as it still holds."""
        rows = self.held(rows)
        self.offer(
            rows, self.judge.along_ray(self.part(rows), self.delta(rows), self.constraints, 0, 1, halvings)
        )
        self.steps[rows] += halvings

    def offer(self, rows: Tensor, delta: Tensor, claimed: Tensor | None = None) -> Tensor:
        """Keep each perturbation that is smaller than the one held and passes verification.

        Only those that are `claimed` to work are tried. Returns which were smaller and failed.
        """
        x = self.problem["x"][rows]
        point = self.constraints.point(x, delta)
        distance = size(point - x, self.constraints.norm)
        smaller = distance < self.distance[rows]
        if claimed is not None:
            smaller &= claimed
        passed = smaller.clone()
        passed[smaller] = self.judge.fooled(point[smaller], self.part(rows[smaller]))
        passed &= self.constraints.holds(x, point)
        self.examples[rows[passed]], self.distance[rows[passed]] = point[passed], distance[passed]
        return smaller & ~passed

    def offer_or_lengthen(self, rows: Tensor, delta: Tensor, claimed: Tensor | None = None) -> None:
        short = self.offer(rows, delta, claimed)
        if not short.any():
            return
        rows = rows[short]
        delta = self.judge.lengthened(self.part(rows), delta[short], self.constraints)
        # A length that just held on some draws of a random model fails on others half the time.
        for _ in range(REDRAWS if self.judge.random else 1):
            short = self.offer(rows, delta)
            rows, delta = rows[short], 1.015 * delta[short]
            if not len(rows):
                break
