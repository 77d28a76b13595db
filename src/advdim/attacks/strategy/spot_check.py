"""A second opinion on a method other than auto, by random search."""

from torch import Tensor

from advdim.attacks.judging.results import Results
from advdim.attacks.rowwise import size
from advdim.attacks.strategy.attempts import Attempt, Attempts
from advdim.attacks.strategy.figures import Figures
from advdim.attacks.strategy.standing import Standing

IMAGES, RADIUS = 3, 0.9  # the most robust-looking, at this share of their distance
STEPS, PROPOSALS = 6, 8  # enough to catch gross masking


def outdone(results: Results, rows: Tensor) -> bool:
    """Whether a few queries fool an image well inside its distance. The examples stay the method's own."""
    rows = results.held(rows)
    rows = rows[results.distance[rows].topk(min(IMAGES, len(rows))).indices]
    if not len(rows):
        return False
    norm = "linf" if results.constraints.norm == "linf" else "l2"
    trial = results.blank(rows, norm=norm)
    trial.distance = RADIUS * size(results.delta(rows), norm)
    Attempts(Standing(trial, Figures())).query(trial.rows, [Attempt(0, STEPS, "stripes")], PROPOSALS)
    results.spot_check.update(spot_checked=len(rows), spot_queries=STEPS * PROPOSALS * len(rows))
    found = size(trial.delta(trial.rows), results.constraints.norm)
    return bool(((found > 0) & (found < results.distance[rows])).any())
