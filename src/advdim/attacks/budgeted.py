"""The strategy behind robust accuracy. `within_budgets` lists its stages.

An image leaves as soon as it is fooled within the smallest budget. The others go through heats of rising
cost, and one sits a heat out only if an audit shows that the heat could not close its gap.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from advdim.attacks import auto
from advdim.attacks.algorithms.ascent import unbroken
from advdim.attacks.algorithms.race import RIVALS, Attempt, Race
from advdim.attacks.algorithms.square import Square
from advdim.attacks.diagnostics import masking
from advdim.attacks.engine.results import Results
from advdim.attacks.findings import SAMPLE


class Heat(NamedTuple):
    attempts: list[Attempt]
    near: float  # an image with no more than this share of its clean margin left always takes part
    sample: int  # further images, on which the audit sees what the heat can gain
    exact: bool = False  # in float32, so that the audit also sees what half precision has cost


FIRST = [Attempt(0, 10)]  # enough for most of the images that can be fooled at all
EVERY_RIVAL = [Attempt(0, 30, blur=1), *(Attempt(rank, 8, blur=0.5) for rank in range(1, RIVALS + 1))]
RESTARTS = [
    Attempt(0, 30),
    Attempt(1, 30, blur=1),
    Attempt(2, 30, blur=0.5),
    Attempt(0, 30, blur=1.5, elsewhere=True),
    Attempt(1, 30, blur=0.2, elsewhere=True),
]
LONG = [
    Attempt(0, 100, blur=1, elsewhere=True),
    Attempt(1, 100, blur=0.5),
    Attempt(0, 100, blur=0.1),
    Attempt(2, 100, blur=0.2, elsewhere=True),
]
# What is left of a near miss may be a matter of digits or of luck, so it gets many starts.
MANY = [Attempt(i % 2, 40, blur, elsewhere=True) for i, blur in enumerate((0, 0, 0.1, 0.3, 0.7, 0))]
HEATS = [
    Heat(EVERY_RIVAL, 0.5, SAMPLE),
    Heat(RESTARTS, 0.1, SAMPLE),
    Heat(LONG, 0.06, SAMPLE // 2, exact=True),
]
FINAL = Heat(MANY, 0.02, 1, exact=True)
FINALS = 3  # at most; the next one runs only if the last one fooled an image
REACH = 1.5  # times the largest gain seen in a heat: an image with a smaller gap takes part
STALLED = 0.1  # of the typical image's progress. Less may be a flat spot, so that image always takes part
QUERYING, QUERIES = Heat([], 0.25, SAMPLE), 5000  # of random search, as in AutoAttack
DENSE = ("l2", "linf")  # in the sparse norms, each of the two searches finds examples that the other misses
SPARSE_NEAR = 3  # there, gains come rarely and are large, so a sample misses them: so many times more is near
PLAIN = {"probabilities", "random"}  # the findings under which ascents need no help
ROUGH = {"no_gradient", "misleading", "ranked"}  # those under which random search finds what gradients miss


def within_budgets(results: Results, rows: Tensor, scope: auto.Scope) -> None:
    """With `scope.least`, the results already holds what the minimum-norm search found."""
    diagnosis, norm = results.ready.diagnosis, results.constraints.norm
    budgets = results.distance.new_tensor(scope.budgets)
    findings, thorough = set(diagnosis.findings), scope.effort == "thorough"
    graded, rough = "no_gradient" not in findings, bool(findings & ROUGH)

    def left() -> Tensor:
        return rows[unbroken(budgets, results.distance[rows]) > 0]

    if not diagnosis.affine and len(some := left()):
        with results.apart(some, stairs=None, enough=min(scope.budgets)) as part:
            race = Race(part, budgets)

            # 1. Ascents at the budget.
            if graded:
                _heats(race, thorough=thorough)

            # 2. Random search, where the gradient misleads them. On a random model it would pick lucky draws.
            if norm in Square.norms and "random" not in findings:
                if not rough and masking.masked(race):
                    rough, part.findings["masked"] = True, len(race.unbroken(part.rows))
                if rough:
                    _hold(race, QUERYING, partial(race.query, queries=QUERIES), thorough or not graded)

    # 3. The minimum-norm search, with its repairs and its own audit, wherever ascents do not suffice.
    suffice = norm in DENSE and findings <= PLAIN and not rough and not diagnosis.affine
    if not scope.least and not suffice and len(some := left()):
        with results.apart(some, enough=min(scope.budgets)) as part:
            part.distance.fill_(torch.inf)
            auto.auto(part, part.rows, scope)


def audited(
    rows: Tensor, gap: Callable[[Tensor], Tensor], work: Callable[[Tensor], object], near: Tensor, sample: int
) -> None:
    """`work` on the `near` rows and a sample; then on each row whose `gap` is within reach of a gain seen."""
    before = gap(rows)
    # The sample spans all ranks, and is denser among the near ones, which decide the answer.
    ranks = (torch.arange(sample, device=rows.device) / sample).square() * len(rows)
    ranks = ranks.long().maximum(torch.arange(sample, device=rows.device))[: len(rows)]
    chosen, waiting = near.index_fill(0, before.argsort(stable=True)[ranks], True), torch.ones_like(near)
    while chosen.any():
        work(rows[chosen])
        gain, waiting = (before[chosen] - gap(rows[chosen])).max(), waiting & ~chosen
        chosen = waiting & (before < REACH * gain)


def _heats(race: Race, *, thorough: bool) -> None:
    def hold(heat: Heat) -> bool:
        return _hold(
            race, heat, partial(race.run, attempts=heat.attempts, exact=thorough or heat.exact), thorough
        )

    race.run(race.results.rows, FIRST)
    for heat in HEATS:
        hold(heat)
    for _ in range(FINALS):
        if not hold(FINAL):
            break


def _hold(race: Race, heat: Heat, work: Callable[[Tensor], object], everyone: bool) -> bool:
    """Whether the heat fooled any image."""
    results = race.results
    rows, radius = race.unbroken(results.rows), race.radius(results.rows)
    margin, clean = race.margin(rows), results.problem.clean_margin[rows]
    near = margin <= heat.near * clean * (1 if results.constraints.norm in DENSE else SPARSE_NEAR)
    slope = (clean - margin) / radius[rows]
    stalled = slope <= STALLED * slope.median()

    def gap(some: Tensor) -> Tensor:
        return race.margin(some) * (race.radius(some) == radius[some])

    audited(rows, gap, work, near | stalled | everyone, heat.sample)
    return bool((race.radius(results.rows) < radius).any())
