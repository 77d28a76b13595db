"""The one strategy behind `attack`, `robust_accuracy` and every command. docs/challenge.md has it."""

from dataclasses import dataclass, field

from torch import Tensor

from advdim.attacks.algorithms.restarts import Restarts
from advdim.attacks.findings import Audit
from advdim.attacks.judging.results import Results
from advdim.attacks.strategy.attempts import Attempts
from advdim.attacks.strategy.challenge import Challenge
from advdim.attacks.strategy.deepest import deepest_points
from advdim.attacks.strategy.efforts import EFFORTS
from advdim.attacks.strategy.figures import Figures
from advdim.attacks.strategy.search import on_the_grid, search
from advdim.attacks.strategy.standing import Standing

WORTH_A_VOTE = 1.05  # of a budget. A random model's example beyond it would take hundreds of draws to verify


@dataclass(frozen=True)
class Scope:
    """What the strategy knows beyond the images at hand."""

    effort: str = "default"
    figures: Figures = field(default_factory=Figures)
    audit: Audit | None = None  # of other images of the same job
    spot_check: bool = False  # of a method other than auto; reports get one

    @property
    def exact(self) -> bool:
        """Whether half precision is ruled out."""
        return self.effort == "thorough"


def auto(results: Results, rows: Tensor, scope: Scope) -> None:
    effort = EFFORTS[scope.effort]
    attempts = Attempts(Standing(results, scope.figures.to(rows.device), exact=scope.exact))
    one_call = results.ready.diagnosis.random and not scope.figures.least
    if one_call:
        results.wanted = WORTH_A_VOTE * max(scope.figures.budgets)

    # 1. Search every image, cheaply.
    search(attempts, rows, effort)

    # 2. Challenge each figure with every tactic, and most with those that gain, for as long as it moves.
    results.audit = Challenge(attempts, rows, effort, scope.audit).run()

    # 3. Say if the figures cannot be trusted.
    results.loose = not results.audit["settled"] or results.ready.diagnosis.blind

    # 4. A random model's accuracy is one call's, so at each budget go on until the fewest calls are right.
    if one_call:
        results.deepest = deepest_points(attempts, rows)


def to_8_bits(results: Results, rows: Tensor, scope: Scope, guide: Results) -> None:
    """`guide` holds what `auto` found for the same problems among float images."""
    on_the_grid(Restarts(results, scope.exact), rows, EFFORTS[scope.effort], guide)
