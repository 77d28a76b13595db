"""For a random model: the point of each budget at which the fewest calls are right.

The other stages ask whether most calls fail, and leave an image once they do. One call may still be right.
"""

import torch
from torch import Tensor

from advdim.attacks.constraints.balls import Ball
from advdim.attacks.rowwise import pick
from advdim.attacks.strategy.attempts import Attempts
from advdim.bounds.budget import within

LOOKS = 8  # calls at a point
DOUBT = 2.5  # their deviations. With a mean margin past that, under 1% of calls disagree


def deepest_points(attempts: Attempts, rows: Tensor) -> Tensor:
    """(N, budgets, C, H, W). Images outside `rows` stay as they are."""
    x = attempts.results.problem.x
    budgets = attempts.standing.figures.budgets
    return torch.stack([x.index_add(0, rows, _deepest(attempts, rows, eps)) for eps in budgets], 1)


def _deepest(attempts: Attempts, rows: Tensor, eps: float) -> Tensor:
    results = attempts.results
    radius = results.distance.new_full((len(rows),), eps)
    has_example = within(results.distance[rows], eps)
    change = pick(has_example, results.delta(rows), attempts.origin("nearest", rows, radius))
    ball = Ball.of(results.constraints.norm, radius)
    change = attempts.inside(ball, results.problem.x[rows], change, radius).delta

    margins = _margins(attempts, rows, change)
    deviation, mean = torch.std_mean(margins, 1)
    in_doubt = (mean.abs() < DOUBT * deviation).nonzero()[:, 0]
    if len(in_doubt):
        deeper = attempts.deepen(rows[in_doubt], change[in_doubt], radius[in_doubt])
        # A gradient that misleads may walk away from an example, and further than luck explains.
        kept = _margins(attempts, rows[in_doubt], deeper).mean(1) < (mean + deviation)[in_doubt]
        change[in_doubt[kept]] = deeper[kept]
    undecided = (~has_example & (margins.amin(1) <= 0)).nonzero()[:, 0]
    results.offer(rows[undecided], change[undecided], passes=1)
    return change


def _margins(attempts: Attempts, rows: Tensor, change: Tensor) -> Tensor:
    """(N, LOOKS)."""
    results = attempts.results
    problem = results.problem.take(rows)
    calls = (results.engine.map(results.ready.reference, problem.x + change) for _ in range(LOOKS))
    return torch.stack([problem.margin(logits) for logits in calls], 1)
