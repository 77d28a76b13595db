"""Projected gradient ascent inside a budget. docs/robust-accuracy.md has its equations.

A run goes from progress 0 to 1 with momentum and a shrinking step. Its early gradients may be taken at noisy
points, which shows it the pixels that a robust network has learned to ignore. Once it fools the model, it
starts over at the next smaller budget, so that an image is searched in full at only the one that it resists.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints.balls import Ball
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.constraints.geometry import Iterate
from advdim.attacks.engine.state import State
from advdim.attacks.goal import Problem, linearize
from advdim.attacks.rowwise import over, per_image, size
from advdim.bounds.budget import within
from advdim.models.contract import Logits

FIRST_STEP = 2.0  # of the radius: from any point of the ball to any other, as in APGD
LAST_STEP = 0.5  # of the radius, over the run's number of steps: a longer run can afford a finer end
MOMENTUM = 0.5
BLUR_UNTIL = 0.7  # the progress at which gradients are sharp again
ALL_RIVALS = -1  # cross-entropy, in place of the margin against one class


def unbroken(budgets: Tensor, distance: Tensor) -> Tensor:
    """The largest of `budgets`, (B,) or (N, B), that an example at `distance` does not fit; 0 if none."""
    return (budgets * ~within(distance[:, None], budgets)).amax(1)


@dataclass
class Ascending(State):
    at: Iterate
    budgets: Tensor  # (N, B)
    radius: Tensor
    rival: Tensor
    steps: Tensor  # of a run
    blur: Tensor  # at the start, as a share of the ball's own
    age: Tensor
    bias: Tensor  # (N, classes): the true logits less those of the copy, at the clean image


@dataclass(frozen=True)
class Ascent:
    """`found.margin` is the least margin against the rival, at the last radius."""

    ball: Ball
    depth: float = 0.0  # the share of the clean margin by which an example must pass the boundary
    random: bool = False  # the model is, so an early success may be a lucky draw and only the end counts

    def start(
        self, problem: Problem, constraints: Constraints, origin: Tensor, radius: Tensor, **run: Tensor
    ) -> Ascending:
        at = Iterate(origin, torch.zeros_like(origin), *constraints.room(problem.x))
        self.ball.project(at, radius)
        return Ascending.of(problem, at=at, radius=radius, age=torch.zeros_like(radius), **run)

    def update(self, model: Logits, constraints: Constraints, s: Ascending) -> None:
        problem, at, found, norm = s.problem, s.at, s.found, constraints.norm
        progress = s.age / s.steps

        # Look, and keep what fools the model.
        spread = (
            s.blur * self.ball.blur(s.radius, at.delta[0].numel()) * (1 - progress / BLUR_UNTIL).clamp_min(0)
        )
        point = (problem.x + at.delta).addcmul_(torch.randn_like(at.delta[:1]), per_image(spread, at.delta))
        logits, pullback = linearize(model, point.clamp_(0, 1))
        logits = logits + s.bias
        margin, sharp, distance = problem.margin(logits), (spread == 0) & ~s.done, size(at.delta, norm)
        fooled = sharp & (margin < -problem.safety - self.depth * problem.clean_margin)
        fooled = fooled & (progress >= self.random)
        s.keep(at.delta, distance, fooled)

        rival, alone = s.rival.clamp_min(0)[:, None], s.rival != ALL_RIVALS
        mixture = torch.zeros_like(logits).scatter_(1, rival, 1.0)
        weights = problem.against(mixture.where(alone[:, None], problem.rivals(logits, 1.0)))
        margin = (problem.split(logits)[0] - logits.gather(1, rival)[:, 0]).where(alone, margin)
        found.margin = found.margin.fmin(margin).where(sharp, found.margin).masked_fill(fooled, torch.inf)
        s.radius, s.age = unbroken(s.budgets, distance).where(fooled, s.radius), (s.age + 1) * ~fooled
        s.done = (s.age > s.steps) | (s.radius == 0)

        # Step.
        gradient = pullback(weights)
        at.momentum.mul_(MOMENTUM).addcmul_(gradient, per_image(over(1, size(gradient)), gradient))
        self.ball.descend(at, s.radius, FIRST_STEP * (1 - progress) ** 2 + LAST_STEP / s.steps)
