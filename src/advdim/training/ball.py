"""PGD at a fixed budget, as in Madry et al.: a set number of steps, one batch shape, no wait for the host."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.goal import Goal, linearize
from advdim.attacks.rowwise import over, scaled, size, unit
from advdim.models.contract import Logits

NORMS = ("l2", "linf")
# All steps together, in radii. From a random start, the far side of an L-infinity ball is two radii away.
# In L2 that start is all but orthogonal to the gradient.
PATH = {"l2": 2.0, "linf": 2.5}


@dataclass(frozen=True)
class Ball:
    norm: str
    eps: float

    def start(self, images: Tensor) -> Tensor:
        if self.norm == "linf":
            return torch.empty_like(images).uniform_(-self.eps, self.eps)
        return scaled(unit(torch.randn_like(images)), self.eps * torch.rand_like(images[:, 0, 0, 0]))

    def steepest(self, gradient: Tensor, point: Tensor) -> Tensor:
        if self.norm == "linf":
            return gradient.sign()
        # A pixel that is held at black or white would take up length and not move.
        return unit(gradient * (((gradient > 0) & (point > 0)) | ((gradient < 0) & (point < 1))))

    def projected(self, change: Tensor) -> Tensor:
        if self.norm == "linf":
            return change.clamp(-self.eps, self.eps)
        return scaled(change, over(self.eps, size(change)).clamp(max=1))

    def attacked(self, model: Logits, images: Tensor, labels: Tensor, steps: int) -> Tensor:
        """The last iterate, whether or not it fools the model."""
        goal, step_size = Goal(labels, images.new_ones(len(images))), PATH[self.norm] * self.eps / steps
        point = (images + self.start(images)).clamp_(0, 1)
        for _ in range(steps):
            logits, pullback = linearize(model, point)
            # Parallel to cross-entropy's gradient, but it does not underflow on a confident model.
            gradient = pullback(goal.against(goal.rivals(logits, 1.0)))
            moved = torch.sub(point, self.steepest(gradient, point), alpha=step_size)
            point = (images + self.projected(moved - images)).clamp_(0, 1)
        return point
