"""Second opinions on a search: other starts on a sample, and random search against another method."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from advdim.attacks.algorithms.square import Square
from advdim.attacks.engine.ledger import Ledger
from advdim.attacks.findings import SAMPLE, Verdict
from advdim.attacks.rowwise import size

Search = Callable[[Tensor], object]  # of some rows, into the ledger
MOST_ROUNDS = 4  # of the remedies, each of which costs twenty ordinary searches
SPOT_IMAGES, SPOT_RADIUS = 3, 0.9  # the most robust-looking, at this share of their distance
SPOT_SHARE, SPOT_QUERIES = 0.02, (16, 48)  # of the attack's own steps, within these bounds for an image


def audit(ledger: Ledger, rows: Tensor, probe: Search, remedy: Search, matters: float) -> Verdict:
    """`probe` a sample. If that gains more than `matters`, `remedy` all rows until it gains no more."""
    sample = sample_of(ledger, rows)
    gains = [gain_of(probe, ledger, sample)]
    while gains[-1] > matters and len(gains) <= MOST_ROUNDS:
        remedy(rows)
        sample = sample_of(ledger, rows)
        gains.append(gain_of(remedy, ledger, sample))
    return Verdict(images=len(sample), gains=gains, rounds=len(gains) - 1, settled=gains[-1] <= matters)


def sample_of(ledger: Ledger, rows: Tensor) -> Tensor:
    """Evenly through the ranks of the distances, up to the largest, where a loose one would be."""
    ranked = rows[ledger.distance[rows].argsort(descending=True, stable=True)]
    return ranked[torch.arange(min(SAMPLE, len(rows)), device=rows.device) * max(SAMPLE, len(rows)) // SAMPLE]


def gain_of(search: Search, ledger: Ledger, rows: Tensor) -> float:
    """The share by which `search` lowers the geometric-mean distance of `rows`."""
    before = ledger.distance[rows]
    search(rows)
    return abs(math.expm1(float((ledger.distance[rows] / before).log().mean().nan_to_num(0))))


def spot_check(ledger: Ledger, rows: Tensor) -> bool:
    """Whether random search fools the most robust-looking images well inside their reported distance."""
    rows = ledger.held(rows)
    if not len(rows):
        return False
    rows = rows[ledger.distance[rows].topk(min(SPOT_IMAGES, len(rows))).indices]
    queries = max(SPOT_QUERIES[0], min(SPOT_QUERIES[1], int(SPOT_SHARE * ledger.steps.sum()) // SPOT_IMAGES))
    trial = ledger.blank(rows, norm="linf" if ledger.constraints.norm == "linf" else "l2")
    Square(queries).run(trial, trial.rows, SPOT_RADIUS * size(ledger.delta(rows), trial.constraints.norm))
    ledger.notes |= {"spot_checked": len(rows), "spot_queries": queries * len(rows)}
    smaller = size(trial.delta(trial.rows), ledger.constraints.norm) < ledger.distance[rows]
    return bool((smaller & trial.distance.isfinite()).any())
