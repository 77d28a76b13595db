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
ONE_IN, MOST_SAMPLE = 40, 64  # a large job can afford a larger sample
UNSURE = 3  # a gain within this factor of what matters may be luck, so the sample is tripled
MOST_ROUNDS = 4  # of the remedies, each of which costs twenty ordinary searches
MOST_TRIES = 3  # a job too small to fill the sample tries its images again, or it would stop too early
TWIN_ROUNDS = 1  # an int8 model's rounding is a lottery, which every further round wins again
SPOT_IMAGES, SPOT_RADIUS = 3, 0.9  # the most robust-looking, at this share of their distance
SPOT_SHARE, SPOT_QUERIES = 0.02, (16, 48)  # of the attack's own steps, within these bounds for an image


def audit(ledger: Ledger, rows: Tensor, probe: Search, remedy: Search, matters: float) -> Verdict:
    """`probe` a sample. If that gains more than `matters`, `remedy` all rows until it gains no more."""
    count, before = max(SAMPLE, min(MOST_SAMPLE, len(rows) // ONE_IN)), ledger.distance.clone()
    sample = sample_of(ledger, rows, count)
    probe(sample)
    if matters / UNSURE < gain_of(ledger, before, sample) < matters * UNSURE:
        further = sample_of(ledger, rows[~torch.isin(rows, sample)], 2 * count)
        probe(further)
        sample = torch.cat([sample, further])
    most = TWIN_ROUNDS if "twin" in ledger.ready.diagnosis.findings else MOST_ROUNDS
    gains, images = [gain_of(ledger, before, sample)], len(sample)
    while gains[-1] > matters and len(gains) <= most:
        remedy(rows)
        sample, before = sample_of(ledger, rows, 2 * count), ledger.distance.clone()
        for _ in range(min(MOST_TRIES, most, 2 * count // len(sample))):
            remedy(sample)
        gains.append(gain_of(ledger, before, sample))
    return Verdict(images=images, gains=gains, rounds=len(gains) - 1, settled=gains[-1] <= matters)


def sample_of(ledger: Ledger, rows: Tensor, count: int) -> Tensor:
    """Evenly through the ranks of the distances, from the largest, where a loose one would be."""
    ranked = rows[ledger.distance[rows].argsort(descending=True, stable=True)]
    return ranked[torch.arange(min(count, len(rows)), device=rows.device) * max(count, len(rows)) // count]


def gain_of(ledger: Ledger, before: Tensor, rows: Tensor) -> float:
    """The share by which the geometric-mean distance of `rows` has fallen."""
    return abs(math.expm1(float((ledger.distance[rows] / before[rows]).log().mean().nan_to_num(0))))


def spot_check(ledger: Ledger, rows: Tensor, *, keep: bool = True) -> bool:
    """Whether random search fools the most robust-looking images well inside their reported distance.

    Unless `keep`, the ledger's examples stay as they are.
    """
    rows = ledger.held(rows)
    if not len(rows):
        return False
    rows = rows[ledger.distance[rows].topk(min(SPOT_IMAGES, len(rows))).indices]
    queries = max(SPOT_QUERIES[0], min(SPOT_QUERIES[1], int(SPOT_SHARE * ledger.steps.sum()) // SPOT_IMAGES))
    trial = ledger.blank(rows, norm="linf" if ledger.constraints.norm == "linf" else "l2", enough=0)
    Square(queries).search(trial, trial.rows, SPOT_RADIUS * size(ledger.delta(rows), trial.constraints.norm))
    ledger.notes |= {"spot_checked": len(rows), "spot_queries": queries * len(rows)}
    lengths = size(trial.delta(trial.rows), ledger.constraints.norm)
    trial.distance = lengths.where(trial.distance.isfinite(), torch.inf)
    won = bool((trial.distance < ledger.distance[rows]).any())
    if keep:
        ledger.adopt(rows, trial)
    return won
