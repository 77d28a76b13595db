"""`method="auto"`, the default strategy. `auto` lists its stages."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from advdim.attacks.algorithms.hopskipjump import HopSkipJump
from advdim.attacks.algorithms.restarts import Restarts, Start
from advdim.attacks.algorithms.schedule import Effort
from advdim.attacks.algorithms.search import Search
from advdim.attacks.algorithms.square import Square
from advdim.attacks.diagnostics import audit
from advdim.attacks.engine.results import Results
from advdim.attacks.findings import Verdict

DEFAULTS = {  # each is about the shortest that is as tight as the best 100-step peer
    "l2": Effort(4, 40, rivals=2),
    "grid": Effort(3, 28, rivals=2),
    "linf": Effort(14, 20, rivals=2),
    "l1": Effort(28, rivals=2),
    "l0": Effort(22),
}
EFFORTS = {"quick": (0.27, 0), "default": (1, 1), "thorough": (6, 3)}  # factors on the steps and the rivals
LINEAR = Effort(40, 1500, 100)  # a linear model's passes are cheap, and its optimum is within reach
LINEAR_TIES = 220  # its steps in the geometries that cannot tell a tie between rivals from a straight way
RANDOM_STEPS = 60  # further ones, which average a random model's draws out
GRID_BEGIN = 0.75  # a float example has found the class and the direction, so the grid needs the last steps

# Restarts take a fixed number of steps: the gradient at a noisy point says little about curvature.
PROBES = [Start("noise", Effort(16, decay=0.15, blur=3.0)), Start("other class", Effort(16))]
LONG = Effort(80, decay=0.15, blur=3.0)
REMEDIES = [
    Start("noise", LONG),
    Start("other class", LONG._replace(decay=0.22)),
    Start("other class", Effort(50)),
]
POLISH = [Start("best", LONG)]
L0_REPEATS = 3  # one value more is a third of a small count, so luck weighs more there
# The gain on the sample that would change the answer. Ordinary networks show 0 to 1.5%.
MATTERS = {"quick": 0.15, "default": 0.025, "thorough": 0.02}

DECISIVE = [Start("best", Effort(30, rivals=1, decay=0.15, blur=3.0))]
# The reported quantiles, and the range around each from which an image may still come to decide it.
QUANTILES = {0.5: (0.98, 1.03), 0.9: (0.98, 1.1)}
HEADLINE = 0.9  # its range widens where only a part of the job is at hand
FREE_QUERIES = (2500, 10_000)  # of Square, and then of HopSkipJump, where no gradient helps


@dataclass(frozen=True)
class Scope:
    """What the strategy knows beyond the images at hand."""

    effort: str = "default"
    share: float = 1.0  # of the job's attacks that are at hand
    verdict: Verdict | None = None  # of an audit of other images of the job
    spot_check: bool = False  # reports get one
    budgets: tuple[float, ...] = ()  # at which robust accuracy is asked for
    least: bool = True  # whether the least distances are wanted too


def auto(results: Results, rows: Tensor, scope: Scope, guide: Results | None = None) -> None:
    """`guide` holds audited float examples of the same problems, for an 8-bit search to start from."""
    diagnosis, inside = results.ready.diagnosis, results.constraints.subspace is not None
    if "no_gradient" in diagnosis.findings:
        _gradient_free(results, rows)
        return
    search, effort = restarts_for(results, scope), _effort(results, scope.effort)
    remedy = partial(remedies, search)

    # 1. Search each image. The largest margins take the most steps, so they start first.
    rows = rows[results.problem.clean_margin[rows].argsort(descending=True, stable=True)]
    if guide:
        guided = guide.held(rows)
        search(guided, [Start("best", effort._replace(rivals=0, begin=GRID_BEGIN))], guide.delta(guided))
    doubtful = search(results.missing(rows), [Start("clean", effort)])
    search(torch.cat([doubtful, results.missing(rows)]), [Start("best", _effort(results, "default"))])

    # 2. Where that failed, try everything. A subspace may hold no example, so short starts go first.
    if len(failed := results.missing(rows)):
        results.findings["no_room" if inside else "poor_fit"] = len(failed)
        search(failed if inside else failed[:0], PROBES)
        if not inside or len(results.held(failed)):
            remedies(replace(search, exact=True), failed)  # half precision may have been the cause
    if "misleading" in diagnosis.findings:
        _gradient_free(results, rows)
    elif not inside:
        _gradient_free(results, results.missing(rows))

    # 3. Audit a sample from other starts. While that would change the answer, every image gets the remedies.
    held = results.unsettled(results.held(rows))
    if len(held) and not guide:
        rounds = scope.verdict["rounds"] if scope.verdict else 0
        for _ in range(rounds + ("ranked" in diagnosis.findings)):
            remedy(held)
        if not scope.verdict:
            verdict = audit.audit(
                results, held, lambda some: search(some, PROBES), remedy, MATTERS[scope.effort]
            )
            results.notes["audit"], rounds = verdict, verdict["rounds"]
        results.findings |= {"audit": len(held)} if rounds else {}
        if scope.spot_check and audit.spot_check(results, held):
            results.findings["spot_check"] = len(held)
            remedy(held)
            _gradient_free(results, held if audit.spot_check(results, held) else held[:0])

    # 4. Give further steps to the images that decide the median and MSE90.
    if scope.least and scope.effort != "quick" and not diagnosis.affine:
        search(_decisive(results, rows, scope.share), DECISIVE)


def restarts_for(results: Results, scope: Scope) -> Restarts:
    diagnosis = results.ready.diagnosis
    return Restarts(
        results, Search(diagnosis.affine, "random" in diagnosis.findings), scope.effort == "thorough"
    )


def remedies(search: Restarts, rows: Tensor) -> None:
    results = search.results
    search(results.unsettled(rows), REMEDIES * (L0_REPEATS if results.constraints.norm == "l0" else 1))
    search(results.unsettled(results.held(rows)), POLISH)


def _effort(results: Results, name: str) -> Effort:
    diagnosis, constraints = results.ready.diagnosis, results.constraints
    kind = (
        "l2"
        if constraints.coupled
        else "grid"
        if constraints.norm == "l2" and constraints.discrete
        else constraints.norm
    )
    if diagnosis.affine:
        return LINEAR if kind == "l2" else LINEAR._replace(steps=LINEAR_TIES, curved_steps=0)
    (steps, curved, rivals, *_), (longer, wider) = DEFAULTS[kind], EFFORTS[name]
    return Effort(
        longer * steps + RANDOM_STEPS * ("random" in diagnosis.findings), longer * curved, wider * rivals
    )


def _decisive(results: Results, rows: Tensor, share: float) -> Tensor:
    """The images whose distance could become one of the job's reported quantiles."""
    distances, count = results.distance[rows], len(rows)
    ranked, near = distances.sort().values, torch.zeros_like(rows, dtype=torch.bool)
    for rate, (below, above) in QUANTILES.items():
        # The rank of the job's quantile among these images is binomial, less what they are of the job.
        spread = math.sqrt(rate * (1 - rate) * (1 - share) / count) * (rate == HEADLINE)
        low, high = (ranked[min(count, math.ceil((rate + side * spread) * count)) - 1] for side in (-1, 1))
        near |= (distances >= below * low) & (distances <= above * high)
    return rows[near & distances.isfinite()]


def _gradient_free(results: Results, rows: Tensor) -> None:
    if len(rows) and results.constraints.norm in Square.norms:
        Square(FREE_QUERIES[0]).run(results, rows)
    if len(rows):
        HopSkipJump(FREE_QUERIES[1]).run(results, rows)
