"""One step of the minimum-norm search, for each norm and grid.

Every step does the same two things: it gives up a share `forget` of the perturbation, and it moves
against the gradient just far enough that the linearized margin falls by `wanted`.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advdim.attacks.constraints import Constraints
from advdim.attacks.rowwise import TINY, State, bisect, dot, per_image, scaled, size

FIRST_RMS = 0.05  # a saturated network's gradient asks for a first step far out of the box
OVERSTEP = 1e-3


class Move(NamedTuple):
    gradient: Tensor
    wanted: Tensor  # fall in the margin
    forget: Tensor  # share of the perturbation to give up
    reach: Tensor  # longest step toward the boundary, as a share of the perturbation's length


@dataclass(frozen=True)
class Geometry:
    constraints: Constraints
    patience: ClassVar[float] = 1.0  # steps needed, relative to L2
    overshoot: ClassVar[float] = 1.0  # how far to aim past the boundary early on, relative to L2

    def start(self, x: Tensor) -> State:
        return self.constraints.room(x) | {"memory": torch.zeros_like(x)}

    def move(self, state: State, move: Move) -> State:
        """The new `delta`, and `bend`: 0 where the model acts linearly here, up to 1."""
        raise NotImplementedError

    def resume(self, state: State, delta: Tensor) -> State:
        """The entries that let the search go on from a perturbation found elsewhere."""
        return {"delta": delta}

    def settled(self, state: State) -> Tensor | bool:
        """Whether the current perturbation meets the constraints, and so may be kept."""
        return True


def movable(state: State, direction: Tensor) -> Tensor:
    """1 where the box lets a value move against `direction`, else 0."""
    wall = torch.lerp(state["high"], state["low"], direction.sign().clamp_(min=0))
    return wall.sub_(state["delta"]).sign_().abs_()


def limited(length: Tensor, radius: Tensor, move: Move) -> Tensor:
    """A step `length` kept within the region where a linear model can be trusted."""
    first = FIRST_RMS * math.sqrt(move.gradient[0].numel())
    return length.clamp(-0.3 * radius, torch.where(radius > 0, move.reach * radius, first))


@dataclass(frozen=True)
class Euclidean(Geometry):
    def move(self, state: State, move: Move) -> State:
        delta = state["delta"]
        free = movable(state, move.gradient)
        useful = move.gradient * free
        slope, radius = size(useful).clamp_min(TINY), size(delta)
        loose = size(delta * free)
        bend = 1 - (-dot(useful, delta) / (slope * loose).clamp_min(TINY)).clamp(0, 1) ** 2

        momentum = 0.2 + 0.5 * state["bend"]  # it averages out a gradient that jumps about
        memory = scaled(move.gradient, 1 / slope).addcmul_(state["memory"], per_image(momentum, delta))
        useful = memory * free
        length = size(useful).clamp_min(TINY)
        # On a smooth stretch the linear model holds for longer steps.
        toward = limited(move.wanted / slope, radius, move._replace(reach=move.reach + (1 - bend) ** 2 / 2))
        # What forgetting takes away along the gradient is given back, so it only turns the perturbation.
        stride = (toward - move.forget * dot(useful, delta) / length) / length
        delta = scaled(delta, 1 - move.forget).addcmul_(memory, per_image(-stride, delta))
        return {"delta": delta.clamp_(state["low"], state["high"]), "memory": memory, "bend": bend}


@dataclass(frozen=True)
class Solved(Geometry):
    """A step with no closed form: `propose` grows with one number, which is found by bisection."""

    patience: ClassVar[float] = 1.5
    overshoot: ClassVar[float] = 0.0
    halvings: ClassVar[int] = 12

    def propose(self, state: State, move: Move, amount: Tensor) -> State:
        """`delta` and what else changes. It may add `effect`, the change that the model will see."""
        raise NotImplementedError

    def prepare(self, state: State, move: Move) -> tuple[State, Tensor, Tensor]:
        """What `propose` needs besides the state, and the range of `amount`."""
        raise NotImplementedError

    def move(self, state: State, move: Move) -> State:
        extra, least, most = self.prepare(state, move)
        work = state | extra
        level = dot(move.gradient, state.get("effect", state["delta"])) - move.wanted

        def enough(amount: Tensor) -> Tensor:
            new = self.propose(work, move, amount)
            return dot(move.gradient, new.get("effect", new["delta"])) <= level

        new = self.propose(work, move, bisect(enough, least, most, self.halvings))
        return new | {"bend": torch.ones_like(level)}


@dataclass(frozen=True)
class Maximum(Solved):
    """L-infinity: turn a pattern in [-1,1] toward the gradient's signs, and solve for its amplitude."""

    def resume(self, state: State, delta: Tensor) -> State:
        return {"delta": delta, "memory": scaled(delta, 1 / size(delta, "linf").clamp_min(TINY))}

    def prepare(self, state: State, move: Move) -> tuple[State, Tensor, Tensor]:
        amplitude, slope = size(state["delta"], "linf"), size(move.gradient, "l1").clamp_min(TINY)
        turn = torch.where(amplitude > 0, 2 * move.forget + 0.01, 1e6) * move.gradient[0].numel() / slope
        pattern = (state["memory"] - scaled(move.gradient, turn)).clamp_(-1, 1)
        first = (1.5 * move.wanted / slope).clamp(TINY, FIRST_RMS)
        most = torch.where(amplitude > 0, amplitude * (1 + move.reach), first)
        if self.constraints.quantize:
            most = most + 1 / 255
        return {"memory": pattern}, 0.7 * amplitude, most

    def propose(self, state: State, move: Move, amount: Tensor) -> State:
        delta = scaled(state["memory"], amount)
        if self.constraints.quantize:
            delta = scaled(state["memory"], (amount * 255).ceil()).round_().div_(255)
        return {"delta": delta.clamp_(state["low"], state["high"]), "memory": state["memory"]}


@dataclass(frozen=True)
class Snapped(Solved):
    """Discrete choices: a continuous perturbation in `memory` takes the step, and `snap` makes it legal."""

    halvings: ClassVar[int] = 8

    def start(self, x: Tensor) -> State:
        return super().start(x) | {"effect": torch.zeros_like(x)}

    def resume(self, state: State, delta: Tensor) -> State:
        return self.snap(state, delta) | {"memory": delta}

    def snap(self, state: State, wish: Tensor) -> State:
        raise NotImplementedError

    @property
    def quantum(self) -> float:
        """A wish of this size surely changes a value."""
        raise NotImplementedError

    def prepare(self, state: State, move: Move) -> tuple[State, Tensor, Tensor]:
        useful = move.gradient * movable(state, move.gradient)
        slope, radius = size(useful).clamp_min(TINY), size(state["memory"])
        first = 2 * self.quantum / size(useful, "linf").clamp_min(TINY) + 2 * move.wanted / slope**2
        first = first.minimum((FIRST_RMS + self.quantum) * math.sqrt(useful[0].numel()) / slope)
        most = torch.where(radius > 0, (move.reach + move.forget) * radius / slope, first)
        least = -0.2 * radius / slope
        return {"kept": scaled(state["memory"], 1 - move.forget)}, least, most

    def propose(self, state: State, move: Move, amount: Tensor) -> State:
        wish = state["kept"].addcmul(move.gradient, per_image(-amount, move.gradient))
        return self.snap(state, wish) | {"memory": wish}


@dataclass(frozen=True)
class Grid(Snapped):
    """L2 among 8-bit images. Rounding a multiple of the gradient is the linear model's optimum."""

    patience: ClassVar[float] = 1.0

    @property
    def quantum(self) -> float:
        return 1 / 255

    def resume(self, state: State, delta: Tensor) -> State:
        """Most of a float example rounds to nothing, so it grows until rounding keeps its effect."""
        level = dot(delta, delta)

        def enough(factor: Tensor) -> Tensor:
            return dot(delta, self.snap(state, scaled(delta, factor))["delta"]) >= level * 0.9999

        typical = (level / delta[0].numel()).sqrt().clamp_min(TINY)
        most = 1.5 + self.quantum / size(delta, "linf").clamp_min(TINY) + self.quantum / typical / 4
        return super().resume(state, scaled(delta, bisect(enough, torch.ones_like(most), most, 12)))

    def move(self, state: State, move: Move) -> State:
        lengths = (size(move.gradient) * size(state["memory"])).clamp_min(TINY)
        cosine = (-dot(move.gradient, state["memory"]) / lengths).clamp(0, 1)
        return super().move(state, move) | {"bend": 1 - 0.85 * cosine**2}

    def snap(self, state: State, wish: Tensor) -> State:
        delta = wish.mul(255).round_().div_(255).clamp_(state["low"], state["high"])
        return {"delta": delta, "effect": delta}


@dataclass(frozen=True)
class Stairs(Snapped):
    """L2 for a model that sees only floor(x * levels + offset): step just over the edges that matter."""

    levels: float = 255.0
    offset: float = 0.5

    @property
    def quantum(self) -> float:
        return 1 / self.levels

    def start(self, x: Tensor) -> State:
        state, height = super().start(x), x * self.levels + self.offset
        # In levels. An edge is overshot by more than any float32 error in the model's own rounding.
        below = height - height.floor() + OVERSTEP
        above = 1 + 2 * OVERSTEP - below
        up = (state["high"] * self.levels - above).floor() + 1
        down = (-state["low"] * self.levels - below).floor() + 1
        return state | {"edge_up": above, "edge_down": below, "room_up": up, "room_down": down}

    def snap(self, state: State, wish: Tensor) -> State:
        sign, pull = wish.sign(), wish.abs().mul_(self.levels)
        rising = sign.clamp(min=0)
        edge = torch.lerp(state["edge_down"], state["edge_up"], rising)
        room = torch.lerp(state["room_down"], state["room_up"], rising, out=rising)
        sign *= pull.addcmul(edge, edge, value=-0.5).sign_().clamp_(min=0)  # the first edge is worth its cost
        crossed = pull.sub_(edge).add_(1.5).floor_().clamp_(min=1).clamp_(max=room)
        sign.mul_(room.sign_()).div_(self.levels)
        return {"delta": edge.add_(crossed).sub_(1).mul_(sign), "effect": crossed.mul_(sign)}
