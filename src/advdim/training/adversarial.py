"""The examples that adversarial training learns from."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from advdim.attacks.algorithms.pgd import PGD
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.queue import Engine
from advdim.attacks.engine.sizes import batch_sizes
from advdim.attacks.engine.state import State
from advdim.attacks.engine.stepping import Network
from advdim.attacks.goal import Goal, Problem, linearize
from advdim.attacks.rowwise import over, size
from advdim.models.contract import Logits


@dataclass(frozen=True)
class Descent(PGD):
    """The last iterate is used whether or not it works, so it is not looked at."""

    newton: float = 0.0  # step this multiple of the way to the linearized boundary, and at most `step`
    last_look: ClassVar = 0

    def length(self, linear_distance: Tensor) -> Tensor:
        return (
            (self.newton * linear_distance).clamp(max=self.step)
            if self.newton
            else super().length(linear_distance)
        )


PAPER = Descent(step=0.01, steps=200)
PAPER_REACH = (PAPER.step * PAPER.steps) ** 2 / (3 * 64**2)  # as an MSE, at the paper's lowest resolution
FAST_STEPS, FAST_STRIDE = 5, 4.0


@dataclass(frozen=True)
class Recipe:
    """Both recipes stop once the network is fooled, or at the end of their reach.

    The paper's takes up to 200 fixed steps, so its reach in MSE shrinks with resolution. The fast one
    takes up to five long Newton steps, and reaches the MSE `reach` at every resolution.
    """

    name: str = "fast"
    reach: float = PAPER_REACH

    def radius(self, dimension: int) -> float:
        return PAPER.step * PAPER.steps if self.name == "paper" else math.sqrt(self.reach * dimension)

    def examples(self, model: Logits, images: Tensor, labels: Tensor) -> Tensor:
        radius = self.radius(images[0].numel())
        rule = Descent(radius * 0.6, FAST_STEPS, radius, newton=FAST_STRIDE) if self.name == "fast" else PAPER
        ones, count = images.new_ones(len(images)), len(images)
        problem = Problem(labels, ones, images, ones[:, None], 0 * ones)  # PGD needs no clean logits
        engine = Engine((count,) if images.is_cuda else batch_sizes(images.device, count))
        found = engine.run(
            rule, Network(model), Constraints(), lambda rows: State.of(problem.take(rows)), images[0], count
        )
        return images + found.best

    def held(self, model: Logits, images: Tensor, labels: Tensor) -> Tensor:
        """The share of the reach that each image withstands, to first order; 0 if it is misclassified."""
        goal = Goal(labels, images.new_ones(len(images)))
        logits, pullback = linearize(model, images)
        distance = over(goal.margin(logits), size(pullback(goal.against(goal.rivals(logits)))))
        return torch.clamp(distance / self.radius(images[0].numel()), 0, 1)
