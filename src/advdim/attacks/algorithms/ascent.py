"""Projected gradient ascent inside a ball. docs/search.md has its equations.

A run goes from progress 0 to 1 with momentum and a shrinking step. Its early gradients may be taken at noisy
points, which shows it the pixels that a robust network has learned to ignore.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.algorithms import schedule
from advdim.attacks.algorithms.bounded import Bounded, Inside
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.goal import linearize
from advdim.attacks.rowwise import over, per_image, size
from advdim.models.contract import Logits

LAST_STEP = 0.5  # of the radius, over the run's number of steps: a longer run can afford a finer end
MOMENTUM = 0.5
# The temperature of the softmax over all rivals, in clean margins. At a fixed one, as in cross-entropy, a
# model with small logits would have its nearest rival drown among the others.
WARMTH = 0.25
LEAST_LOOKS = 3  # before a run may give up: at its start, and after two steps
FADING_HOPE = 0.7  # the share of its hope that a run has lost by its end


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

        # A target must end up ahead of each rival, so there the temperature falls.
        cooling = schedule.temperature(problem, progress, problem.margin(logits), linear=False)
        warm = WARMTH * problem.clean_margin
        margin, weights = problem.facing(logits, s.rival, cooling.where(problem.targeted, warm))
        self.record(s, change, logits, margin, deviation == 0)
        give_up_if_hopeless(s, margin)

        gradient = constraints.project(pullback(weights))
        at.momentum.mul_(MOMENTUM).addcmul_(gradient, per_image(over(1, size(gradient)), gradient))
        self.ball.descend(at, s.radius, s.stride * (1 - progress) ** 2 + LAST_STEP / s.steps)


def give_up_if_hopeless(s: Inside, margin: Tensor) -> None:
    """Most of a margin goes in the first steps. A run with too much left only reports how near it came."""
    least = s.found.margin.minimum(margin)
    hopeless = (s.age >= LEAST_LOOKS) & (least > s.hope * (1 - FADING_HOPE * s.progress)) & ~s.done
    s.found.margin = least.where(hopeless, s.found.margin)
    s.done = s.done | hopeless
