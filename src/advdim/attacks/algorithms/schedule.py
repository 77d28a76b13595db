"""How the search's settings change over a round, whose progress runs from 0 to 1."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advdim.attacks.goal import Problem
from advdim.attacks.rowwise import Record


class ByGoal(NamedTuple):
    untargeted: float
    targeted: float

    def of(self, targeted: Tensor) -> Tensor:
        return torch.where(targeted, self.targeted, self.untargeted)


# The temperature of the softmax over rivals. A target must pass every class, and facing them one at a time
# would zigzag. It starts at a share of the clean margin, and stays above a share of the margin that is left.
FIRST_TEMPERATURE, LINEAR_FIRST_TEMPERATURE = ByGoal(0.048, 0.3), ByGoal(0.048, 0.12)
LEAST_TEMPERATURE, MOST_MARGIN_LEFT = ByGoal(0.2, 0.5), 0.3
SHORT_FIRST = ByGoal(0.4, 0.6)  # of the linear step: the way to a curved rival, or to a target, bends
CURVED = 0.1  # the curvature from which a model counts as such
STRIDE, PATIENCE = ByGoal(1.0, 1.5), ByGoal(1.0, 1.2)  # the way to a target is long: longer steps, and more
# Aiming past the boundary at first wakes units that a smaller change leaves asleep, and leads to better
# optima on robust networks. For each unit of curvature, and at most, as shares of the clean margin.
OVERSHOOT, MOST_OVERSHOOT, OVERSHOOT_BY_GOAL = 1.5, 0.35, ByGoal(1.0, 0.5)
LINEAR_DECAY, MOST_DECAY = 0.8, 0.6  # at first: a linear model can all but start over, and a curved one not
LAST_DECAY, LINEAR_LAST_DECAY = 0.03, 0.001
FADING = 0.7  # the last share of a round, over which decay falls
FIRST_TRUST, LAST_TRUST = 0.25, 0.05
PAST_MARGIN, PAST_TOLERANCE = 0.2, 0.15  # a Newton step aims past the boundary by these shares, doubling
TRUST_PER_TRY = 0.02  # its trust grows by this
PATIENT_TRIES, TRUST_PER_SQUARE = 4, 0.01  # and after so many tries by this times the square of the rest
BLUR_UNTIL = 0.7  # the progress at which gradients are sharp again


class Effort(NamedTuple):
    steps: float  # in a round where the model is linear
    curved_steps: float = 0  # further steps where it curves fully
    rivals: int = 0  # classes to look at after the first round
    decay: float = 0.3  # the share of the perturbation given up in a first step, where the model curves fully
    blur: float = 0.0  # gradients are taken at noisy points, with noise of this share of the perturbation
    begin: float = 0.0  # progress at the start; 1 takes only the Newton steps

    def longer(self, factor: float) -> "Effort":
        return self._replace(steps=factor * self.steps, curved_steps=factor * self.curved_steps)


@dataclass
class Efforts(Record):
    """An `Effort` for each row, so that searches of all kinds share one batch."""

    steps: Tensor
    curved_steps: Tensor
    rivals: Tensor
    decay: Tensor
    blur: Tensor
    begin: Tensor


def length(plan: Efforts, curvature: Tensor, targeted: Tensor) -> Tensor:
    """Of a round, in steps."""
    return plan.steps + plan.curved_steps * curvature * PATIENCE.of(targeted)


def blur_left(progress: Tensor) -> Tensor:
    return (1 - progress / BLUR_UNTIL).clamp_min(0)


def temperature(problem: Problem, progress: Tensor, margin: Tensor, *, linear: bool) -> Tensor:
    clean, targeted = problem.clean_margin, problem.targeted
    first = LINEAR_FIRST_TEMPERATURE if linear else FIRST_TEMPERATURE
    cooling = first.of(targeted) * clean * (1 - progress) ** 2
    least = LEAST_TEMPERATURE.of(targeted) * margin.minimum(MOST_MARGIN_LEFT * clean)
    return cooling.maximum(least).maximum(problem.safety)


def first_share(curvature: Tensor, targeted: Tensor) -> Tensor:
    """Of the way to the linearized boundary, that a round's first step goes."""
    return torch.where(targeted | (curvature > CURVED), SHORT_FIRST.of(targeted), 1.0)


def decay(first: Tensor, progress: Tensor, curvature: Tensor, targeted: Tensor, *, linear: bool) -> Tensor:
    curved = (first if linear else first * STRIDE.of(targeted)).clamp(max=MOST_DECAY)
    bold = LINEAR_DECAY + (curved - LINEAR_DECAY) * curvature
    fading = ((1 - progress) / FADING).clamp(max=1)
    usual = LAST_DECAY + (bold - LAST_DECAY) * fading
    if not linear:
        return usual
    # On a linear model a target's optimum lies where rivals tie, and only tiny steps settle there.
    return torch.where(targeted, LINEAR_LAST_DECAY + bold * fading**3, usual)


def trust(progress: Tensor, targeted: Tensor, *, linear: bool) -> Tensor:
    share = FIRST_TRUST + (LAST_TRUST - FIRST_TRUST) * progress
    return share if linear else share * STRIDE.of(targeted)


def overshoot(progress: Tensor, curvature: Tensor, targeted: Tensor) -> Tensor:
    first = (OVERSHOOT * curvature).clamp(max=MOST_OVERSHOOT)
    return first * (1 - progress) * OVERSHOOT_BY_GOAL.of(targeted)


def newton_decrease(tries: Tensor, margin: Tensor, tolerance: Tensor) -> Tensor:
    return margin + 2**tries * (PAST_MARGIN * margin.clamp_min(0) + PAST_TOLERANCE * tolerance)


def newton_trust(tries: Tensor) -> Tensor:
    return LAST_TRUST + TRUST_PER_TRY * tries + TRUST_PER_SQUARE * (tries - PATIENT_TRIES).clamp_min(0) ** 2
