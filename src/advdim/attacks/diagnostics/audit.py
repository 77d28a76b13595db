"""Second opinions on a search: other starts on a sample, and random search against another method."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from advdim.attacks.algorithms.square import Square
from advdim.attacks.engine.results import Results
from advdim.attacks.findings import SAMPLE, Verdict
from advdim.attacks.rowwise import size

Search = Callable[[Tensor], object]  # of some rows, into the results
ONE_IN, MOST_SAMPLE = 40, 64  # a large job can afford a larger sample
UNSURE = 3  # a gain within this factor of what matters may be luck, so the sample is tripled
MOST_ROUNDS = 4  # of the remedies, each of which costs twenty ordinary searches
MOST_TRIES = 3  # a job too small to fill the sample tries its images again, or it would stop too early
TWIN_ROUNDS = 1  # an int8 model's rounding is a lottery, which every further round wins again
SPOT_IMAGES, SPOT_RADIUS = 3, 0.9  # the most robust-looking, at this share of their distance
SPOT_SHARE, SPOT_QUERIES = 0.02, (16, 48)  # of the attack's own steps, within these bounds for an image


def audit(results: Results, rows: Tensor, probe: Search, remedy: Search, matters: float) -> Verdict:
    """`probe` a sample. If that gains more than `matters`, `remedy` all rows until it gains no more."""
    count, before = max(SAMPLE, min(MOST_SAMPLE, len(rows) // ONE_IN)), results.distance.clone()
    sample = sample_of(results, rows, count)
    probe(sample)
    if matters / UNSURE < gain_of(results, before, sample) < matters * UNSURE:
        further = sample_of(results, rows[~torch.isin(rows, sample)], 2 * count)
        probe(further)
        sample = torch.cat([sample, further])
    most = TWIN_ROUNDS if "twin" in results.ready.diagnosis.findings else MOST_ROUNDS
    gains, images = [gain_of(results, before, sample)], len(sample)
    while gains[-1] > matters and len(gains) <= most:
        remedy(rows)
        sample, before = sample_of(results, rows, 2 * count), results.distance.clone()
        for _ in range(min(MOST_TRIES, most, 2 * count // len(sample))):
            remedy(sample)
        gains.append(gain_of(results, before, sample))
    return Verdict(images=images, gains=gains, rounds=len(gains) - 1, settled=gains[-1] <= matters)


def sample_of(results: Results, rows: Tensor, count: int) -> Tensor:
    """Evenly through the ranks of the distances, from the largest, where a loose one would be."""
    ranked = rows[results.distance[rows].argsort(descending=True, stable=True)]
    return ranked[torch.arange(min(count, len(rows)), device=rows.device) * max(count, len(rows)) // count]


def gain_of(results: Results, before: Tensor, rows: Tensor) -> float:
    """The share by which the geometric-mean distance of `rows` has fallen."""
    return abs(math.expm1(float((results.distance[rows] / before[rows]).log().mean().nan_to_num(0))))


def spot_check(results: Results, rows: Tensor, *, keep: bool = True) -> bool:
    """Whether random search fools the most robust-looking images well inside their reported distance.

    Unless `keep`, the results's examples stay as they are.
    """
    rows = results.held(rows)
    if not len(rows):
        return False
    rows = rows[results.distance[rows].topk(min(SPOT_IMAGES, len(rows))).indices]
    queries = max(SPOT_QUERIES[0], min(SPOT_QUERIES[1], int(SPOT_SHARE * results.steps.sum()) // SPOT_IMAGES))
    trial = results.blank(rows, norm="linf" if results.constraints.norm == "linf" else "l2", enough=0)
    Square(queries).search(trial, trial.rows, SPOT_RADIUS * size(results.delta(rows), trial.constraints.norm))
    results.notes |= {"spot_checked": len(rows), "spot_queries": queries * len(rows)}
    lengths = size(trial.delta(trial.rows), results.constraints.norm)
    trial.distance = lengths.where(trial.distance.isfinite(), torch.inf)
    won = bool((trial.distance < results.distance[rows]).any())
    if keep:
        results.adopt(rows, trial)
    return won
