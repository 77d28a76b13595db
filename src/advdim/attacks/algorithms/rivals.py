"""Which other classes an untargeted search tries after its first round, and when it drops them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.goal import ALL_RIVALS, Problem
from advdim.attacks.rowwise import Record, over

EARLY = 0.6  # the progress up to which a round learns how the model curves, and may be dropped
MOST_CURVATURE = 0.3  # that counts toward a rival's benefit of the doubt
# That benefit, for each unit of curvature: in a round's first two steps, and later, as it fades by progress.
FIRST_BENEFIT, LATER_BENEFIT, FADING_BENEFIT = 2.5, 1.8, 2.0
LEAST_CALIBRATION = 0.01
WORTHWHILE = 0.999  # a rival must promise this share of the best distance
HOPELESS = 1.5  # a rival this far past the limit speaks for the ones behind it too


@dataclass
class Rivals(Record):
    current: Tensor  # `ALL_RIVALS` in the first round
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
            current=torch.full_like(problem.label, ALL_RIVALS),
            left=most.masked_fill(problem.targeted, 0),
            seen=seen,
            dropped=zero > 0,
            curvature=zero,
            calibration=zero + 1,
        )

    def turn_to_next(self, problem: Problem, logits: Tensor, ended: Tensor, fooled: Tensor) -> None:
        """Where a round has ended, take the unseen class that has closed most of its clean gap."""
        margins = problem.margins(logits)
        open_share = over(margins, problem.margins(problem.logits)).nan_to_num(1e30, 1e30)
        seen = self.seen | ((ended & fooled)[:, None] & (margins <= 0))
        rival = open_share.masked_fill(seen, torch.inf).argmin(1)
        self.current = rival.where(ended, self.current)
        self.left = self.left.minimum((~seen).sum(1)) - ended.float()
        self.seen = seen | torch.zeros_like(seen).scatter(1, rival[:, None], ended[:, None])

    def learn(
        self, forecast: Tensor, radius: Tensor, curvature: Tensor, progress: Tensor, steps: Tensor
    ) -> None:
        learning = (self.current == ALL_RIVALS) & (steps > 1) & (progress < EARLY)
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
            benefit = (LATER_BENEFIT - FADING_BENEFIT * progress).where(age >= 2, FIRST_BENEFIT)
            limit = limit * self.calibration * (1 + self.curvature * benefit)
            self.left = self.left.masked_fill(ended & (forecast > HOPELESS * limit), 0)
        self.dropped = (self.current != ALL_RIVALS) & ~(forecast <= limit) & (ended | (progress < EARLY))
