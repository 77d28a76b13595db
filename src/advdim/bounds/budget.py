"""Robust accuracy at a budget, from the distances of the examples found."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from advdim.bounds.quantile import LOOSE

# What float32 adds to a change of exactly the budget: in summing its norm, and in adding it to a pixel.
RELATIVE_SLACK, ABSOLUTE_SLACK = 1e-5, 1e-7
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
    return np.where(hits > 0, betaincinv(hits.clip(1), count - hits + 1, alpha), 0.0)


def interval(hits: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The exact 95% interval of each share."""
    return lower_bound(hits, count, 0.025), 1 - lower_bound(count - hits, count, 0.025)


def share_of(hits: int, count: int) -> Share:
    if not count:
        return Share(math.nan, math.nan, math.nan)
    return Share(hits / count, *map(float, interval(np.array(hits), count)))


def robust_share(distances: ArrayLike, eps: float) -> Share:
    """Of all images. One that is misclassified has distance 0, and one with no example infinity."""
    values = np.asarray(distances, dtype=float)
    return share_of(int((~within(values, eps) & ~np.isnan(values)).sum()), len(values))
