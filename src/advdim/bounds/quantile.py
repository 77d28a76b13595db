"""A quantile of distances with its exact, distribution-free interval."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr

from advdim.errors import InputError

RATE = 0.9  # of the images, that MSE90 fools
RATES = (0.5, RATE)  # those that are reported: the median and MSE90
TAIL = 0.025  # the chance that the truth lies past one end of a 95% interval
LEAST_FOR_INTERVAL = math.ceil(math.log(TAIL, RATE))  # with fewer images, MSE90's has no upper end
LOOSE = " (loose)"  # follows a figure that a stronger attack would lower


def show(value: float) -> str:
    """A distance as people read it: infinity is a rate that the attack did not reach."""
    if math.isnan(value):
        return "no images"
    return "not reached" if math.isinf(value) else f"{value:.2e}"


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. It is inf if not reached, and NaN if there was no image to attack."""

    value: float
    low: float
    high: float
    loose: bool = False  # the attack's effort ran out while the value was still falling

    @property
    def reached(self) -> bool:
        return math.isfinite(self.value)

    def __str__(self) -> str:
        if not self.reached:
            return show(self.value)
        return f"{self.value:.2e} (95% interval {self.low:.2e} to {self.high:.2e}){LOOSE * self.loose}"


def rank(count: int, rate: float) -> int:
    """How many of `count` images make up `rate`. The slack keeps 0.07 * 100 from counting as 8."""
    return max(1, math.ceil(count * rate - 1e-9))


def quantile(values: ArrayLike, rate: float) -> Estimate:
    """The smallest value that `rate` of `values` do not exceed. Failures (inf) count like any other."""
    if not 0 < rate <= 1:
        raise InputError(f"A success rate must be above 0 and at most 1, got {rate}.")
    ordered = np.sort(np.asarray(values, dtype=float))
    count = len(ordered)
    if count == 0:
        return Estimate(math.nan, math.nan, math.nan)
    low, high = np.searchsorted(bdtr(np.arange(count + 1), count, rate), [TAIL, 1 - TAIL])
    by_rank = np.concatenate([[0.0], ordered, [math.inf]])
    return Estimate(float(by_rank[rank(count, rate)]), float(by_rank[low]), float(by_rank[high + 1]))
