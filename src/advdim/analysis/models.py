"""The models of one run, each against the first, photo by photo."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from advdim.analysis.budgets import robust_chances, sizes, strongest
from advdim.analysis.comparison import paired_results, paired_rows
from advdim.analysis.curves import networks, untargeted
from advdim.analysis.seeds import as_columns, change_over_seeds


def _with_first(rows: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame, pd.DataFrame]]:
    """Models meet at each resolution. Where each was measured at one, its own, they meet whatever it is."""
    first = rows[rows["model"] == rows["model"].iloc[0]]
    own_sizes = (rows.groupby("model")["resolution"].nunique() == 1).all()
    for network, group in networks(rows[rows["model"] != first["model"].iloc[0]]):
        other = first if own_sizes else first[first["resolution"] == network["resolution"]]
        if other["file"].isin(group["file"]).any():
            yield network, other.assign(resolution=network["resolution"]), group


def paired_table(rows: pd.DataFrame, norm: str, budgets: dict[str, float]) -> pd.DataFrame:
    """`typical` is the ratio of the sizes of the changes, on the photos that both models get right.

    `accuracy_change`, and a column for each of `budgets`, are differences over all shared photos.
    """
    rows = strongest(untargeted(rows)).assign(photo=lambda rows: rows["file"])
    records = []
    for network, first, second in _with_first(rows):
        pairs = paired_rows(*(side.assign(distance=sizes(side, norm)) for side in (first, second)))
        record = network | {"against": first["model"].iloc[0]} | paired_results(pairs, "distance")
        for name, eps in budgets.items():
            a, b = (side.assign(robust=robust_chances(side, eps)) for side in (first, second))
            record |= as_columns(f"{name}_change", change_over_seeds(paired_rows(a, b, "robust"), "robust"))
        records.append(record)
    return pd.DataFrame(records)
