"""Robust accuracy at a budget, and changes in the units of an image file, as functions of the rows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from advdim.analysis.curves import network_table, networks, untargeted
from advdim.analysis.seeds import as_columns, per_seed, quantile_over_seeds, share_over_seeds
from advdim.bounds.budget import LEVELS, within


def least_distances(rows: pd.DataFrame) -> pd.Series:
    """The smallest change that any attack found, so that a weak method cannot hide what a gate found."""
    return np.fmin(rows["distance"], rows.get("distance_default", np.nan))


def sizes(rows: pd.DataFrame, norm: str, column: str = "distance") -> pd.Series:
    """Distances in levels of 255: for L2 the root mean square over the pixels. L0 stays a count."""
    if norm == "l0":
        return rows[column]
    return LEVELS * rows[column] / (np.sqrt(rows["dimension"]) if norm == "l2" else 1)


def size_table(rows: pd.DataFrame, norm: str) -> pd.DataFrame:
    """`network_table`, with the `sizes` that fool 90% of the attacked images and half of all images."""
    table, rows = network_table(rows), untargeted(rows).assign(distance=least_distances)
    sized = networks(rows.assign(size=sizes(rows, norm)))
    medians = [quantile_over_seeds(group, "size", 0.5).value for _, group in sized]
    return table.assign(size90=sizes(table, norm, "distance90"), median_size=medians)


def budget_table(rows: pd.DataFrame, budgets: Sequence[float]) -> pd.DataFrame:
    """For each network and budget, the share of all images that are right and not fooled within it."""
    records = []
    for network, group in networks(untargeted(rows)):
        for eps in budgets:
            share = share_over_seeds(group, ~within(least_distances(group), eps))
            about = {"eps": eps, "images": per_seed(len(group), group)}
            records.append(network | about | as_columns("robust_accuracy", share))
    return pd.DataFrame(records)
