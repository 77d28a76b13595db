"""Untargeted metrics, as functions of the rows. A failure is an infinite distance and is always counted."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from advdim.analysis import calls, chance
from advdim.analysis.loose import is_loose, loose_column
from advdim.analysis.seeds import each_seed, per_seed, quantile_over_seeds, seed_count
from advdim.analysis.seeds import share_band as share_band
from advdim.bounds.quantile import RATE as RATE
from advdim.bounds.quantile import quantile as quantile

NETWORK = ["model", "regime", "resolution"]


def untargeted(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["target"].isna()]


def source_class(rows: pd.DataFrame) -> pd.Series:
    """The label, or for unlabelled photos the prediction."""
    return rows["label"].fillna(rows["prediction"]).astype(int)


def correct(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[source_class(rows) == rows["prediction"]]


def networks(rows: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    for key, group in rows.groupby(NETWORK, sort=False):
        yield dict(zip(NETWORK, key, strict=True)), group


def at_chance(rows: pd.DataFrame) -> set[tuple[Any, ...]]:
    """The networks that do not read their images, by the columns of `NETWORK`.

    Without labels, those are the ones that say one class for photos that another network tells apart.
    One such seed is enough, since its distances would raise the mean of all.
    """
    if seed_count(rows) > 1:
        return set().union(*map(at_chance, each_seed(rows)))
    groups = {tuple(n.values()): g for n, g in networks(untargeted(rows)) if len(g) >= chance.LEAST_IMAGES}
    if rows["label"].notna().all():
        return {key for key, group in groups.items() if chance.at_chance(group["label"], group["prediction"])}
    uniform = {key for key, g in groups.items() if chance.largest_share(g["prediction"]) > chance.ONE_CLASS}
    return uniform if len(uniform) < len(groups) else set()


def above_chance(rows: pd.DataFrame) -> pd.DataFrame:
    guessing = at_chance(rows)
    return rows[~pd.MultiIndex.from_frame(rows[NETWORK]).isin(guessing)] if guessing else rows


def psnr(mse: float) -> float:
    return math.inf if mse == 0 else -10 * math.log10(mse)


def share_within(values: Any, budgets: np.ndarray) -> np.ndarray:
    """The share of `values` at or under each budget: ASR over attacked images, risk over all."""
    return np.searchsorted(np.sort(np.asarray(values, float)), budgets, side="right") / max(1, len(values))


def network_table(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each network, over all its seeds. Counts are those of one seed."""
    records, guessing = [], at_chance(rows)
    for network, group in networks(untargeted(rows)):
        attacked, dimension = correct(group), int(group["dimension"].iloc[0])
        mse90 = quantile_over_seeds(group, "mse", RATE, correct)
        record = network | {
            "dimension": dimension,
            "seeds": seed_count(group),
            "images": per_seed(len(group), group),
            "attacked": per_seed(len(attacked), group),
            "accuracy": calls.right(group).mean() if group["label"].notna().all() else math.nan,
            "at_chance": tuple(network.values()) in guessing,
            "success": np.isfinite(attacked["mse"]).mean(),
            "mse50": quantile_over_seeds(group, "mse", 0.5, correct).value,
            "mse90": mse90.value,
            "mse90_low": mse90.low,
            "mse90_high": mse90.high,
            "radius90": math.sqrt(dimension * mse90.value),
            "psnr90": psnr(mse90.value) if mse90.reached else math.nan,
            "distance90": quantile_over_seeds(group, "distance", RATE, correct).value,
            "steps": attacked["steps"].mean(),
        }
        for kind in ("8bit", "pgd"):
            if f"mse_{kind}" in group:
                record[f"mse90_{kind}"] = quantile_over_seeds(group, f"mse_{kind}", RATE, correct).value
        records.append(record | loose_column(group))
    return pd.DataFrame(records)


def most_robust(rows: pd.DataFrame, tested: pd.DataFrame | None = None) -> dict[int, tuple[str, str]]:
    """The model and regime with the largest MSE90 at each resolution.

    An MSE90 that was not reached tells of a failed attack and not of robustness, so it ranks low.
    Under it ranks a network that is loose, in `rows` or in the `tested` rows that a page will show.
    A network at chance accuracy ranks last.
    """
    table = network_table(rows)
    if tested is not None:
        loose = [tuple(network.values()) for network, own in networks(untargeted(tested)) if is_loose(own)]
        table["loose"] |= pd.MultiIndex.from_frame(table[NETWORK]).isin(loose)
    table["rank"] = table["mse90"].where(np.isfinite(table["mse90"]), -1.0)
    ranked = table.sort_values(
        ["resolution", "at_chance", "loose", "rank"], ascending=[True, True, True, False]
    )
    best = ranked.drop_duplicates("resolution")
    return {int(r["resolution"]): (r["model"], r["regime"]) for r in best.to_dict("records")}


def risk_table(rows: pd.DataFrame, budgets: ArrayLike) -> pd.DataFrame:
    """ASR, AAcc and the risks of each network at each MSE."""
    tables, grid = [], np.asarray(budgets)
    for network, group in networks(untargeted(rows)):
        risk = share_within(calls.per_call(group, "mse").ravel(), grid)
        columns = {
            "mse": grid,
            "radius": np.sqrt(grid * group["dimension"].iloc[0]),
            "psnr": [psnr(budget) for budget in grid],
            "asr": share_within(correct(group)["mse"], grid),
        }
        if group["label"].notna().all():
            columns |= {"aacc": 1 - risk, "risk_ci": risk}
        columns |= {
            f"risk_{kind}": share_within(group[f"mse_{kind}"], grid)
            for kind in ("pc", "er")
            if f"mse_{kind}" in group
        }
        tables.append(pd.DataFrame(network | columns | loose_column(group)))
    return pd.concat(tables, ignore_index=True)
