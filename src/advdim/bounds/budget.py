"""Shares of images with their intervals, and robust accuracy from the distances of the examples found."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri

from advdim.bounds.quantile import LOOSE, TAIL, Estimate

# What float32 adds to a change of exactly the budget: in summing its norm, and in adding it to a pixel.
RELATIVE_SLACK, ABSOLUTE_SLACK = 1e-5, 1e-7
BARELY = 2 * ABSOLUTE_SLACK  # the distance of an answer that is right, and is known to withstand no change
# A class has collapsed if at most this share of its right answers is left. To lose fewer photos is noise.
COLLAPSED, FEWEST_LOST = 0.5, 3
WRONG = -1.0  # the reach of a call that is wrong on the clean image
LEVELS = 255  # steps from black to white in an 8-bit image
CUSTOMARY: dict[str, dict[str, float]] = {  # the budgets of the literature, by norm and as they are written
    "linf": {f"{levels}/255": levels / LEVELS for levels in (0.5, 1, 2, 4, 8)},
    "l2": {f"{radius:g}": radius for radius in (0.1, 0.25, 0.5, 1, 2, 3)},
    "l1": {f"{radius:g}": radius for radius in (1, 5, 12, 25, 60)},
    "l0": {f"{count:g}": count for count in (1, 3, 10, 30, 100)},
}


def within(distance: Any, eps: Any) -> Any:
    """Whether each distance fits the budget. Both may be numbers, arrays or tensors."""
    return distance <= eps * (1 + RELATIVE_SLACK) + ABSOLUTE_SLACK


@dataclass(frozen=True)
class Share:
    """A share of images and its exact 95% interval (Clopper-Pearson); NaN if there was no image."""

    value: float
    low: float
    high: float
    loose: bool = field(default=False, kw_only=True)  # as for an `Estimate`

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "no images"
        return f"{self.value:.1%} (95% interval {self.low:.1%} to {self.high:.1%}){LOOSE * self.loose}"


def lower_bound(hits: np.ndarray, count: int, alpha: float) -> np.ndarray:
    """Of a share, by Clopper and Pearson: the truth is lower with probability at most `alpha`."""
    return np.where(hits > 0, betaincinv(np.where(hits > 0, hits, 1), count - hits + 1, alpha), 0.0)


def interval(hits: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The exact 95% interval of each share.

    `hits` may be a sum of chances. Those vary less than hits and misses do, so the interval is then wide.
    """
    return lower_bound(hits, count, TAIL), 1 - lower_bound(count - hits, count, TAIL)


def share_of(hits: float, count: int) -> Share:
    if not count:
        return Share(math.nan, math.nan, math.nan)
    return Share(hits / count, *map(float, interval(np.array(hits), count)))


def paired_change(first: ArrayLike, second: ArrayLike) -> Estimate:
    """The mean of `second` less that of `first`, with Agresti and Min's 95% interval.

    Both hold a hit, or its chance, for each of the same photos. All is NaN if one of those is.
    """
    changes = np.asarray(second, dtype=float) - np.asarray(first, dtype=float)
    if not len(changes) or np.isnan(changes).any():
        return Estimate(math.nan, math.nan, math.nan)
    # Half a photo is added to each of the four outcomes: won, lost, kept and never had.
    count = len(changes) + 2
    middle = float(changes.sum()) / count
    variance = (float(changes @ changes) + 1) / count - middle**2
    reach = float(ndtri(1 - TAIL)) * math.sqrt(variance / count)
    return Estimate(float(changes.mean()), max(-1.0, middle - reach), min(1.0, middle + reach))


def collapsed(before: ArrayLike, after: ArrayLike) -> np.ndarray:
    """For each class, from the numbers of its images that two models get right."""
    old, new = np.asarray(before), np.asarray(after)
    return (new <= COLLAPSED * old) & (np.round(old - new) >= FEWEST_LOST)


def call_distances(distances: ArrayLike, reaches: ArrayLike) -> np.ndarray:
    """(N, calls): the size of change at which each call of a random model goes wrong.

    `reaches` are those of `attacks.calls`, as multiples of the (N,) `distances`. They are NaN for an
    ordinary model, whose calls are all alike.
    """
    whole, reach = np.asarray(distances, dtype=float)[:, None], np.asarray(reaches, dtype=float)
    withstood = reach * np.where(reach > 0, whole, 0.0)
    own = np.where(reach == WRONG, 0.0, withstood.clip(BARELY))
    return np.where(np.isnan(reach), whole, own)


def chances_at(distances: ArrayLike, eps: float) -> np.ndarray:
    """(N,): the chance that one call withstands `eps`. `distances` are (N,), or (N, calls)."""
    values = np.asarray(distances, dtype=float)
    holds = ~within(values, eps) & ~np.isnan(values)
    return holds.mean(1) if holds.ndim == 2 else holds.astype(float)


def robust_share(distances: ArrayLike, eps: float) -> Share:
    """Of all images. One that is misclassified has distance 0, and one with no example infinity."""
    chances = chances_at(distances, eps)
    return share_of(float(chances.sum()), len(chances))
