"""The first stage: a cheap search of every image."""

import torch
from torch import Tensor

from advdim.attacks.algorithms.restarts import Restarts, Start
from advdim.attacks.algorithms.schedule import Effort
from advdim.attacks.algorithms.square import Square
from advdim.attacks.judging.results import Results
from advdim.attacks.strategy.attempts import Attempt, Attempts
from advdim.attacks.strategy.efforts import EFFORTS, Level

LENGTHS = {  # each is about the shortest that is as tight as the best 100-step peer
    "l2": Effort(4, 40, rivals=2),
    "grid": Effort(3, 28, rivals=2),
    "linf": Effort(14, 20, rivals=2),
    "l1": Effort(28, rivals=2),
    "l0": Effort(22),
}
LINEAR = Effort(40, 1500, 100)  # a linear model's passes are cheap, and its optimum is within reach
# Inside a dense subspace a steady gradient counts as straight, though the box still bends the way.
LINEAR_COUPLED = Effort(120, 400, 100)
LINEAR_TIES = 220  # its steps in the geometries that cannot tell a tie between rivals from a straight way
SETTLING = ("linf", "l0")  # those of them that need none of these steps without a target, where no rivals tie
RANDOM_STEPS = 60  # further ones, which average a random model's draws out
GRID_BEGIN = 0.75  # a float example has found the class and the direction, so the grid needs the last steps
# Restarts take a fixed number of steps: the gradient at a noisy point says little about curvature.
SHORT_RESCUE = [Start("noise", Effort(16, decay=0.15, blur=3.0)), Start("other class", Effort(16))]
LONG_RESCUE = [Start("noise", Effort(80, decay=0.15, blur=3.0)), Start("other class", Effort(50))]
RESCUE_QUERIES = 2500

FIRST_STEPS = 10  # of ascent: enough for most of the images that can be fooled within a budget
RIVAL_STEPS, RIVAL_BLUR = 8, 0.5  # toward each single class
FAR_HOPE = 0.4  # an image far from the budget is only checked for a class that the first ascent overlooked


def search(attempts: Attempts, rows: Tensor, effort: Level) -> None:
    standing = attempts.standing
    if standing.figures.least:
        least_distances(Restarts(standing.results, standing.exact), rows, effort)
    else:
        within_budgets(attempts, rows, effort)


def least_distances(restarts: Restarts, rows: Tensor, effort: Level) -> None:
    results = restarts.results
    # The largest margins take the most steps, so they start first.
    rows = rows[results.problem.clean_margin[rows].argsort(descending=True, stable=True)]
    doubtful = restarts(rows, [Start("clean", length_for(results, effort))])
    again = torch.cat([doubtful, results.missing(rows)]).unique()
    if results.ready.diagnosis.affine:  # its length is the same at any effort, so a failure would only repeat
        again = results.held(again)
    restarts(again, [Start("best", length_for(results, EFFORTS["default"]))])
    rescue(results, results.missing(rows))


def within_budgets(attempts: Attempts, rows: Tensor, effort: Level) -> None:
    standing, results, constraints = attempts.standing, attempts.results, attempts.results.constraints
    attempts.ascend(rows, [Attempt(0, FIRST_STEPS, hope=effort.hope)])

    def toward(rivals: int, hope: float) -> list[Attempt]:
        return [Attempt(rank, RIVAL_STEPS, blur=RIVAL_BLUR, hope=hope) for rank in range(1, rivals + 1)]

    smoothed = [Attempt(0, effort.smoothed_steps, blur=1, hope=effort.hope)]
    near = standing.gap()[rows] <= effort.rivals_gap
    attempts.ascend(rows[near], smoothed + toward(effort.rivals_of_near, effort.hope))
    attempts.ascend(rows[~near], toward(effort.rivals_of_far, FAR_HOPE))

    # Here the minimum-norm search is exact, or finds examples that ascents miss.
    if results.ready.diagnosis.affine or constraints.stairs or constraints.norm in ("l1", "l0"):
        resisting = rows[standing.resisting()[rows]]
        Restarts(results, standing.exact)(resisting, [Start("clean", length_for(results, effort))])


def on_the_grid(restarts: Restarts, rows: Tensor, effort: Level, guide: Results) -> None:
    """8-bit examples from the float examples of the same problems in `guide`, which were challenged."""
    results, guided = restarts.results, guide.held(rows)
    last_steps = length_for(results, effort)._replace(rivals=0, begin=GRID_BEGIN)
    restarts(guided, [Start("best", last_steps)], guide.delta(guided))
    least_distances(restarts, results.missing(rows), effort)


def rescue(results: Results, rows: Tensor) -> None:
    """Any example, for the challenge to work on. A subspace may hold none, so short starts go first."""
    if not len(rows):
        return
    restarts = Restarts(results, exact=True)  # half precision may have been the cause
    inside = results.constraints.subspace is not None
    if not results.ready.diagnosis.blind:
        results.findings["no_room" if inside else "poor_fit"] = len(rows)
    restarts(rows, SHORT_RESCUE)
    if not inside or len(results.held(rows)):
        restarts(results.missing(rows), LONG_RESCUE)
    if results.constraints.norm in Square.norms and (not inside or results.ready.diagnosis.blind):
        Square(RESCUE_QUERIES).run(results, results.missing(rows))


def length_for(results: Results, effort: Level) -> Effort:
    diagnosis, constraints = results.ready.diagnosis, results.constraints
    geometry = constraints.norm
    if constraints.coupled:
        geometry = "l2"
    elif constraints.norm == "l2" and constraints.discrete:
        geometry = "grid"
    if diagnosis.affine and constraints.coupled:
        return LINEAR_COUPLED
    if diagnosis.affine and geometry == "l2":
        return LINEAR
    if diagnosis.affine:
        settles = geometry in SETTLING and not results.problem.targeted.any()
        return LINEAR._replace(steps=LINEAR.steps if settles else LINEAR_TIES, curved_steps=0)
    length = LENGTHS[geometry].longer(effort.steps)
    steps = length.steps + RANDOM_STEPS if diagnosis.random else length.steps
    return length._replace(steps=steps, rivals=effort.rivals * length.rivals)
