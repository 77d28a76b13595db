"""Projected gradient ascent inside a ball. docs/search.md has its equations.

A run goes from progress 0 to 1 with momentum and a shrinking step. Its early gradients may be taken at noisy
points, which shows it the pixels that a robust network has learned to ignore.
"""

from dataclasses import dataclass

import torch

from advdim.attacks.algorithms import schedule
from advdim.attacks.algorithms.bounded import Bounded, Inside
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.goal import linearize
from advdim.attacks.rowwise import over, per_image, size
from advdim.models.contract import Logits

LAST_STEP = 0.5  # of the radius, over the run's number of steps: a longer run can afford a finer end
MOMENTUM = 0.5


@dataclass(frozen=True)
class Ascent(Bounded):
    def update(self, model: Logits, constraints: Constraints, s: Inside) -> None:
        problem, at, progress = s.problem, s.at, s.progress
        point = constraints.point(problem.x, at.delta)
        change = point - problem.x if constraints.discrete else at.delta
        deviation = s.blur * self.ball.blur(s.radius, point[0].numel()) * schedule.blur_left(progress)
        point.addcmul_(torch.randn_like(point[:1]), per_image(deviation, point))
        logits, pullback = linearize(model, constraints.off_the_walls_(point))
        logits = logits + s.bias

        # Against all rivals, this is cross-entropy. A target must end up ahead of each one, so it cools.
        cooling = schedule.temperature(problem, progress, problem.margin(logits), linear=False)
        margin, weights = problem.facing(logits, s.rival, cooling.where(problem.targeted, 1.0))
        self.record(s, change, logits, margin, deviation == 0)

        gradient = constraints.project(pullback(weights))
        at.momentum.mul_(MOMENTUM).addcmul_(gradient, per_image(over(1, size(gradient)), gradient))
        self.ball.descend(at, s.radius, s.stride * (1 - progress) ** 2 + LAST_STEP / s.steps)
