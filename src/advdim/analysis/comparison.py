"""Two sets of distances for the same images, compared pair by pair."""

import numpy as np
import pandas as pd

from advdim.analysis.bootstrap import Resampling, columns
from advdim.analysis.curves import RATE, correct, networks, untargeted


def paired_ratios(pairs: pd.DataFrame, first: str, second: str) -> dict[str, float]:
    """The second column's MSE90 and typical MSE over the first's, with intervals."""
    resampling = Resampling(pairs["file"])
    a, b = (resampling.quantile(pairs, RATE, column) for column in (first, second))
    with np.errstate(all="ignore"):
        logs = np.log(pairs[second].to_numpy(float) / pairs[first].to_numpy(float))
        both = np.isfinite(logs)
        typical = np.exp(resampling.mean(pairs[both], logs[both]))
        counts = {"pairs": len(pairs), "smaller": float((pairs[second] < pairs[first]).mean())}
        return (
            counts | {"first": a[0], "second": b[0]} | columns("ratio", b / a) | columns("typical", typical)
        )


def pgd_table(rows: pd.DataFrame) -> pd.DataFrame:
    """How far the paper's PGD overstates each network's robustness."""
    attacked = correct(untargeted(rows))
    return pd.DataFrame(
        network | paired_ratios(group, "mse", "mse_pgd") for network, group in networks(attacked)
    )


def paired_rows(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Images that both runs classify correctly, matched by resolution, and by name where names repeat."""
    first, second = correct(untargeted(first)), correct(untargeted(second))
    names = [name for name in ("model", "regime") if first[name].nunique() > 1 and second[name].nunique() > 1]
    sides = [
        rows.assign(network=rows["model"] + ", " + rows["regime"])[
            ["file", "resolution", "network", "mse", *names]
        ]
        for rows in (first, second)
    ]
    return (
        sides[0]
        .merge(sides[1], on=["file", "resolution", *names], suffixes=("_first", "_second"))
        .drop(columns=names)
    )
