"""SimBA (Guo et al., 2019): try a step along one basis vector, either way, and keep it if it helps."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from advdim.attacks.algorithms.base import Attack
from advdim.attacks.constraints import subspaces
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.state import State
from advdim.attacks.goal import Problem
from advdim.attacks.judging.results import Results
from advdim.attacks.rowwise import over, pick, scaled, size
from advdim.models.contract import Logits

STRIDE = 1_000_003  # a prime above any likely k, so that its multiples visit every basis vector in turn
TRIM_QUERIES = 8
FIRST_STEP, STEP_RANGE, STEP_CHANGE = 0.05, (1e-5, 2.0), 1.25  # of the step that each image finds for itself
WARM_UP, SETTLED = 8, 50  # queries before it changes, and after which it only grows
MEMORY = 50  # queries over which the margin's response is averaged
MOVES = 0.53  # for each query left: a vector takes 1.5 queries, and a fifth of the budget is kept in reserve
LEAST_MOVES = 10


@dataclass
class Walk(State):
    delta: Tensor
    margin: Tensor
    turn: Tensor  # counts basis vectors
    way: Tensor  # +1, then -1
    step: Tensor
    response: Tensor  # of the margin to a unit step


@dataclass(frozen=True)
class SimBA(Attack):
    """Needs scores only. It searches the given subspace, or else the low frequencies.

    Without a `step`, each image finds one that would close its margin within the budget of `queries`.
    """

    queries: int = 10_000
    step: float | None = None
    norms: ClassVar[tuple[str, ...]] = ("l2",)
    clips: ClassVar[bool] = False

    def run(self, results: Results, rows: Tensor) -> None:
        x, constraints = results.problem.x, results.constraints
        basis = constraints.subspace or subspaces.dct(x.shape[1:], min(x[0].numel(), self.queries // 2)).to(
            x.device
        )

        def start(problem: Problem, _: Tensor) -> Walk:
            one = torch.ones_like(problem.sign)
            turn, margin = torch.randint_like(problem.label, basis.k), problem.margin(problem.logits)
            steps = {"way": one, "step": one * (self.step or FIRST_STEP), "response": 0 * one}
            return Walk.of(problem, delta=torch.zeros_like(problem.x), margin=margin, turn=turn, **steps)

        walk = replace(self, queries=self.queries - TRIM_QUERIES)
        found = results.run(walk, results.ready.reference, rows, start, replace(constraints, basis=basis))
        results.steps[rows] += found.steps
        results.offer(rows, found.best, found.distance)
        results.trim(rows, TRIM_QUERIES)

    def update(self, model: Logits, constraints: Constraints, s: Walk) -> None:
        problem, basis, spent = s.problem, constraints.basis, s.found.steps + 1
        assert basis
        chosen = problem.x.new_zeros(len(spent), basis.k).scatter_(
            1, (s.turn * STRIDE % basis.k)[:, None], 1.0
        )
        trial = s.delta + scaled(basis.expand(chosen).view(s.delta.shape), s.way * s.step)
        clipped = trial.clamp(*constraints.room(problem.x))
        logits = model(constraints.point(problem.x, clipped))
        margin, fooled = problem.margin(logits), problem.fooled(logits, problem.safety)
        better = (margin < s.margin) | fooled
        if constraints.coupled:  # clipping would leave the subspace
            better &= size(clipped - trial) == 0
        fooled &= better
        s.keep(clipped, size(clipped), fooled)

        s.response = s.response.lerp((margin - s.margin).abs() / s.step, 1 / spent.clamp(max=MEMORY))
        if self.step is None:
            moves = (MOVES * (self.queries - spent)).clamp(LEAST_MOVES, max(LEAST_MOVES, basis.k))
            wanted = over(s.margin.clamp_min(problem.safety), s.response * moves)
            # Near the boundary the wanted step tends to 0, and would never cross it.
            least = s.step.where(spent > SETTLED, s.step / STEP_CHANGE)
            s.step = s.step.where(
                spent < WARM_UP, wanted.clamp(least, s.step * STEP_CHANGE).clamp(*STEP_RANGE)
            )
        onward = better | (s.way < 0)
        s.delta, s.margin = pick(better, clipped, s.delta), margin.where(better, s.margin)
        s.turn, s.way, s.done = s.turn + onward, onward * 2.0 - 1, fooled | (spent >= self.queries)
