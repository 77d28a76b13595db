"""Two sets of distances for the same images, compared pair by pair."""

from functools import partial

import numpy as np
import pandas as pd

from advdim.analysis import calls
from advdim.analysis.bootstrap import Resampling
from advdim.analysis.curves import RATE, correct, networks, untargeted
from advdim.analysis.loose import loose_column
from advdim.analysis.seeds import as_columns, change_over_seeds, per_seed, resampled_over_seeds, seed_count


def paired_ratios(pairs: pd.DataFrame, first: str, second: str) -> dict[str, float]:
    """The second column's MSE90 and typical MSE over the first's, with intervals."""
    resampling = Resampling(pairs["file"])

    def at_rate(column: str, rows: pd.DataFrame) -> np.ndarray:
        return resampling.quantile(rows, RATE, column)

    def typical(rows: pd.DataFrame) -> np.ndarray:
        logs = np.log(rows[second].to_numpy(float) / rows[first].to_numpy(float))
        return np.exp(resampling.mean(rows[np.isfinite(logs)], logs[np.isfinite(logs)]))

    over_seeds = partial(resampled_over_seeds, pairs, log=True)
    a, b = (over_seeds(partial(at_rate, column)).value for column in (first, second))
    return (
        {"pairs": per_seed(len(pairs), pairs), "smaller": float((pairs[second] < pairs[first]).mean())}
        | {"first": a, "second": b}
        | as_columns("ratio", over_seeds(lambda rows: at_rate(second, rows) / at_rate(first, rows)))
        | as_columns("typical", over_seeds(typical))
        | loose_column(pairs)
    )


def pgd_table(rows: pd.DataFrame) -> pd.DataFrame:
    """How far the paper's PGD overstates each network's robustness."""
    attacked = correct(untargeted(rows))
    return pd.DataFrame(
        network | paired_ratios(group, "mse", "mse_pgd") for network, group in networks(attacked)
    )


def paired_rows(first: pd.DataFrame, second: pd.DataFrame, *further: str) -> pd.DataFrame:
    """Untargeted rows matched by their column `photo` and by resolution, and by name where names repeat.

    `right` is the chance that one call is, and NaN for a photo with no label. `file` is its name in the first
    run. `further` columns are paired too. Seeds are paired where both runs have the same ones. Otherwise each
    seed of one run meets each seed of the other.
    """
    names = [name for name in ("model", "regime") if first[name].nunique() > 1 and second[name].nunique() > 1]
    several = [seed_count(rows) > 1 for rows in (first, second)]
    same_seeds = all(several) and set(first["seed"]) == set(second["seed"])
    keys = ["photo", "resolution", *names, *["seed"] * same_seeds]
    crossed = ["seed"] * (any(several) and not same_seeds)
    a, b = (
        rows.assign(
            network=rows["model"] + ", " + rows["regime"],
            right=np.where(rows["label"].notna(), calls.right(rows), np.nan),
            seed=rows.get("seed", 0),
            loose=rows.get("loose", False),
        )[[*keys, *crossed, "file", "network", "right", "mse", "distance", "loose", *further]]
        for rows in (first, second)
    )
    pairs = a.merge(b.drop(columns="file"), on=keys, suffixes=("_first", "_second"))
    return pairs.drop(columns=["photo", *names])


def both_right(pairs: pd.DataFrame) -> pd.DataFrame:
    """A random model may be right now and then on a photo that it mostly gets wrong, at an MSE of 0."""
    return pairs[(pairs[["right_first", "right_second", "mse_first", "mse_second"]] != 0).all(axis=1)]


def paired_results(pairs: pd.DataFrame, column: str) -> dict[str, float]:
    """Accuracy on all of `pairs`, and the ratios of `column` on those that both models get right."""
    change = change_over_seeds(pairs, "right")
    accuracies = {f"accuracy_{side}": float(pairs[f"right_{side}"].mean()) for side in ("first", "second")}
    return (
        {"photos": per_seed(len(pairs), pairs)}
        | accuracies
        | as_columns("accuracy_change", change)
        | paired_ratios(both_right(pairs), f"{column}_first", f"{column}_second")
    )
