"""The exponent of MSE90 against dimension: -1 is a constant L2 radius, and 0 a constant MSE."""

from functools import partial

import numpy as np
import pandas as pd

from advdim.analysis.bootstrap import Resampling
from advdim.analysis.curves import RATE, above_chance, correct, untargeted
from advdim.analysis.loose import loose_column
from advdim.analysis.seeds import as_columns, resampled_over_seeds


def exponents(series: pd.DataFrame, resampling: Resampling) -> np.ndarray:
    """The least-squares slope of ln MSE90 on ln n, for the sample and for each draw."""
    rungs = list(series.groupby("dimension"))
    x = np.log([dimension for dimension, _ in rungs])
    with np.errstate(all="ignore"):
        y = np.log([resampling.quantile(correct(rung), RATE) for _, rung in rungs])
        slopes = (x - x.mean()) @ y / ((x - x.mean()) ** 2).sum()
    return np.where(np.isfinite(slopes), slopes, np.nan)


def scaling_table(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each model and regime that has two resolutions or more above chance accuracy."""
    rows = above_chance(untargeted(rows))
    series = [
        (key, group)
        for key, group in rows.groupby(["model", "regime"], sort=False)
        if group["dimension"].nunique() > 1
    ]
    resampling = Resampling(rows["file"]) if series else None
    return pd.DataFrame(
        {"model": model, "regime": regime}
        | as_columns("exponent", resampled_over_seeds(group, partial(exponents, resampling=resampling)))
        | loose_column(group)
        for (model, regime), group in series
        if resampling
    )
