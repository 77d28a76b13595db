"""Which other classes an untargeted search tries after its first round, and when it drops them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.goal import Problem
from advdim.attacks.rowwise import Record, over

EARLY = 0.6  # the progress up to which a round learns how the model curves, and may be dropped
MOST_CURVATURE = 0.3  # that counts toward a rival's benefit of the doubt
BENEFIT = (
    2.5,
    1.8,
    2.0,
)  # for each unit of it: in a round's first two steps; then this, less this by progress
LEAST_CALIBRATION = 0.01
WORTHWHILE = 0.999  # a rival must promise this share of the best distance
HOPELESS = 1.5  # a rival this far past the limit speaks for the ones behind it too


@dataclass
class Rivals(Record):
    current: Tensor  # -1 in the first round, which faces all classes at once
    left: Tensor  # to be tried; negative once there was none to take
    seen: Tensor  # (N, classes)
    dropped: Tensor  # the current one cannot beat the best
    curvature: Tensor  # the mean over the first round
    calibration: Tensor  # that round's forecast over its real distance

    @classmethod
    def of(cls, problem: Problem, most: Tensor) -> "Rivals":
        zero = torch.zeros_like(problem.sign)
        seen = torch.zeros_like(problem.logits, dtype=torch.bool).scatter(1, problem.label[:, None], True)
        return cls(
            torch.full_like(problem.label, -1), most * (problem.sign > 0), seen, zero > 0, zero, zero + 1
        )

    def turn_to_next(self, problem: Problem, logits: Tensor, ended: Tensor, fooled: Tensor) -> None:
        """Where a round has ended, take the unseen class that has closed most of its clean gap."""
        (own, others), (clean, _) = problem.split(logits), problem.split(problem.logits)
        open_share = over(own[:, None] - logits, clean[:, None] - problem.logits).nan_to_num(1e30, 1e30)
        seen = self.seen | ((ended & fooled)[:, None] & (others >= own[:, None]))
        rival = open_share.masked_fill(seen, torch.inf).argmin(1)
        self.current = rival.where(ended, self.current)
        self.left = self.left.minimum((~seen).sum(1)) - ended.float()
        self.seen = seen | torch.zeros_like(seen).scatter(1, rival[:, None], ended[:, None])

    def learn(
        self, forecast: Tensor, radius: Tensor, curvature: Tensor, progress: Tensor, steps: Tensor
    ) -> None:
        learning = (self.current < 0) & (steps > 1) & (progress < EARLY)
        self.curvature = self.curvature.lerp(
            curvature.clamp(max=MOST_CURVATURE), learning / (steps - 1).clamp_min(1)
        )
        self.calibration = (
            over(forecast, radius).clamp(LEAST_CALIBRATION, 1).where(learning, self.calibration)
        )

    def weigh(
        self, forecast: Tensor, best: Tensor, progress: Tensor, age: Tensor, ended: Tensor, *, linear: bool
    ) -> None:
        """Drop a rival whose `forecast` distance shows that it cannot beat the best.

        The more the model curved in the first round, the more the rival gets the benefit of the doubt. That
        benefit fades slowly: on robust networks the nearest class is often a slow starter.
        """
        limit = WORTHWHILE * best
        if not linear:
            benefit = (BENEFIT[1] - BENEFIT[2] * progress).where(age >= 2, BENEFIT[0])
            limit = limit * self.calibration * (1 + self.curvature * benefit)
            self.left = self.left * ~(ended & (forecast > HOPELESS * limit))
        self.dropped = (self.current >= 0) & ~(forecast <= limit) & (ended | (progress < EARLY))
