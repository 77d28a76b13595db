"""Targeted metrics. Except for `overhead_table`, each function takes the rows of one network."""

from functools import partial

import numpy as np
import pandas as pd

from advdim.analysis.bootstrap import Resampling
from advdim.analysis.curves import RATE, correct, networks, share_within, source_class, untargeted
from advdim.analysis.loose import is_loose, loose_column
from advdim.analysis.seeds import (
    as_columns,
    each_seed,
    per_seed,
    quantile_over_seeds,
    resampled_over_seeds,
    seed_count,
)
from advdim.bounds.quantile import Estimate

RATES = np.arange(1, 201) / 200  # at which seeds' curves are averaged


def targeted(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["target"].notna()]


def pools(rows: pd.DataFrame) -> pd.DataFrame:
    """The pools N_j: images that are neither labelled nor predicted as their target."""
    rows = targeted(rows)
    return rows[rows["target"] != rows["prediction"]]


def target_curves(rows: pd.DataFrame, budgets: np.ndarray) -> dict[int, np.ndarray]:
    """ASR_j at each budget."""
    return {int(target): share_within(pool["mse"], budgets) for target, pool in pools(rows).groupby("target")}


def case_curve(rows: pd.DataFrame, budgets: np.ndarray, case: str) -> np.ndarray:
    """The mean of the targets' curves, or in the worst case the lowest.

    Over several seeds, it reaches each rate at the geometric mean of their budgets, as the table's T does.
    """
    if seed_count(rows) == 1:
        shares = np.array(list(target_curves(rows, budgets).values()))
        return shares.mean(0) if case == "average" else shares.min(0)
    logs = np.log([*budgets, np.inf])
    reached = [
        logs[np.searchsorted(case_curve(part, budgets, case), RATES - 1e-9)] for part in each_seed(rows)
    ]
    return np.searchsorted(np.mean(reached, 0), logs[:-1], "right") / len(RATES)


def pair_table(rows: pd.DataFrame, budget: float) -> pd.DataFrame:
    """For each source and target: the pool's size, its MSE90 and its ASR at `budget`, and the risk.

    The risk also counts images already predicted as the target. A cell with an empty pool has no MSE90.
    """
    cell, loose = ["source", "target"], is_loose(targeted(rows))
    if seed_count(rows) > 1:
        seeds = pd.concat(pair_table(part, budget) for part in each_seed(rows))
        means = seeds.assign(mse90=np.log(seeds["mse90"])).groupby(cell).mean().reset_index()
        return means.assign(
            mse90=np.exp(means["mse90"]), count=np.ceil(means["count"]).astype(int), loose=loose
        )
    rows = targeted(rows).assign(source=source_class, hit=lambda r: r["mse"] <= budget)
    pool = pools(rows).sort_values("mse")
    cells = pool.groupby(cell)
    crossing = pool[cells.cumcount() + 1 == np.ceil(cells["mse"].transform("size") * RATE - 1e-9)]
    table = pd.DataFrame({"risk": rows.groupby(cell)["hit"].mean()})
    table = table.assign(count=cells.size(), mse90=crossing.set_index(cell)["mse"], asr=cells["hit"].mean())
    return table.assign(count=table["count"].fillna(0).astype(int), loose=loose).reset_index()


def target_table(rows: pd.DataFrame, budget: float) -> pd.DataFrame:
    """For each target: its pool, MSE90, and ASR_j and Risk^j at `budget`. The mean of the last is Risk^t."""
    risk = pair_table(rows, budget).groupby("target")["risk"].mean()
    by_target = dict(list(targeted(rows).groupby("target")))
    records = []
    for target in risk.index:
        mse = pools(by_target[target])["mse"]
        records.append(
            {
                "target": target,
                "pool": per_seed(len(mse), rows),
                **as_columns("mse90", quantile_over_seeds(by_target[target], "mse", RATE, pools)),
                "asr": (mse <= budget).mean(),
                "risk": risk[target],
                "loose": is_loose(by_target[target]),
            }
        )
    return pd.DataFrame(records)


def overhead_table(rows: pd.DataFrame) -> pd.DataFrame:
    """U, T, T - U and T / U, in the average and the worst case, for each network that has targets."""
    records, resampling = [], Resampling(rows["file"])
    for network, group in networks(rows):
        if len(pools(group)):
            sides = {"u_loose": is_loose(untargeted(group)), "t_loose": is_loose(targeted(group))}
            records += [
                network | {"case": case} | _overhead(group, resampling, case) | sides | loose_column(group)
                for case in ("average", "worst")
            ]
    return pd.DataFrame(records)


def resampled_u(resampling: Resampling, rows: pd.DataFrame) -> np.ndarray:
    return resampling.quantile(correct(untargeted(rows)), RATE)


def resampled_t(resampling: Resampling, case: str, rows: pd.DataFrame) -> np.ndarray:
    pool = pools(rows)
    if case == "average" or not len(pool):
        return resampling.quantile(pool, RATE, by="target")
    return np.maximum.reduce([resampling.quantile(one, RATE) for _, one in pool.groupby("target")])


def _overhead(rows: pd.DataFrame, resampling: Resampling, case: str) -> dict[str, float]:
    u, t = partial(resampled_u, resampling), partial(resampled_t, resampling, case)
    geometric = partial(resampled_over_seeds, rows, log=True)
    parts = {"u": geometric(u), "t": geometric(t)}
    gap = resampled_over_seeds(rows, lambda part: t(part) - u(part))
    # The mean of the seeds' gaps is not quite the gap between their geometric means, which stand beside it.
    shift = parts["t"].value - parts["u"].value - gap.value if np.isfinite(gap.value) else 0.0
    parts["gap"] = Estimate(gap.value + shift, gap.low + shift, gap.high + shift)
    parts["ratio"] = geometric(lambda part: t(part) / u(part))
    return {key: value for name, part in parts.items() for key, value in as_columns(name, part).items()}
