"""Two checks of whether the gradient tells the whole story, on some images that resist a budget."""

import torch
from torch import Tensor

from advdim.attacks.algorithms.race import Race
from advdim.attacks.constraints.geometry import Iterate
from advdim.attacks.findings import SAMPLE
from advdim.attacks.goal import linearize
from advdim.attacks.rowwise import dot, scaled

SPOT_QUERIES = 48
PATH_POINTS = 16
MOST_UNEXPLAINED = 0.1  # continuous networks leave up to 0.02, and k-winners-take-all 0.6


def masked(race: Race) -> bool:
    rows = race.unbroken(race.results.rows)
    if not len(rows):
        return False
    rows = rows[:: max(1, len(rows) // SAMPLE)][:SAMPLE]
    return unexplained(race, rows) > MOST_UNEXPLAINED or outdone(race, rows)


def unexplained(race: Race, rows: Tensor) -> float:
    """The share of a margin's change, on the way to the ball's edge, that its gradients do not add up to.

    Jumps make up the rest, as behind k-winners-take-all or a threshold, and so do ripples.
    """
    results, model = race.results, race.results.ready.copies.exact
    problem = results.problem.take(rows)
    weights = problem.against(problem.rivals(problem.logits))

    def gradient(points: Tensor, weights: Tensor) -> Tensor:
        return results.engine.map(lambda x, w: linearize(model, x)[1](w), points, weights)

    def margin(points: Tensor) -> Tensor:
        return dot(results.engine.map(model, points).nan_to_num(0, 0, 0), weights)

    at = Iterate(
        torch.zeros_like(problem.x), gradient(problem.x, weights), *results.constraints.room(problem.x)
    )
    race.ball.descend(at, race.radius(rows), torch.ones_like(problem.sign))
    shares = (torch.arange(PATH_POINTS, device=rows.device).repeat_interleave(len(rows)) + 0.5) / PATH_POINTS
    x, delta = (part.repeat(PATH_POINTS, 1, 1, 1) for part in (problem.x, at.delta))
    slopes = dot(gradient(x + scaled(delta, shares), weights.repeat(PATH_POINTS, 1)), delta)
    change = margin(problem.x + at.delta) - margin(problem.x)
    error = (change - slopes.view(PATH_POINTS, -1).mean(0)).abs()
    return float((error - problem.safety).clamp_min(0).sum() / (change.abs() + problem.safety).sum())


def outdone(race: Race, rows: Tensor) -> bool:
    """Whether a few queries of random search lower the margins as far as all ascents have."""
    radius, reached = race.radius(rows), race.margin(rows).sum()
    margins = race.query(rows, SPOT_QUERIES)
    return bool((race.radius(rows) < radius).any() | (margins.sum() <= reached))
