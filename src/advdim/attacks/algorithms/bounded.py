"""What the attacks inside a ball share: they keep their nearest miss, and a success shrinks the ball."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints.balls import Ball
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.constraints.geometry import Iterate
from advdim.attacks.engine.state import State
from advdim.attacks.rowwise import over, per_image, size
from advdim.bounds.budget import within
from advdim.models.contract import Logits

LEAST_SHRINK, MOST_SHRINK = 0.005, 0.3  # of a radius after a success; between them, the secant decides
DAMPING = 0.7  # of that secant: a ball that shrinks too far holds no example, and the run gains no more


def largest_resisted(budgets: Tensor, distance: Tensor) -> Tensor:
    """The largest of `budgets`, (B,) or (N, B), that an example at `distance` does not fit; 0 if none."""
    return torch.where(within(distance[:, None], budgets), 0.0, budgets).amax(1)


@dataclass
class Inside(State):
    """Until a run succeeds, `found.best` holds its nearest miss. `found.margin` is at the last radius."""

    at: Iterate
    radius: Tensor
    budgets: Tensor  # (N, B)
    rival: Tensor
    steps: Tensor  # of a run
    age: Tensor
    blur: Tensor  # of an ascent at its start, as a share of the ball's own
    stride: Tensor  # its first step, in radii
    hope: Tensor  # the most margin that it may have left after its first steps, and still go on
    bias: Tensor  # (N, classes): the true logits less those of the copy, at the clean image

    @property
    def progress(self) -> Tensor:
        return self.age / self.steps


@dataclass(frozen=True)
class Bounded:
    ball: Ball
    least: bool  # a success shrinks the ball a little. Otherwise the run starts over at the next budget
    depth: float = 0.0  # the share of the clean margin by which a half-precision copy must be fooled
    luck: float = 0.0  # the margin that a random model may lose by chance
    passes: int = 1  # through the model, in a step

    def update(self, model: Logits, constraints: Constraints, s: Inside) -> None:
        raise NotImplementedError

    def record(self, s: Inside, change: Tensor, logits: Tensor, margin: Tensor, counts: Tensor) -> None:
        """Keep `change` where it `counts`, if it is an example or the nearest miss, and go on in the run."""
        problem, found = s.problem, s.found
        counts, distance = counts & ~s.done, size(change, self.ball.norm)
        lead = problem.safety + self.depth * problem.clean_margin + self.luck
        fooled = counts & problem.fooled(logits, lead)
        s.keep(change, distance, fooled)

        # On a random model the least margin would be the luckiest, so the latest is kept.
        nearer = counts if self.luck else counts & (margin < found.margin)
        missed = nearer & found.distance.isinf()
        torch.where(per_image(missed, change), change, found.best, out=found.best)
        found.margin = torch.where(nearer, margin, found.margin).masked_fill(fooled, torch.inf)

        s.age = s.age + 1
        if self.least:
            secant = over(-margin, problem.clean_margin - margin)
            smaller = distance * (1 - (DAMPING * secant + LEAST_SHRINK).clamp(LEAST_SHRINK, MOST_SHRINK))
            s.radius = torch.where(fooled, smaller.floor() if self.ball.norm == "l0" else smaller, s.radius)
        else:
            s.radius = torch.where(fooled, largest_resisted(s.budgets, distance), s.radius)
            s.age = s.age.masked_fill(fooled, 0)
        s.done = (s.age > s.steps) | (s.radius == 0)
