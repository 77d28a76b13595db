"""Each regime against the standard one of its backbone, paired by image and by training seed."""

from functools import partial

import numpy as np
import pandas as pd

from advdim.analysis.bootstrap import Resampling
from advdim.analysis.comparison import paired_rows
from advdim.analysis.curves import RATE, above_chance, correct, untargeted
from advdim.analysis.loose import loose_column
from advdim.analysis.scaling import exponents
from advdim.analysis.seeds import as_columns, change_over_seeds, resampled_over_seeds
from advdim.bounds.quantile import Estimate


def _sides(rows: pd.DataFrame, regime: str, against: str) -> list[pd.DataFrame]:
    return [rows[rows["regime"] == name] for name in (regime, against)]


def _ratio(resampling: Resampling, regime: str, against: str, rows: pd.DataFrame) -> np.ndarray:
    a, b = (resampling.quantile(correct(side), RATE) for side in _sides(rows, regime, against))
    return a / b


def _accuracy_change(regime: str, against: str, rows: pd.DataFrame) -> Estimate:
    second, first = _sides(rows.assign(photo=rows["file"]), regime, against)
    return change_over_seeds(paired_rows(first, second), "right")


def exponent_change(resampling: Resampling, regime: str, against: str, rows: pd.DataFrame) -> np.ndarray:
    a, b = (exponents(side, resampling) for side in _sides(rows, regime, against))
    return a - b


def regime_tables(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The differences at each resolution, and those of the exponents. Networks at chance are in neither.

    Without the standard regime, the first one stands in for it.
    """
    regimes = list(rows["regime"].unique())
    if len(regimes) < 2:
        return pd.DataFrame(), pd.DataFrame()
    against = "standard" if "standard" in regimes else regimes[0]
    resampling, rungs, slopes = Resampling(rows["file"]), [], []
    for model, own in above_chance(untargeted(rows)).groupby("model", sort=False):
        for regime in (name for name in regimes if name != against):
            both = pd.concat(_sides(own, regime, against))
            both = both[both.groupby("resolution")["regime"].transform("nunique") == 2]
            names, pair = (
                {"model": model, "regime": regime, "against": against},
                (resampling, regime, against),
            )
            rungs += [
                names
                | {"resolution": resolution}
                | as_columns("ratio", resampled_over_seeds(rung, partial(_ratio, *pair), log=True))
                | as_columns("accuracy_change", _accuracy_change(regime, against, rung))
                | loose_column(rung)
                for resolution, rung in both.groupby("resolution")
            ]
            if both["resolution"].nunique() > 1:
                change = resampled_over_seeds(both, partial(exponent_change, *pair))
                slopes.append(names | as_columns("exponent_change", change) | loose_column(both))
    return pd.DataFrame(rungs), pd.DataFrame(slopes)
