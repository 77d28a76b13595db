"""Targeted metrics. Except for `overhead_table`, each function takes the rows of one network."""

import numpy as np
import pandas as pd

from advdim.analysis.bootstrap import Resampling, columns
from advdim.analysis.curves import RATE, correct, networks, share_within, source_class, untargeted
from advdim.bounds.quantile import quantile


def targeted(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["target"].notna()]


def pools(rows: pd.DataFrame) -> pd.DataFrame:
    """The pools N_j: images that are neither labelled nor predicted as their target."""
    rows = targeted(rows)
    return rows[rows["target"] != rows["prediction"]]


def target_curves(rows: pd.DataFrame, budgets: np.ndarray) -> dict[int, np.ndarray]:
    """ASR_j at each budget."""
    return {int(target): share_within(pool["mse"], budgets) for target, pool in pools(rows).groupby("target")}


def pair_table(rows: pd.DataFrame, budget: float) -> pd.DataFrame:
    """For each source and target: the pool's size, its MSE90 and its ASR at `budget`, and the risk.

    The risk also counts images already predicted as the target. A cell with an empty pool has no MSE90.
    """
    rows = targeted(rows).assign(source=source_class, hit=lambda r: r["mse"] <= budget)
    cell = ["source", "target"]
    pool = pools(rows).sort_values("mse")
    cells = pool.groupby(cell)
    crossing = pool[cells.cumcount() + 1 == np.ceil(cells["mse"].transform("size") * RATE - 1e-9)]
    table = pd.DataFrame({"risk": rows.groupby(cell)["hit"].mean()})
    table = table.assign(count=cells.size(), mse90=crossing.set_index(cell)["mse"], asr=cells["hit"].mean())
    return table.assign(count=table["count"].fillna(0).astype(int)).reset_index()


def target_table(rows: pd.DataFrame, budget: float) -> pd.DataFrame:
    """For each target: its pool, MSE90, and ASR_j and Risk^j at `budget`. The mean of the last is Risk^t."""
    risk = pair_table(rows, budget).groupby("target")["risk"].mean()
    by_target = dict(list(pools(rows).groupby("target")))
    records = []
    for target in risk.index:
        mse = by_target[target]["mse"] if target in by_target else pd.Series(dtype=float)
        mse90 = quantile(mse, RATE)
        bounds = {"mse90": mse90.value, "mse90_low": mse90.low, "mse90_high": mse90.high}
        records.append(
            {
                "target": target,
                "pool": len(mse),
                **bounds,
                "asr": (mse <= budget).mean(),
                "risk": risk[target],
            }
        )
    return pd.DataFrame(records)


def overhead_table(rows: pd.DataFrame) -> pd.DataFrame:
    """U, T, T - U and T / U, in the average and the worst case, for each network that has targets."""
    records, resampling = [], Resampling(rows["file"])
    for network, group in networks(rows):
        pool = pools(group)
        if not len(pool):
            continue
        u = resampling.quantile(correct(untargeted(group)), RATE)
        cases = {
            "average": resampling.quantile(pool, RATE, by="target"),
            "worst": np.maximum.reduce([resampling.quantile(one, RATE) for _, one in pool.groupby("target")]),
        }
        for case, t in cases.items():
            with np.errstate(all="ignore"):
                parts = columns("u", u) | columns("t", t) | columns("gap", t - u) | columns("ratio", t / u)
            records.append(network | {"case": case} | parts)
    return pd.DataFrame(records)
