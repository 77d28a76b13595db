"""The input of a model that sees only floor(x * levels + offset)."""

from dataclasses import dataclass

import torch
from torch import Tensor

OVERSTEP = 1e-3  # of a level, past an edge: more than any float32 error in the model's own rounding


@dataclass(frozen=True)
class Stairs:
    levels: float
    offset: float

    def at(self, x: Tensor) -> "Edges":
        height = x * self.levels + self.offset
        below = height - height.floor() + OVERSTEP
        above = 1 + 2 * OVERSTEP - below
        down, up = (x * self.levels - below).floor_() + 1, ((1 - x) * self.levels - above).floor_() + 1
        return Edges(self.levels, below, above, down, up)


@dataclass(frozen=True)
class Edges:
    levels: float
    below: Tensor  # the way to the nearest edge, in levels
    above: Tensor
    down: Tensor  # edges inside the box
    up: Tensor

    def snap(self, wish: Tensor) -> tuple[Tensor, Tensor]:
        """The least change that crosses the edges which `wish` pays for, and what the model sees of it."""
        sign, pull = wish.sign(), wish.abs().mul_(self.levels)
        rising = sign.clamp(min=0)
        edge, room = torch.lerp(self.below, self.above, rising), torch.lerp(self.down, self.up, rising)
        sign *= pull.addcmul(edge, edge, value=-0.5).gt_(0)  # the first edge is worth its cost
        crossed = pull.sub_(edge).add_(1.5).floor_().clamp_(min=1).clamp_(max=room)
        sign.mul_(room.sign_()).div_(self.levels)
        return edge.add_(crossed).sub_(1).mul_(sign), crossed.mul_(sign)
