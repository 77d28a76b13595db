"""Which classes and which photos are the easiest to fool."""

import numpy as np
import pandas as pd

from advdim.analysis.budgets import right_chances, robust_chances, sizes, strongest
from advdim.analysis.curves import NETWORK, correct, source_class, untargeted

CLASS = [*NETWORK, "class"]
FRAGILE = 10  # photos listed for each network
QUARTILES = {"size25": 0.25, "size50": 0.5, "size75": 0.75}


def _sized(rows: pd.DataFrame, norm: str) -> pd.DataFrame:
    rows = strongest(untargeted(rows))
    return rows.assign(size=sizes(rows, norm), **{"class": source_class})


def class_table(rows: pd.DataFrame, norm: str, budgets: dict[str, float]) -> pd.DataFrame:
    """For each network its classes, the weakest first: by the median of `sizes` over all their photos.

    A wrong answer counts as 0, so a class gains nothing by losing its hard photos. Seeds are pooled.
    `becomes` is the class that most examples are given, and `becomes_share` the share of those.
    """
    rows = _sized(rows, norm)
    right = np.where(rows["label"].notna(), right_chances(rows), np.nan)
    robust = {name: robust_chances(rows, eps) for name, eps in budgets.items()}
    groups = rows.assign(accuracy=right, **robust).groupby(CLASS, sort=False)
    table = groups[["accuracy", *budgets]].mean().assign(photos=groups["file"].nunique())
    for name, share in QUARTILES.items():
        table[name] = groups["size"].quantile(share, interpolation="lower")
    table = table.assign(loose=groups["loose"].any()).reset_index()
    if "fooled_as" in rows:
        turned = correct(rows).dropna(subset="fooled_as").rename(columns={"fooled_as": "becomes"})
        shares = turned.groupby(CLASS)["becomes"].value_counts(normalize=True).rename("becomes_share")
        table = table.merge(shares.reset_index().drop_duplicates(CLASS), how="left")
    order = table.assign(network=table.groupby(NETWORK, sort=False).ngroup())
    return table.loc[order.sort_values(["network", "size50", "size75"]).index].reset_index(drop=True)


def most_fragile(rows: pd.DataFrame, norm: str) -> pd.DataFrame:
    """For each network, the `FRAGILE` photos that it gets right and that the smallest changes fool."""
    rows = correct(_sized(rows, norm))
    rows = rows[rows["distance"] < float("inf")]
    rows = rows.assign(network=rows.groupby(NETWORK, sort=False).ngroup()).sort_values(["network", "size"])
    columns = [
        *CLASS,
        "file",
        "size",
        "distance",
        "loose",
        *rows.columns.intersection(["fooled_as", "example"]),
    ]
    return rows.groupby("network").head(FRAGILE)[columns].reset_index(drop=True)
