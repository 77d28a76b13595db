"""One step of the minimum-norm search, for L2 and L-infinity. docs/search.md has the equations.

Every geometry does the same two things: it gives up a share `decay` of the perturbation, and it moves
against the gradient just far enough that the linearized margin falls by `decrease`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.rowwise import (
    TINY,
    Record,
    bisect,
    dot,
    on_grid_,
    over,
    per_image,
    scaled,
    size,
)

FIRST_RMS = 0.05  # the longest first step: a saturated network's gradient asks for one far out of the box
RETREAT = 0.3  # the share of a perturbation that one step may take back
MOMENTUM = (0.2, 0.7)  # where the model is linear, and where it curves fully and its gradient jumps about
SMOOTH_TRUST = 0.5  # added to the trust region where the model is linear
TURN, LEAST_TURN = 1.0, 0.01  # a pattern's step, in mean gradients: for each unit of decay, and without any
HALVINGS = 6  # of a step's length on a grid; the next step corrects what is left
LEVEL_SLACK = 1 / 255  # of a level: an amplitude that rounding put just past one does not need the next
GRID_STRAIGHTNESS = 0.85  # rounding keeps even a linear model's search from looking straighter than this


@dataclass
class Iterate(Record):
    delta: Tensor  # the perturbation
    momentum: Tensor
    low: Tensor  # the bounds on `delta`
    high: Tensor

    def reset(self, rows: Tensor) -> None:
        """Back to the clean image, in place, where `rows` is true."""
        kept = per_image(~rows, self.delta).float()  # multiplying is faster than a masked fill
        for name, values in vars(self).items():
            if name not in ("low", "high"):
                values.mul_(kept)


class Move(NamedTuple):
    x: Tensor
    gradient: Tensor  # the geometry may write into it
    decrease: Tensor  # of the margin
    decay: Tensor  # the share of the perturbation to give up; 0 in the Newton steps that end a round
    trust: Tensor  # the longest step toward the boundary, as a share of the perturbation's size
    radius: Tensor  # that size, in the norm
    curvature: Tensor  # its running mean
    clean_margin: Tensor
    best: Tensor  # the least distance found so far


@dataclass(frozen=True)
class Geometry:
    constraints: Constraints
    overshoot: ClassVar[float] = 1.0  # how far to aim past the boundary early on, relative to L2

    def start(self, x: Tensor) -> Iterate:
        return Iterate(torch.zeros_like(x), torch.zeros_like(x), *self.constraints.room(x))

    def resume(self, x: Tensor, delta: Tensor) -> Iterate:
        """From a perturbation found elsewhere."""
        return replace(self.start(x), delta=delta)

    def move(self, at: Iterate, move: Move) -> tuple[Tensor, Tensor | None]:
        """Step in place. Returns the curvature, from 0 to 1, and perhaps where the box left no way."""
        raise NotImplementedError

    def feasible(self, at: Iterate) -> Tensor:
        """Whether the perturbation meets the constraints, and so may be kept."""
        return at.delta.new_ones(len(at.delta), dtype=torch.bool)


def wall_ahead(at: Iterate, direction: Tensor) -> Tensor:
    """The bound that each value meets if it moves against `direction`. Floats are faster than booleans."""
    falling = torch.gt(direction, 0, out=torch.empty_like(direction))
    return torch.lerp(at.high, at.low, falling, out=falling)


def movable(at: Iterate, direction: Tensor) -> Tensor:
    """1 where the box lets a value move against `direction`, else 0."""
    return wall_ahead(at, direction).ne_(at.delta)


def trusted(length: Tensor, radius: Tensor, trust: Tensor, dimension: int) -> Tensor:
    """An L2 step kept within the region where a linear model holds."""
    return length.clamp(
        -RETREAT * radius, (trust * radius).where(radius > 0, FIRST_RMS * math.sqrt(dimension))
    )


def squared_sine(inner: Tensor, lengths: Tensor) -> Tensor:
    """Of the angle between the perturbation and the way downhill. At a minimum the two are parallel."""
    return 1 - over(-inner, lengths).clamp(0, 1) ** 2


@dataclass(frozen=True)
class Euclidean(Geometry):
    def move(self, at: Iterate, move: Move) -> tuple[Tensor, Tensor | None]:
        free = movable(at, move.gradient)
        loose, scratch = at.delta * free, move.gradient * free
        slope = size(scratch)
        curvature = squared_sine(scratch.mul_(loose).flatten(1).sum(1), slope * size(loose))

        kept = MOMENTUM[0] + (MOMENTUM[1] - MOMENTUM[0]) * move.curvature
        at.momentum.mul_(per_image(kept, free)).addcmul_(move.gradient, per_image(over(1, slope), free))
        length = size(free.mul_(at.momentum))
        trust = move.trust + SMOOTH_TRUST * (1 - curvature) ** 2
        toward = trusted(over(move.decrease, slope), move.radius, trust, free[0].numel())
        # What decay takes away along the gradient is given back, so it only turns the perturbation.
        step = over(toward - move.decay * over(free.mul_(loose).flatten(1).sum(1), length), length)
        at.delta.mul_(per_image(1 - move.decay, free)).addcmul_(at.momentum, per_image(-step, free))
        at.delta.clamp_(at.low, at.high)
        return curvature, None


@dataclass(frozen=True)
class Maximum(Geometry):
    """L-infinity: turn a pattern in [-1,1] toward the gradient's signs, and solve for its amplitude."""

    overshoot: ClassVar[float] = 0.0

    def resume(self, x: Tensor, delta: Tensor) -> Iterate:
        return Iterate(delta, scaled(delta, over(1, size(delta, "linf"))), *self.constraints.room(x))

    def move(self, at: Iterate, move: Move) -> tuple[Tensor, Tensor | None]:
        gradient, pattern, radius = move.gradient, at.momentum, move.radius
        inner, slope = dot(gradient, at.delta), size(gradient, "l1")
        level, cube = inner - move.decrease, per_image(radius, gradient)
        curvature = squared_sine(inner, -dot(gradient, wall_ahead(at, gradient).clamp_(-cube, cube)))
        turn = torch.where(radius > 0, TURN * move.decay + LEAST_TURN, 1 / LEAST_TURN**3)
        pattern.addcmul_(gradient, per_image(-turn * over(gradient[0].numel(), slope), pattern)).clamp_(-1, 1)

        def at_amplitude(amplitude: Tensor) -> Tensor:
            return torch.mul(pattern, per_image(amplitude, pattern), out=at.delta).clamp_(at.low, at.high)

        # The linearized margin is all but proportional to the amplitude.
        tried = radius.where(radius > 0, over(move.decrease, slope).clamp(TINY, FIRST_RMS))
        effect = -dot(gradient, at_amplitude(tried))
        factor = 1 + over(-level - effect, effect)
        amplitude = tried * factor.clamp(min=1 - RETREAT).minimum(1 + move.trust)
        if self.constraints.quantize:
            levels = self.constraints.levels
            amplitude = (amplitude * levels - LEVEL_SLACK).ceil().clamp_min(1) / levels
        at_amplitude(amplitude)
        return curvature, None


@dataclass(frozen=True)
class Grid(Geometry):
    """L2 among 8-bit images, or on a model's own stairs.

    The perturbation stays continuous and is rounded when shown: for a linear model, a rounded multiple of
    the gradient is the optimum.
    """

    @property
    def quantum(self) -> float:
        return 1 / (self.constraints.stairs or self.constraints).levels

    def resume(self, x: Tensor, delta: Tensor) -> Iterate:
        """Most of a float example rounds to nothing, so it grows until rounding keeps its effect."""
        at, level = self.start(x), dot(delta, delta)
        seen, rms = self._seen(x, at), (level / x[0].numel()).sqrt()
        # By then the largest value is past a level, and the typical one past a quarter.
        most = 2 + over(self.quantum, size(delta, "linf")) + over(self.quantum / 4, rms)
        least, level = torch.ones_like(most), level * (1 - 2.0 ** (-2 * HALVINGS))
        factor = bisect(lambda f: dot(delta, seen(scaled(delta, f))) >= level, least, most, 2 * HALVINGS)
        return replace(at, delta=scaled(delta, factor.where(level > 0, 0.0)))

    def _seen(self, x: Tensor, at: Iterate) -> Callable[[Tensor], Tensor]:
        """From a perturbation, which it may overwrite, to the change that the model sees."""
        if self.constraints.stairs:
            edges = self.constraints.stairs.at(x)
            return lambda wish: edges.snap(wish)[1]
        return lambda wish: on_grid_(wish, self.constraints.levels).clamp_(at.low, at.high)

    def move(self, at: Iterate, move: Move) -> tuple[Tensor, Tensor | None]:
        gradient, seen = move.gradient, self._seen(move.x, at)
        now = Iterate(seen(at.delta.clone()), at.momentum, at.low, at.high)
        level, useful = dot(gradient, now.delta) - move.decrease, movable(now, gradient).mul_(gradient)
        slope, radius = size(useful), size(at.delta)
        straight = 1 - squared_sine(dot(gradient, at.delta), size(gradient) * radius)
        first = 2 * over(self.quantum, size(useful, "linf")) + 2 * over(over(move.decrease, slope), slope)
        first = first.minimum(over((FIRST_RMS + self.quantum) * math.sqrt(useful[0].numel()), slope))
        most = over((move.trust + move.decay) * radius, slope).where(radius > 0, first)
        at.delta.mul_(per_image(1 - move.decay, gradient))

        def enough(step: Tensor) -> Tensor:
            wish = torch.addcmul(at.delta, gradient, per_image(-step, gradient), out=useful)
            return seen(wish).mul_(gradient).flatten(1).sum(1) <= level

        step = bisect(enough, over(-RETREAT * radius, slope), most, HALVINGS)
        at.delta.addcmul_(gradient, per_image(-step, gradient))
        return 1 - GRID_STRAIGHTNESS * straight, None
