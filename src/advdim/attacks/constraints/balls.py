"""The ball of a budget inside the box, in each norm: how to step within it, and how to get back into it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints.geometry import Iterate, movable
from advdim.attacks.constraints.sparse import soft_threshold
from advdim.attacks.rowwise import over, per_image, size, unit

# The noise under which a robust network shows its weak pixels best, in the root mean square of a change that
# fills the ball. Only in L-infinity is a change spread evenly; elsewhere a few values move far more.
BLUR = {"linf": 1.2, "l2": 8.0, "l1": 8.0, "l0": 6.0}
SPARSE_STRIDE = {"l1": 0.5, "l0": 1.0}  # of the steepest value, for each unit of step


@dataclass(frozen=True)
class Ball:
    norm: str
    largest: int = 0  # in L0, no radius is larger

    def blur(self, radius: Tensor, dimension: int) -> Tensor:
        """The deviation of that noise."""
        length = radius if self.norm == "l2" else radius.sqrt().minimum(radius)
        return BLUR[self.norm] * (radius if self.norm == "linf" else length / dimension**0.5)

    @classmethod
    def of(cls, norm: str, radius: Tensor) -> "Ball":
        """Equal balls share a recorded step, so only L0 keeps its radius, as a power of two."""
        return cls(norm, 2 ** int(radius.max()).bit_length() if norm == "l0" else 0)

    def step(self, at: Iterate, direction: Tensor, length: Tensor, radius: Tensor) -> None:
        """The projected step of every attack that stays in a ball: against `direction`, in place."""
        at.delta.addcmul_(direction, per_image(-length, direction))
        self.project(at, radius)

    def descend(self, at: Iterate, radius: Tensor, step: Tensor) -> None:
        """Steepest descent along the momentum. A `step` of 1 is about as long as the ball is deep."""
        if self.norm == "linf":
            direction, length = at.momentum.sign(), radius
        elif self.norm == "l2":
            direction, length = unit(movable(at, at.momentum).mul_(at.momentum)), radius
        else:
            direction = movable(at, at.momentum).mul_(at.momentum)
            length = over(SPARSE_STRIDE[self.norm] * radius.clamp(max=1), size(direction, "linf"))
        self.step(at, direction, step * length, radius)

    def project(self, at: Iterate, radius: Tensor) -> None:
        """In place."""
        delta = at.delta
        if self.norm == "linf":
            delta.clamp_(-per_image(radius, delta), per_image(radius, delta)).clamp_(at.low, at.high)
        elif self.norm == "l2":
            for _ in range(2):  # scaling before the clip lets the values that are far past a wall stay on it
                shrink = over(radius, size(delta.clamp(at.low, at.high))).clamp(max=1)
                delta.mul_(per_image(shrink, delta)).clamp_(at.low, at.high)
        elif self.norm == "l1":
            soft_threshold(at, radius)
        else:
            clipped = delta.clamp(at.low, at.high)
            worth = (2 * delta - clipped).mul_(clipped).flatten(1)  # the squared error that keeping it saves
            places = worth.topk(min(worth.shape[1], self.largest)).indices
            allowed = torch.arange(1, places.shape[1] + 1, device=delta.device) <= radius[:, None]
            kept = worth.zero_().scatter_(1, places, allowed.float())
            torch.mul(clipped, kept.view(delta.shape), out=delta)
