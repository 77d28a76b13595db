"""How the search's settings change over a round, whose progress runs from 0 to 1.

Pairs give the value for an untargeted search, and then for a targeted one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advdim.attacks.rowwise import Record

# The softmax over rivals, as shares of the clean and of the current margin. A target must pass every class,
# and facing them one at a time would zigzag.
HEAT, LINEAR_HEAT, WARMTH, MOST_WARMTH = (0.048, 0.3), (0.048, 0.12), (0.2, 0.5), 0.3
SHORT_FIRST = (0.4, 0.6)  # of the linear step: the way to a rival of a curved model, or to a target, bends
CURVED = 0.1  # the curvature from which a model counts as such
STRIDE, PATIENCE = (1.0, 1.5), (1.0, 1.2)  # the way to a target is long: longer steps, and more of them
# Aiming past the boundary at first wakes units that a smaller change leaves asleep, and leads to better
# optima on robust networks. For each unit of curvature, and at most, as shares of the clean margin.
OVERSHOOT, MOST_OVERSHOOT, OVERSHOOT_BY_GOAL = 1.5, 0.35, (1.0, 0.5)
LINEAR_DECAY, MOST_DECAY, LAST_DECAY, LINEAR_LAST_DECAY = 0.8, 0.6, 0.03, 0.001
FADING = 0.7  # the last share of a round, over which decay falls
TRUST = (0.25, 0.05)  # at a round's start and end
NEWTON_PAST = (0.2, 0.15)  # a Newton step aims past by shares of the margin and of the tolerance, doubling
NEWTON_TRUST = (0.02, 0.01, 4)  # its trust grows by this with each try, and by this times the square after 4
BLUR_UNTIL = 0.7  # the progress at which gradients are sharp again


class Effort(NamedTuple):
    steps: float  # in a round where the model is linear
    curved_steps: float = 0  # further steps where it curves fully
    rivals: int = 0  # classes to look at after the first round
    decay: float = 0.3  # the share of the perturbation given up in a first step, where the model curves fully
    blur: float = 0.0  # gradients are taken at noisy points, with noise of this share of the perturbation
    begin: float = 0.0  # progress at the start; 1 takes only the Newton steps


@dataclass
class Efforts(Record):
    """An `Effort` for each row, so that searches of all kinds share one batch."""

    steps: Tensor
    curved_steps: Tensor
    rivals: Tensor
    decay: Tensor
    blur: Tensor
    begin: Tensor


def by_goal(pair: tuple[float, float], targeted: Tensor) -> Tensor:
    return torch.where(targeted, pair[1], pair[0])


def temperature(progress: Tensor, margin: Tensor, clean: Tensor, targeted: Tensor, *, linear: bool) -> Tensor:
    cooling = by_goal(LINEAR_HEAT if linear else HEAT, targeted) * clean * (1 - progress) ** 2
    return cooling.maximum(by_goal(WARMTH, targeted) * margin.minimum(MOST_WARMTH * clean))


def decay(first: Tensor, progress: Tensor, curvature: Tensor, targeted: Tensor, *, linear: bool) -> Tensor:
    first = (first if linear else first * by_goal(STRIDE, targeted)).clamp(max=MOST_DECAY)
    bold, fading = LINEAR_DECAY + (first - LINEAR_DECAY) * curvature, ((1 - progress) / FADING).clamp(max=1)
    usual = LAST_DECAY + (bold - LAST_DECAY) * fading
    # On a linear model a target's optimum lies where rivals tie, and only tiny steps settle there.
    return usual.where(~targeted, LINEAR_LAST_DECAY + bold * fading**3) if linear else usual


def trust(progress: Tensor, targeted: Tensor, *, linear: bool) -> Tensor:
    return (TRUST[0] + (TRUST[1] - TRUST[0]) * progress) * (1 if linear else by_goal(STRIDE, targeted))


def overshoot(progress: Tensor, curvature: Tensor, targeted: Tensor) -> Tensor:
    return (
        (OVERSHOOT * curvature).clamp(max=MOST_OVERSHOOT)
        * (1 - progress)
        * by_goal(OVERSHOOT_BY_GOAL, targeted)
    )


def newton(tries: Tensor, margin: Tensor, tolerance: Tensor) -> tuple[Tensor, Tensor]:
    """The decrease and the trust of the steps that end a round."""
    past = 2**tries * (NEWTON_PAST[0] * margin.clamp_min(0) + NEWTON_PAST[1] * tolerance)
    return margin + past, TRUST[1] + NEWTON_TRUST[0] * tries + NEWTON_TRUST[1] * (
        tries - NEWTON_TRUST[2]
    ).clamp_min(0) ** 2
