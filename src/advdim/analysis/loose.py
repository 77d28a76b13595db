"""Which figures are loose: a figure is, if any row behind it is.

Each table that is made from rows says so in its own column `loose`, and `marked` is how that is printed.
"""

import pandas as pd

from advdim.bounds.quantile import LOOSE

FLAGS = ["loose", "loose_first", "loose_second"]  # the last two in rows that pair two networks


def is_loose(rows: pd.DataFrame) -> bool:
    return any(rows[flag].any() for flag in FLAGS if flag in rows)


def loose_column(rows: pd.DataFrame) -> dict[str, bool]:
    """For the record of the figures that are made from `rows`."""
    return {"loose": is_loose(rows)}


def marked(words: str, loose: bool) -> str:
    return words + LOOSE if loose else words
