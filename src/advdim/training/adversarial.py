"""The examples that adversarial training learns from."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints import Constraints
from advdim.attacks.engine import Engine
from advdim.attacks.goal import linearize, margin
from advdim.attacks.pgd import PGD, Descent
from advdim.attacks.rowwise import TINY, size
from advdim.models.contract import Logits

PAPER = PGD(step=0.01, steps=200)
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
        rule = Descent(PAPER, Constraints(), training=True)
        if self.name == "fast":
            rule = Descent(
                PGD(radius * 0.6, FAST_STEPS, radius), Constraints(), training=True, newton=FAST_STRIDE
            )
        ones = images.new_ones(len(images))
        problem = {"x": images, "label": labels, "sign": ones, "safety": 0 * ones}
        found = Engine(len(images), fixed_shape=images.is_cuda).solve(rule, model, problem)
        return images + found["best"]

    def held(self, model: Logits, images: Tensor, labels: Tensor) -> Tensor:
        """The share of the reach that each image withstands, to first order; 0 if it is misclassified."""
        goal = {"label": labels, "sign": images.new_ones(len(images))}
        logits, gradient = linearize(model, images)
        distance = margin(logits, goal) / size(gradient(lambda z: margin(z, goal))).clamp_min(TINY)
        return torch.clamp(distance / self.radius(images[0].numel()), 0, 1)
