"""The search's step in L1 and L0.

Large changes to single values are far from linear. Gradients are therefore averaged over steps, and the
perturbation's size follows the secant from the clean image and not the gradient.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from advdim.attacks.constraints.geometry import Geometry, Iterate, Move, movable, wall_ahead
from advdim.attacks.rowwise import bisect, on_grid_, over, per_image, scaled, size

SHRINK = 0.2  # the share of its size that a perturbation may lose in a step
DAMPING = 0.5  # of the secant, which overshoots while the support still changes
LEAST_GAIN = 0.1  # of the clean margin: the secant is taken to have gained this much, so that it stays finite
CANDIDATES, BLOCK = 4096, 32  # a threshold is found among this many block maxima, or more on large images
L1_FRESH = 0.3  # the newest gradient's weight in the mean
L1_STEP, L1_LEAST_STEP = 1.5, 0.003  # of the steepest value: for each unit of decay, and without any
L1_FIRST = 10.0  # the largest first budget
L1_HALVINGS = 14  # place the threshold to a sixtieth of a level
L0_STEP, L0_LEAST_STEP = 0.5, 0.04
L0_FADING = 0.75  # of the score of a value that is not in use
# Values in use lose score too, or none could be displaced: this much for each unit of decay past 0.15.
L0_WEAR, L0_GENTLE = 2.0, 0.15
L0_TRUST = 3.0  # relative to L2, since the count starts from 1
L0_HEADROOM = 1.5  # scores may pass the box by this factor, so that they rank the values which have hit it


def _secant(move: Move) -> Tensor:
    """How much larger a perturbation would close the margin, at the rate achieved so far."""
    gained = (move.clean_margin - move.decrease).clamp_min(LEAST_GAIN * move.clean_margin)
    return move.radius * move.decrease / gained


def _peaks(scores: Tensor) -> Tensor:
    """The largest scores, nearly, for a pass in place of a sort. Neighbors fall into different blocks."""
    flat = scores.flatten(1)
    blocks = max(CANDIDATES, flat.shape[1] // BLOCK) + 1
    if flat.shape[1] <= blocks:
        return flat
    return functional.pad(flat, (0, -flat.shape[1] % blocks)).view(len(flat), -1, blocks).amax(1)


def soft_threshold(at: Iterate, budget: Tensor, levels: int | None = None) -> None:
    """Project the perturbation onto the L1 ball inside the box, in place, and onto any grid of `levels`."""
    wish = at.delta

    def cut(values: Tensor, threshold: Tensor) -> Tensor:
        kept = values.sub(per_image(threshold, values)).clamp_(min=0)
        return on_grid_(kept, levels) if levels else kept

    # Each value gives its excess over the threshold, less its excess over the threshold plus its room.
    magnitude, room = wish.abs(), wall_ahead(at, -wish).abs_()
    magnitude.mul_(room.sign())
    peaks, past = _peaks(magnitude), _peaks(magnitude - room)
    threshold = bisect(
        lambda t: (cut(peaks, t) - cut(past, t)).sum(1) <= budget, 0 * budget, peaks.amax(1), L1_HALVINGS
    )
    change = cut(magnitude, threshold).clamp_(max=room)
    if not levels:  # two values of one block may both have passed
        change = scaled(change, over(budget, change.flatten(1).sum(1)).clamp(max=1))
    torch.copysign(change, wish, out=at.delta)


@dataclass(frozen=True)
class Manhattan(Geometry):
    """L1: a gradient step, then the soft threshold that meets a budget."""

    overshoot: ClassVar[float] = 0.0

    def move(self, at: Iterate, move: Move) -> tuple[Tensor, Tensor | None]:
        total, searching = move.radius, move.decay > 0
        levels = self.constraints.levels if self.constraints.quantize else None
        slope = size(movable(at, move.gradient).mul_(move.gradient), "linf")
        at.momentum.lerp_(move.gradient.mul_(per_image(over(1, slope), at.delta)), L1_FRESH)
        more = (_secant(move) * torch.where(searching, DAMPING, 1.0)).clamp(
            -SHRINK * total, move.trust * total
        )
        budget = (total + more).where(total > 0, over(move.decrease, slope).clamp(max=L1_FIRST))
        if levels:
            budget = budget + (move.decrease > 0) * (more < 1 / levels) / levels
        step = (L1_STEP * move.decay + L1_LEAST_STEP) * total.clamp(max=1).where(total > 0, 1.0)
        growth = over(budget, total).clamp(1, 2).where(~searching, 1.0)  # a Newton step grows by scaling
        at.delta.addcmul_(at.momentum, per_image(-step, at.delta)).mul_(per_image(growth, at.delta))

        soft_threshold(at, budget, levels)
        return torch.ones_like(total), None


@dataclass(frozen=True)
class Sparse(Geometry):
    """L0: gradient steps add up to a score for each value, and only the highest are applied."""

    overshoot: ClassVar[float] = 0.0

    def resume(self, x: Tensor, delta: Tensor) -> Iterate:
        return Iterate(delta, delta.clone(), *self.constraints.room(x))

    def move(self, at: Iterate, move: Move) -> tuple[Tensor, Tensor | None]:
        scores, count = at.momentum, move.radius
        pull = wall_ahead(at, move.gradient).abs_().mul_(move.gradient)
        step = over(L0_STEP * move.decay + L0_LEAST_STEP, size(pull, "linf"))
        kept = per_image(1 - L0_WEAR * (move.decay - L0_GENTLE).clamp_min(0), pull)
        scores.mul_(at.delta.ne_(0).mul_(kept).clamp_(min=L0_FADING)).addcmul_(pull, per_image(-step, pull))
        scores.div_(L0_HEADROOM).clamp_(at.low, at.high).mul_(L0_HEADROOM)

        secant = _secant(move)
        more = (DAMPING * secant).minimum(L0_TRUST * move.trust * count).ceil().clamp_min(1)
        more = more.where(move.decrease > 0, secant.maximum(-SHRINK * count).floor())
        # It never pays to search among more values than the best example changes.
        count = (count + more).minimum(move.best - 1).clamp_min(1)
        magnitude = torch.abs(scores, out=pull)
        peaks = _peaks(magnitude).sort(descending=True).values
        blocks = peaks.shape[1]
        if blocks < pull[0].numel():  # so many blocks hold that many values
            count = (-blocks * torch.expm1(-count / blocks)).round()
        least = peaks.gather(1, count.long().clamp(1, blocks)[:, None] - 1)[:, 0]
        torch.mul(scores, magnitude.ge_(per_image(least, pull)), out=at.delta).clamp_(at.low, at.high)
        return torch.ones_like(count), None
