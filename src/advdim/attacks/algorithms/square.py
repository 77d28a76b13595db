"""Square (Andriushchenko et al., 2020), with a radius that follows the boundary to a minimum."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from advdim.attacks.algorithms.base import Attack
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.state import State
from advdim.attacks.goal import Problem
from advdim.attacks.judging.results import Results
from advdim.attacks.rowwise import over, per_image, pick, scaled, size
from advdim.models.contract import Logits

FIRST_RMS, MOST_RMS = 0.01, 4.0  # of the perturbation, before clipping
FIRST_AREA, AREA_HALVINGS = 0.3, 9  # a square's share of the image, as in the paper's schedule
HEIGHT = 0.7  # of a square in L2, relative to the pattern's RMS
RESIZE_EVERY, RESIZE = 12, 0.3  # queries, and the most that the radius changes at once
OUTWARD, INWARD = 1.003, 0.99  # past the secant, so that the radius crosses the boundary both ways


def stripes(x: Tensor) -> Tensor:
    """The paper's start: a random sign for each column and channel."""
    return torch.randn_like(x[:, :, :1]).sign().expand_as(x).contiguous()


def squares(x: Tensor, progress: Tensor) -> Tensor:
    """Like `x`: zero but for a square, with a random sign in each channel. It shrinks with `progress`."""
    count, channels, height, width = x.shape
    share = FIRST_AREA * 0.5 ** (AREA_HALVINGS * progress.sqrt())
    side = (share * height * width).sqrt().round().clamp(1, min(height, width))[:, None]

    def span(length: int) -> Tensor:
        offset = torch.arange(length, device=x.device) - (torch.rand_like(side) * (length - side + 1)).floor()
        return (offset >= 0) & (offset < side)

    inside = span(height)[:, None, :, None] & span(width)[:, None, None, :]
    return inside * torch.randn(count, channels, 1, 1, device=x.device).sign()


@dataclass
class Pattern(State):
    pattern: Tensor
    radius: Tensor


@dataclass(frozen=True)
class Square(Attack):
    """Needs scores only: random search that rewrites one square at a time, in L2 or L-infinity."""

    queries: int = 5000
    norms: ClassVar[tuple[str, ...]] = ("l2", "linf")

    def run(self, results: Results, rows: Tensor) -> None:
        def start(problem: Problem, _: Tensor) -> Pattern:
            pattern = stripes(problem.x)
            return Pattern.of(
                problem, pattern=pattern, radius=FIRST_RMS * size(pattern, results.constraints.norm)
            )

        found = results.run(self, results.ready.reference, rows, start)
        results.steps[rows] += found.steps
        results.offer(rows, found.best, found.distance)

    def update(self, model: Logits, constraints: Constraints, s: Pattern) -> None:
        problem, norm, dimension = s.problem, constraints.norm, s.pattern[0].numel()
        window = squares(problem.x, s.found.steps / self.queries)
        if norm == "linf":
            changed = window.where(window != 0, s.pattern)
        else:
            changed = s.pattern + window * per_image(HEIGHT * size(s.pattern) / dimension**0.5, window)
        # Now and then a query goes to the radius: the secant from the clean image points at the boundary.
        resizing = s.found.steps % RESIZE_EVERY == RESIZE_EVERY - 1
        secant = over(problem.clean_margin, problem.clean_margin - s.found.margin).clamp(
            1 - RESIZE, 1 + RESIZE
        )
        s.radius = s.radius * (secant * torch.where(secant > 1, OUTWARD, INWARD)).where(resizing, 1.0)
        s.radius = s.radius.clamp(max=MOST_RMS * (1 if norm == "linf" else dimension**0.5))
        pattern = pick(resizing, s.pattern, changed)

        delta = constraints.project(pattern)
        delta = scaled(delta, over(s.radius, size(delta, norm))).clamp_(*constraints.room(problem.x))
        point = constraints.point(problem.x, delta)
        logits, delta = model(point), point - problem.x
        s.keep(delta, size(delta, norm), problem.fooled(logits, problem.safety))
        margin = problem.margin(logits) + problem.safety
        kept = resizing | (margin <= s.found.margin)
        s.pattern, s.found.margin = pick(kept, pattern, s.pattern), margin.where(kept, s.found.margin)
        s.done = s.found.steps + 1 >= self.queries
