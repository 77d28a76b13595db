"""The last word on every example: the user's own model, in true float32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.constraints import Constraints
from advdim.attacks.engine import Engine
from advdim.attacks.goal import margin
from advdim.attacks.rowwise import State, bisect, scaled, take
from advdim.models.contract import Logits

DRAWS, SHARE = 256, 0.6  # a random model is fooled if this share of draws is; three deviations above half
# Margins as a share of the largest logit, several times what float32 kernels differ by.
DEEP_MARGIN, AFFINE_MARGIN = 1e-5, 5e-7


@dataclass(frozen=True)
class Judge:
    model: Logits
    engine: Engine
    share: float  # of the largest logit
    jitter: float
    random: bool

    def draws(self, images: Tensor) -> Tensor:
        """Logits, (N, draws, classes)."""
        with devices.true_float32():
            if not self.random:
                return self.engine.logits(self.model, images)[:, None]
            # Separate calls, because some models draw once for a whole batch.
            with devices.seeded(0, images.device):
                return torch.stack([self.engine.logits(self.model, images) for _ in range(DRAWS)], 1)

    def logits(self, images: Tensor) -> Tensor:
        return self.draws(images).mean(1)

    def safety(self, logits: Tensor) -> Tensor:
        """The margin that a search aims past. Half of it must remain at verification."""
        return 2 * (self.share * logits.nan_to_num(0, 0, 0).abs().amax(1).clamp_min(0.5) + 3 * self.jitter)

    def fooled(self, images: Tensor, problem: State) -> Tensor:
        if not len(images):
            return problem["sign"] > 0
        margins = torch.stack([margin(logits, problem) for logits in self.draws(images).unbind(1)], 1)
        return (margins < -problem["safety"][:, None] / 2).float().mean(1) >= SHARE

    def along_ray(
        self, problem: State, delta: Tensor, constraints: Constraints, low: float, high: float, halvings: int
    ) -> Tensor:
        """`delta` scaled by the least factor in [low, high] that fools the model, or by `high`."""
        room = constraints.room(problem["x"])

        def at(factor: Tensor) -> Tensor:
            return scaled(delta, factor).clamp_(room["low"], room["high"])

        def enough(factor: Tensor) -> Tensor:
            return self.fooled(constraints.point(problem["x"], at(factor)), problem)

        ones = delta.new_ones(len(delta))
        return at(bisect(enough, low * ones, high * ones, halvings))

    def lengthened(self, problem: State, delta: Tensor, constraints: Constraints) -> Tensor:
        """Perturbations that fall just short, each grown until it holds, by at most four times."""
        grown, waiting = delta.clone(), torch.arange(len(delta), device=delta.device)
        for low, high, halvings in ((1.0, 1.002, 0), (1.002, 1.03, 3), (1.03, 1.5, 6), (1.5, 4.0, 7)):
            part = take(problem, waiting)
            reached = self.fooled(constraints.point(part["x"], delta[waiting] * high), part)
            if reached.any():
                rows = waiting[reached]
                grown[rows] = self.along_ray(
                    take(problem, rows), delta[rows], constraints, low, high, halvings
                )
            waiting = waiting[~reached]
        return grown
