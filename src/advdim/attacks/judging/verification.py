"""The last word on every example: the user's own model, in true float32."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.state import State
from advdim.attacks.goal import Problem
from advdim.attacks.rowwise import Record, over, scaled, size
from advdim.models.contract import Logits

# Margins as a share of the logits in play, several times what float32 kernels differ by.
DEEP_MARGIN, AFFINE_MARGIN = 1e-5, 5e-7
LEAST_LOGIT = 0.5  # logits near zero are differences of larger numbers
JITTERS = 3  # times the change seen between batch sizes
INSIDE = 0.1  # the share of a bracket that a secant step keeps clear of, so that the bracket shrinks
FIRST_LEAP, LEAP_GROWTH = 8, 4  # in nudges: the secant may lengthen a ray so much, and more with each miss
# A tie has no margin to spare, and may be an accident of rounding. It counts if a ray this much shorter ties
# too, as where scores are floored, saturated or quantized.
TIE_STEP = 1e-3
# A random model is fooled if most of its draws are. Draws go on until that is sure, or out of reach.
DRAWS, MOST_DRAWS = 16, 1536  # in one step, and in all; the last tell 54.5% from a half
SURE, UNLIKELY = 3.5, 1.5  # standard errors; the first is wide because the count is looked at many times
AIM = 0.3  # deviations of one draw, by which a longer ray aims past the boundary: 62% of draws


@dataclass
class Tally(Record):
    """The looks so far at one point of a ray."""

    looks: Tensor
    hits: Tensor  # draws that were fooled
    margin: Tensor  # the sum over the looks

    @classmethod
    def empty(cls, zero: Tensor) -> "Tally":
        return cls(zero, zero, zero)


class Verdict(NamedTuple):
    decided: Tensor  # or else the point needs another look
    fooled: Tensor
    margin: Tensor  # guides the search along the ray; positive unless fooled


@dataclass(frozen=True)
class Verifier:
    share: float  # of the logits in play, by which an example must win
    jitter: float
    random: bool
    most_draws: int = MOST_DRAWS

    def safety(self, scores: Tensor, label: Tensor) -> Tensor:
        """In play are the two best classes and the goal's. Others may be masked by any huge number."""
        in_play = torch.cat([scores.topk(2).values, scores.gather(1, label[:, None])], 1)
        scale = in_play.nan_to_num(0, 0, 0).abs().amax(1).clamp_min(LEAST_LOGIT)
        return 2 * (self.share * scale + JITTERS * self.jitter)

    def verdict(self, model: Logits, images: Tensor, problem: Problem, tally: Tally) -> Verdict:
        verdict = (self._vote if self.random else _look)(model, images, problem, tally)
        margin = verdict.margin.nan_to_num(torch.inf)
        return verdict._replace(margin=torch.where(verdict.fooled, margin.clamp(max=0), margin.clamp(min=0)))

    def _vote(self, model: Logits, images: Tensor, problem: Problem, tally: Tally) -> Verdict:
        draws = [model(images) for _ in range(DRAWS)]  # separate calls: some models draw once for a batch
        margins = torch.stack([problem.margin(logits) for logits in draws])
        hits = torch.stack([problem.fooled(logits, problem.safety / 2) for logits in draws])
        tally.looks = tally.looks + 1
        tally.hits = tally.hits + hits.sum(0)
        tally.margin = tally.margin + margins.mean(0) + AIM * margins.std(0)

        count = DRAWS * tally.looks
        share, error = tally.hits / count, 0.5 / count.sqrt()
        fooled = share >= 0.5 + SURE * error
        hopeless = share + UNLIKELY * error < 0.5 + SURE * 0.5 / self.most_draws**0.5
        decided = fooled | hopeless | (count >= self.most_draws)
        return Verdict(decided, fooled, tally.margin / tally.looks + problem.safety / 2)


def _look(model: Logits, images: Tensor, problem: Problem, tally: Tally) -> Verdict:
    logits = model(images)
    fooled, margin = problem.fooled(logits, problem.safety / 2), problem.margin(logits)
    first_tie = fooled & (margin == 0) & (tally.looks == 0)
    tally.looks = tally.looks + 1
    return Verdict(~first_tie, fooled & ~first_tie, margin + problem.safety / 2)


@dataclass
class Bracket(State):
    """`found.best` holds the verified image itself, which adding and subtracting would round."""

    ray: Tensor
    factor: Tensor
    tally: Tally
    tried: Tensor  # factors so far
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
    passes: int = 12  # the most factors to try
    nudge: float = 1e-3  # the least growth after a miss; it doubles with each further one

    def start(self, problem: Problem, ray: Tensor) -> Bracket:
        zero = torch.zeros_like(problem.sign)
        return Bracket.of(
            problem,
            ray=ray,
            factor=zero + self.first,
            tally=Tally.empty(zero),
            tried=zero,
            near=zero,
            near_margin=problem.clean_margin,
            far=zero + torch.inf,
            far_margin=zero,
        )

    def update(self, model: Logits, constraints: Constraints, s: Bracket) -> None:
        x, delta = s.problem.x, scaled(s.ray, s.factor)
        if constraints.subspace:  # elsewhere `point` clips
            delta.clamp_(*constraints.room(x))
        point = constraints.point(x, delta)
        decided, fooled, margin = self.verifier.verdict(model, point, s.problem, s.tally)
        s.keep(point, size(point - x, constraints.norm), fooled & constraints.holds(x, point))

        failed = decided & ~fooled
        s.near, s.near_margin = torch.where(failed, s.factor, s.near), margin.where(failed, s.near_margin)
        s.far, s.far_margin = torch.where(fooled, s.factor, s.far), margin.where(fooled, s.far_margin)
        again = s.factor if self.verifier.random else s.factor * (1 - TIE_STEP)
        s.factor = torch.where(decided, self.next_factor(s), again)
        s.tally = s.tally.map(lambda values: values.masked_fill(decided, 0))
        s.tried = s.tried + decided.float()

        just_over = (s.far_margin > -self.tolerance * s.problem.clean_margin) & (s.far_margin < 0)
        narrow = s.near > (1 - self.tolerance) * s.far
        s.done = (s.far.isfinite() & (just_over | narrow)) | (s.tried >= self.passes) | (s.near >= self.most)

    def next_factor(self, s: Bracket) -> Tensor:
        clean = s.problem.clean_margin
        secant = over(s.near_margin + self.nudge * clean, s.near_margin - s.far_margin).nan_to_num(0.5)
        secant = secant.masked_fill(s.far_margin == 0, 0.5)  # a tie does not tell how far past the edge it is
        inside = torch.lerp(s.near, s.far.nan_to_num(0, 0), secant.clamp(INSIDE, 1 - self.nudge))

        leap = over(s.near_margin, clean - s.near_margin)
        growth = leap.clamp(max=self.nudge * FIRST_LEAP * LEAP_GROWTH**s.tried) + self.nudge * 2**s.tried
        return torch.where(s.far.isfinite(), inside, (s.factor * (1 + growth)).clamp(max=self.most))
