"""PGD at a fixed budget, as in Madry et al.: a set number of steps, one batch shape, no wait for the host."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints.balls import Ball
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.constraints.geometry import Iterate
from advdim.attacks.goal import Goal, linearize
from advdim.attacks.rowwise import scaled, unit
from advdim.models.contract import Logits

# All steps together, in radii. From a random start, the far side of an L-infinity ball is two radii away.
# In L2 that start is all but orthogonal to the gradient.
PATH = {"l2": 2.0, "linf": 2.5}


@dataclass(frozen=True)
class Threat:
    norm: str
    eps: float

    def start(self, images: Tensor) -> Tensor:
        if self.norm == "linf":
            return torch.empty_like(images).uniform_(-self.eps, self.eps)
        return scaled(unit(torch.randn_like(images)), self.eps * torch.rand_like(images[:, 0, 0, 0]))

    def attacked(self, model: Logits, images: Tensor, labels: Tensor, steps: int) -> Tensor:
        """The last iterate, whether or not it fools the model."""
        ones, ball, room = images.new_ones(len(images)), Ball(self.norm), Constraints().room(images)
        goal, radius, step = Goal(labels, ones), self.eps * ones, PATH[self.norm] / steps * ones
        change = self.start(images).clamp_(*room)
        for _ in range(steps):
            logits, pullback = linearize(model, images + change)
            gradient = pullback(goal.cross_entropy(logits))
            ball.descend(Iterate(change, gradient, *room), radius, step)
        return images + change
