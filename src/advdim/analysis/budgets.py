"""Robust accuracy at a budget, and changes in the units of an image file, as functions of the rows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from advdim.analysis import calls
from advdim.analysis.curves import network_table, networks, untargeted
from advdim.analysis.loose import is_loose, loose_column
from advdim.analysis.seeds import as_columns, per_seed, quantile_over_seeds, share_over_seeds
from advdim.bounds.budget import LEVELS, chances_at


def strongest(rows: pd.DataFrame, column: str = "distance") -> pd.DataFrame:
    """Each photo with the least `column` that any attack found, so that a choice of attack can only tighten.

    The least is as tight as the default attack, so it is that attack which says whether it is loose.
    """
    if (default := f"{column}_default") not in rows:
        return rows
    loose = rows[f"{default}_loose"].where(rows[default].notna(), rows["loose"])
    return rows.assign(**{column: np.fmin(rows[column], rows[default])}, loose=loose)


def right_chances(rows: pd.DataFrame) -> np.ndarray:
    """For each untargeted row, the chance that one call is right on the clean image."""
    return calls.right(untargeted(rows))


def robust_chances(rows: pd.DataFrame, eps: float) -> np.ndarray:
    """The same under the worst change known within `eps`, by the column `distance`."""
    return chances_at(calls.per_call(untargeted(rows)), eps)


def sizes(rows: pd.DataFrame, norm: str, column: str = "distance") -> pd.Series:
    """Distances in levels of 255: for L2 the root mean square over the pixels. L0 stays a count."""
    if norm == "l0":
        return rows[column]
    return LEVELS * rows[column] / (np.sqrt(rows["dimension"]) if norm == "l2" else 1)


def size_table(rows: pd.DataFrame, norm: str) -> pd.DataFrame:
    """`network_table`, with the `sizes` that fool 90% of the attacked images and half of all images."""
    table, rows = network_table(rows), strongest(untargeted(rows))
    sized = networks(rows.assign(size=sizes(rows, norm)))
    medians = [quantile_over_seeds(group, "size", 0.5).value for _, group in sized]
    loose = [is_loose(group) for _, group in networks(rows)]
    return table.assign(size90=sizes(table, norm, "distance90"), median_size=medians, median_size_loose=loose)


def budget_table(rows: pd.DataFrame, budgets: Sequence[float]) -> pd.DataFrame:
    """For each network and budget, the share of all images that are right and not fooled within it."""
    records = []
    for network, group in networks(strongest(untargeted(rows))):
        for eps in budgets:
            share = share_over_seeds(group, robust_chances(group, eps))
            about = {"eps": eps, "images": per_seed(len(group), group)}
            records.append(network | about | as_columns("robust_accuracy", share) | loose_column(group))
    return pd.DataFrame(records)
