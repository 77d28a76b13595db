"""Numbers as people read them, and tables as CSV and LaTeX."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from advdim.analysis.curves import NETWORK
from advdim.analysis.loose import is_loose, marked
from advdim.bounds.quantile import LOOSE, show
from advdim.report.blocks import Cell, Table
from advdim.storage import as_csv_text

BEST = "★"
SIZE_NAMES = {  # of analysis.budgets.sizes
    "l2": "Change in levels (RMS)",
    "linf": "Change in levels",
    "l1": "Change in levels (sum)",
    "l0": "Values changed",
}
UNITS = {"resolution": "{} px", "k": "k = {}"}  # of the columns whose bare value would say nothing


def number(value: float, spec: str = ".3g") -> str:
    if pd.isna(value):
        return "n/a"
    return ("∞" if value > 0 else "-∞") if math.isinf(value) else format(value, "z" + spec)


def rounded(value: float, digits: int = 2) -> str:
    """Without an exponent, and with every digit before the point."""
    if value >= 10**digits:
        return f"{value:.0f}"
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def listing(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def network_name(network: dict) -> str:
    regime = "" if network["regime"] == "standard" else f" ({network['regime']})"
    return f"{network['model']}{regime}"


def size(column: str) -> Cell:
    return lambda row: rounded(row[column], 3) if math.isfinite(row[column]) else show(row[column])


def text(column: str) -> Cell:
    return lambda row: str(row[column])


def fixed(column: str, spec: str = ".3g") -> Cell:
    return lambda row: number(row[column], spec)


def percent(column: str) -> Cell:
    return fixed(column, ".1%")


def accuracy(ending: str = "") -> Cell:
    """With a mark on a network at chance. `ending` follows the names of both columns."""
    return lambda row: percent(f"accuracy{ending}")(row) + " (chance)" * (row[f"at_chance{ending}"] is True)


def distance(column: str) -> Cell:
    return lambda row: show(row[column])


def interval(column: str, spec: str = ".2e", value: Callable[[float], str] | None = None) -> Cell:
    """A value with the interval in its `_low` and `_high` columns."""

    def cell(row: dict) -> str:
        shown = value(row[column]) if value else number(row[column], spec)
        if not math.isfinite(row[column]):
            return shown
        if row[f"{column}_low"] == -math.inf and row[f"{column}_high"] == math.inf:
            return f"{shown} (no interval)"
        return f"{shown} ({number(row[f'{column}_low'], spec)} to {number(row[f'{column}_high'], spec)})"

    return cell


def distance_interval(column: str) -> Cell:
    return interval(column, value=show)


def figure(cell: Cell, flag: str = "loose") -> Cell:
    """A cell that rests on an attack. It is marked in the rows whose column `flag` is true."""
    return lambda row: marked(cell(row), row[flag] is True)


def figures(columns: dict[str, Cell]) -> dict[str, Cell]:
    return {heading: figure(cell) for heading, cell in columns.items()}


def with_mark(caption: str, rows: pd.DataFrame, by: Sequence[str] = NETWORK) -> str:
    """The caption of a plot of `rows`. If only some are loose, it names them by the columns `by`."""
    if not is_loose(rows):
        return caption
    groups = {key: is_loose(own) for key, own in rows.groupby(list(by), sort=False)}
    if all(groups.values()):
        return f"{caption} All of it may be too favorable to the model{LOOSE}."

    def name(key: tuple) -> str:
        parts = (part for part in zip(by, key, strict=True) if rows[part[0]].nunique() > 1)
        return ", ".join(UNITS.get(column, "{}").format(value) for column, value in parts)

    names = "; ".join(name(key) + LOOSE for key, loose in groups.items() if loose)
    return f"{caption} These may look more robust than they are: {names}."


def network_columns(table: pd.DataFrame) -> dict[str, Cell]:
    """Model and regime only where they vary, and the resolution where there is one."""
    varied = {name.title(): text(name) for name in ("model", "regime") if table[name].nunique() > 1}
    return varied | ({"px": text("resolution")} if "resolution" in table else {})


def network_title(network: dict, settings: dict) -> str:
    """Of an entry in the summary's `networks`."""
    seed = f", seed {network['seed']}" if settings.get("seeds", 1) > 1 else ""
    return f"{network['model']}, {network['regime']}, {network['resolution']} px{seed}"


def to_csv(table: Table) -> str:
    data = table.data.copy()
    for name in data.select_dtypes(exclude=["number", "bool"]):
        data[name] = data[name].map(lambda value: as_csv_text(value) if isinstance(value, str) else value)
    return data.to_csv(index=False, lineterminator="\n")
