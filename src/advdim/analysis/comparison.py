"""Two sets of distances for the same images, compared pair by pair."""

import numpy as np
import pandas as pd

from advdim.analysis.bootstrap import Resampling, columns
from advdim.analysis.curves import RATE, correct, networks, source_class, untargeted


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
    """Untargeted rows matched by their column `photo` and by resolution, and by name where names repeat.

    `right` is NaN for a photo with no label. `file` is its name in the first run.
    """
    names = [name for name in ("model", "regime") if first[name].nunique() > 1 and second[name].nunique() > 1]
    keys = ["photo", "resolution", *names]
    a, b = (
        rows.assign(
            network=rows["model"] + ", " + rows["regime"],
            right=(source_class(rows) == rows["prediction"]).astype(float).where(rows["label"].notna()),
        )[[*keys, "file", "network", "right", "mse", "distance"]]
        for rows in (first, second)
    )
    pairs = a.merge(b.drop(columns="file"), on=keys, suffixes=("_first", "_second"))
    return pairs.drop(columns=["photo", *names])


def both_right(pairs: pd.DataFrame) -> pd.DataFrame:
    return pairs[(pairs["right_first"] != 0) & (pairs["right_second"] != 0)]


def paired_results(pairs: pd.DataFrame, column: str) -> dict[str, float]:
    """Accuracy on all of `pairs`, and the ratios of `column` on those that both models get right."""
    change = (pairs["right_second"] - pairs["right_first"]).to_numpy()
    accuracies = {f"accuracy_{side}": float(pairs[f"right_{side}"].mean()) for side in ("first", "second")}
    return (
        {"photos": len(pairs)}
        | accuracies
        | columns("accuracy_change", Resampling(pairs["file"]).mean(pairs, change))
        | paired_ratios(both_right(pairs), f"{column}_first", f"{column}_second")
    )
