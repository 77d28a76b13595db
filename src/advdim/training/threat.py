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

# In radii. In L2 the random start is all but orthogonal to the gradient, so a longer step must outweigh it.
FIRST_STEP = {"l2": 1.5, "linf": 1.0}


def step_lengths(norm: str, steps: int) -> list[float]:
    """Equal steps would undo each other. Of two, the second does well at 0.6 of the first."""
    return [FIRST_STEP[norm] * (1 - step / (steps + 0.5)) for step in range(steps)]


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
        goal, radius = Goal(labels, ones), self.eps * ones
        change = self.start(images).clamp_(*room)
        for length in step_lengths(self.norm, steps):
            logits, pullback = linearize(model, images + change)
            gradient = pullback(goal.cross_entropy(logits))
            ball.descend(Iterate(change, gradient, *room), radius, length * ones)
        return images + change
