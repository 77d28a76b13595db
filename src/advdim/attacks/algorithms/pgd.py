"""The dimensionality paper's attack: projected gradient descent that stops when the model is fooled."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from advdim.attacks.algorithms.base import Attack
from advdim.attacks.constraints.balls import Ball
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.constraints.geometry import Iterate
from advdim.attacks.engine.state import State
from advdim.attacks.goal import linearize
from advdim.attacks.judging.results import Results
from advdim.attacks.rowwise import over, pick, size
from advdim.errors import InputError
from advdim.models.contract import Logits

TRIM_PASSES = 12


@dataclass(frozen=True)
class PGD(Attack):
    """Unit-gradient steps on cross-entropy from the clean image. The defaults are the paper's.

    Attributes:
        step: The L2 length of a step.
        steps: The most that an image takes.
        radius: The largest change, in L2.
        bisect: Depart from the paper by trimming the last step's overshoot.
    """

    step: float = 0.01
    steps: int = 5000
    radius: float = 1000.0
    bisect: bool = False
    norms: ClassVar[tuple[str, ...]] = ("l2",)
    needs_gradient: ClassVar[bool] = True
    last_look: ClassVar[int] = 1  # passes after the last step, to see whether it worked

    def __post_init__(self) -> None:
        if not (self.step > 0 and self.steps > 0 and self.radius > 0):
            raise InputError(f"PGD needs a positive step, number of steps and radius, got {self}.")

    def run(self, results: Results, rows: Tensor) -> None:
        copies = results.ready.copies
        # The error of bfloat16 is as large as several steps.
        network = copies.exact if copies.fast.precision == "bfloat16" else copies.fast
        found = results.run(self, network, rows, lambda problem, _: State.of(problem))
        results.steps[rows] += found.steps - self.last_look
        results.offer(rows, found.best, found.distance)
        if self.bisect:
            results.trim(rows, TRIM_PASSES)

    def length(self, linear_distance: Tensor) -> Tensor:
        return torch.full_like(linear_distance, self.step)

    def update(self, model: Logits, constraints: Constraints, s: State) -> None:
        """`best` holds the last iterate even where it fails, which adversarial training learns from."""
        problem, delta = s.problem, s.found.best
        logits, pullback = linearize(model, constraints.point(problem.x, delta))
        fooled = problem.fooled(logits, problem.safety)
        gradient = constraints.project(pullback(problem.cross_entropy(logits)))
        slope = size(gradient)
        length = self.length(over(problem.margin(logits), slope))
        at = Iterate(delta.clone(), gradient, *constraints.room(problem.x))
        Ball("l2").step(at, gradient, over(length, slope), torch.full_like(slope, self.radius))
        s.found.distance = size(delta).where(fooled & ~s.done, s.found.distance)
        s.found.best = pick(fooled | s.done, delta, at.delta)
        s.done = fooled | (s.found.steps + 1 >= self.steps + self.last_look) | (slope == 0)
