"""The last word on every example: the user's own model, in true float32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.state import State
from advdim.attacks.goal import Problem
from advdim.attacks.rowwise import over, scaled, size
from advdim.models.contract import Logits

DRAWS, SHARE = 256, 0.6  # a random model is fooled if this share of draws is; three deviations above half
# Margins as a share of the logits in play, several times what float32 kernels differ by.
DEEP_MARGIN, AFFINE_MARGIN = 1e-5, 5e-7
LEAST_LOGIT = 0.5  # logits near zero are differences of larger numbers
JITTERS = 3  # times the change seen between batch sizes
INSIDE = 0.1  # the share of a bracket that a secant step keeps clear of, so that the bracket shrinks


@dataclass(frozen=True)
class Verifier:
    share: float  # of the logits in play
    jitter: float
    random: bool

    def draws(self, model: Logits, images: Tensor) -> list[Tensor]:
        if not self.random:
            return [model(images)]
        with devices.seeded(0, images.device):  # separate calls: some models draw once for a whole batch
            return [model(images) for _ in range(DRAWS)]

    def problem(self, x: Tensor, logits: Tensor, label: Tensor, targeted: Tensor) -> Problem:
        """In play are the two best classes and the goal's. Others may be masked by any huge number."""
        in_play = torch.cat([logits.topk(2).values, logits.gather(1, label[:, None])], 1)
        scale = in_play.nan_to_num(0, 0, 0).abs().amax(1).clamp_min(LEAST_LOGIT)
        return Problem(
            label, 1.0 - 2.0 * targeted, x, logits, 2 * (self.share * scale + JITTERS * self.jitter)
        )

    def margin(self, model: Logits, images: Tensor, problem: Problem, share: float) -> Tensor:
        """Negative where an example is verified; for a random model, in `share` of its draws."""
        margins = torch.stack([problem.margin(logits) for logits in self.draws(model, images)])
        margin = margins.quantile(share, 0, interpolation="higher") if self.random else margins[0]
        return margin.nan_to_num(torch.inf) + problem.safety / 2


@dataclass
class Bracket(State):
    """`found.best` holds the verified image itself, which adding and subtracting would round."""

    ray: Tensor
    factor: Tensor
    near: Tensor  # the largest factor that failed
    near_margin: Tensor
    far: Tensor  # the least that held
    far_margin: Tensor


@dataclass(frozen=True)
class LineSearch:
    """A secant search on a perturbation's scale, by forward passes. The pass that holds verifies it."""

    verifier: Verifier
    first: float = 1.0  # the factor to try first
    tolerance: float = torch.inf  # how far past the boundary it may end, as a share of the clean margin
    most: float = 4.0  # the largest factor
    passes: int = 12
    nudge: float = 1e-3  # the least growth after a miss; it doubles with each further one
    share: float = SHARE  # of a random model's draws

    def start(self, problem: Problem, ray: Tensor) -> Bracket:
        zero = torch.zeros_like(problem.sign)
        ends = {
            "near": zero,
            "near_margin": problem.clean_margin,
            "far": zero + torch.inf,
            "far_margin": zero,
        }
        return Bracket.of(problem, ray=ray, factor=zero + self.first, **ends)

    def update(self, model: Logits, constraints: Constraints, s: Bracket) -> None:
        x, clean = s.problem.x, s.problem.clean_margin
        delta = scaled(s.ray, s.factor)
        if constraints.subspace:  # elsewhere `point` clips
            delta.clamp_(*constraints.room(x))
        point = constraints.point(x, delta)
        margin = self.verifier.margin(model, point, s.problem, self.share)
        fooled = margin < 0
        s.keep(point, size(point - x, constraints.norm), fooled & constraints.holds(x, point))
        s.near, s.near_margin = s.near.where(fooled, s.factor), s.near_margin.where(fooled, margin)
        s.far, s.far_margin = s.factor.where(fooled, s.far), margin.where(fooled, s.far_margin)

        close = (s.far_margin > -self.tolerance * clean) | (s.near > (1 - self.tolerance) * s.far)
        bracketed, spent = s.far.isfinite(), s.found.steps + 1 >= self.passes
        s.done = (bracketed & close) | spent | (s.near >= self.most)
        share = over(s.near_margin + self.nudge * clean, s.near_margin - s.far_margin).nan_to_num(0.5)
        inside = torch.lerp(s.near, s.far.nan_to_num(0, 0), share.clamp(INSIDE, 1 - self.nudge))
        growth = (
            over(margin, clean - margin).clamp(max=self.nudge * 8 * 4**s.found.steps)
            + self.nudge * 2**s.found.steps
        )
        s.factor = inside.where(bracketed, (s.factor * (1 + growth)).clamp(max=self.most))
