"""Figures of a network that was trained with several seeds and attacked on the same images each time.

A figure is computed for each seed and averaged. Its interval joins two independent parts in quadrature: the
choice of images, and Student's t on the spread between seeds. Resampling three seeds would be far too narrow.
With one seed, or with no such column, each function gives that one network's own figure and interval.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from advdim.analysis.bootstrap import estimate
from advdim.bounds.budget import Share, interval, paired_change, share_of
from advdim.bounds.quantile import TAIL, Estimate, quantile

SEED_COLUMNS = ("seed", "seed_first", "seed_second")  # the last two where two runs' seeds are crossed


def _varied(rows: pd.DataFrame) -> list[str]:
    return [name for name in SEED_COLUMNS if name in rows and rows[name].nunique() > 1]


def each_seed(rows: pd.DataFrame) -> list[pd.DataFrame]:
    names = _varied(rows)
    return [group for _, group in rows.groupby(names)] if names else [rows]


def first_seed(rows: pd.DataFrame) -> pd.DataFrame:
    return each_seed(rows)[0]


def seed_count(rows: pd.DataFrame) -> int:
    return math.prod(rows[name].nunique() for name in _varied(rows))


def per_seed(count: float, rows: pd.DataFrame) -> int:
    """A `count` over all the seeds in `rows`, as that of the average one."""
    return math.ceil(count / seed_count(rows))


def _training_noise(rows: pd.DataFrame, values: np.ndarray) -> float:
    """Half the width of the 95% interval of the mean of `values`, which hold one for each seed."""
    if not np.isfinite(values).all():
        return math.inf
    seeds = [part[_varied(rows)].iloc[0] for part in each_seed(rows)]
    cells = pd.DataFrame(seeds).assign(value=values)
    means = [cells.groupby(name)["value"].mean() for name in _varied(rows)]
    return math.hypot(*(stdtrit(len(m) - 1, 1 - TAIL) * m.std() / math.sqrt(len(m)) for m in means))


def _widened(over_images: Estimate, noise: float) -> np.ndarray:
    value, low, high = over_images.value, over_images.low, over_images.high
    if not math.isfinite(value):
        return np.array([value, -math.inf, math.inf])
    return np.array([value, value - math.hypot(value - low, noise), value + math.hypot(high - value, noise)])


def _averaged(rows: pd.DataFrame, estimates: Sequence[Estimate], *, log: bool, least: float = 0) -> Estimate:
    """Errors that come from the images are taken to be the same for every seed, which is the worst case."""
    if len(estimates) == 1:
        return estimates[0]
    with np.errstate(all="ignore"):
        parts = np.array([[one.value, one.low, one.high] for one in estimates])
        parts = np.log(parts) if log else parts
        ends = _widened(Estimate(*parts.mean(0)), _training_noise(rows, parts[:, 0]))
        return Estimate(*(np.exp(ends) if log else ends.clip(least, 1)).tolist())


def quantile_over_seeds(
    rows: pd.DataFrame,
    column: str,
    rate: float,
    among: Callable[[pd.DataFrame], pd.DataFrame] = lambda rows: rows,
) -> Estimate:
    """The geometric mean of the seeds' quantiles. `among` picks the rows of a seed that count."""
    return _averaged(rows, [quantile(among(part)[column], rate) for part in each_seed(rows)], log=True)


def share_band(share: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The exact (Clopper-Pearson) 95% interval of each share."""
    return interval(share * count, count)


def share_over_seeds(rows: pd.DataFrame, hits: ArrayLike) -> Estimate:
    """The mean of `hits`, which say for each row whether it counts, or with what chance."""
    parts = each_seed(rows.assign(hit=np.asarray(hits, float)))
    shares = [share_of(float(part["hit"].sum()), len(part)) for part in parts]
    return _averaged(rows, [Estimate(share.value, share.low, share.high) for share in shares], log=False)


def change_over_seeds(pairs: pd.DataFrame, name: str) -> Estimate:
    """The change in a share, from the column `name`_first to `name`_second."""
    changes = [paired_change(part[f"{name}_first"], part[f"{name}_second"]) for part in each_seed(pairs)]
    return _averaged(pairs, changes, log=False, least=-1)


def resampled_over_seeds(
    rows: pd.DataFrame, statistic: Callable[[pd.DataFrame], np.ndarray], *, log: bool = False
) -> Estimate:
    """`statistic` gives what a `Resampling` gives, for one seed's rows. `log` averages it geometrically."""
    with np.errstate(all="ignore"):
        results = np.array([statistic(part) for part in each_seed(rows)])
        if len(results) == 1:
            return estimate(results[0])
        results = np.log(results) if log else results
        over_images = estimate(results.mean(0))
        ends = _widened(over_images, _training_noise(rows, results[:, 0]))
        if log and math.isinf(over_images.low) and math.isinf(over_images.high):
            return Estimate(float(np.exp(ends[0])), -math.inf, math.inf)  # too few images for an interval
        return Estimate(*(np.exp(ends) if log else ends).tolist())


def as_columns(name: str, value: Estimate | Share) -> dict[str, float]:
    return {name: value.value, f"{name}_low": value.low, f"{name}_high": value.high}
