"""The searches that need no gradient, each from a ledger's problems to its verified examples."""

from dataclasses import replace

from torch import Tensor

from advdim.attacks import starts, subspaces
from advdim.attacks.hopskipjump import Hopping
from advdim.attacks.ledger import Ledger
from advdim.attacks.simba import Probing, SimBA
from advdim.attacks.square import Squares

TRIM_QUERIES = 8
SPOT_IMAGES, SPOT_SHARE, SPOT_RADIUS = 3, 0.02, 0.9


def simba(ledger: Ledger, rows: Tensor, settings: SimBA) -> None:
    x, constraints = ledger.problem["x"], ledger.constraints
    basis = constraints.subspace or subspaces.dct(x.shape[1:], min(x[0].numel(), settings.queries // 2))
    rule = Probing(settings, constraints, basis.to(x.device), settings.queries - TRIM_QUERIES)
    found = ledger.solve(rows, rule, ledger.judge.model)
    ledger.offer(rows, found["best"], found["distance"].isfinite())
    ledger.trim(rows, TRIM_QUERIES)


def square(ledger: Ledger, rows: Tensor, queries: int) -> None:
    found = ledger.solve(rows, Squares(ledger.constraints, queries), ledger.judge.model)
    ledger.offer_or_lengthen(rows, found["best"], found["distance"].isfinite())


def hop(ledger: Ledger, rows: Tensor, queries: int, spare: Tensor) -> None:
    """HopSkipJump, from the best example held or else from an image of another class."""
    starts.from_other_classes(ledger, rows, spare)
    ledger.steps[rows] += starts.QUERIES
    rows = ledger.held(rows)
    if len(rows):
        rule = Hopping(ledger.constraints, queries - starts.QUERIES, ledger.judge.engine.slots)
        found = ledger.solve(rows, rule, ledger.judge.model, origin=ledger.delta(rows))
        ledger.offer_or_lengthen(rows, found["best"])


def spot_check(ledger: Ledger, rows: Tensor, least: int, *, keep: bool = True) -> bool:
    """Whether random search fools the most robust-looking images well inside their reported distance.

    It spends at least `least` queries on each. Unless `keep`, the ledger's examples stay as they are.
    """
    constraints, rows = ledger.constraints, ledger.held(rows)
    rows = rows[ledger.distance[rows].topk(min(SPOT_IMAGES, len(rows))).indices]
    # A query costs half a gradient, or more in so small a batch: 1 to 3% of the time.
    queries = max(least, min(300, int(SPOT_SHARE * ledger.steps.sum()) // SPOT_IMAGES))
    if queries < 8 or not len(rows):
        return False
    before, norm = ledger.distance[rows], "linf" if constraints.norm == "linf" else "l2"
    length = before if norm == "linf" else ledger.delta(rows).flatten(1).norm(dim=1)
    trial = Ledger(ledger.part(rows), constraints, ledger.judge)
    rule = Squares(replace(constraints, norm=norm), queries)
    found = trial.solve(trial.rows, rule, ledger.judge.model, radius=SPOT_RADIUS * length)
    trial.offer(trial.rows, found["best"], found["distance"].isfinite())
    ledger.spot_checked, ledger.spot_queries = len(rows), queries * len(rows)
    won = trial.distance < before
    if keep:
        ledger.offer(rows, trial.delta(trial.rows), won)
    return bool(won.any())
