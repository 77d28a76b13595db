"""The section on MSE90 against dimension."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advdim.analysis.loose import is_loose, marked
from advdim.bounds.quantile import LEAST_FOR_INTERVAL
from advdim.plots import style
from advdim.report import formats
from advdim.report.blocks import Block, Plot, Section, Table
from advdim.report.formats import interval, network_columns, text, with_mark

EXPONENT = formats.figure(interval("exponent", ".2f"))


def trend(low: float, high: float) -> str:
    if high < 0:
        return "MSE90 falls as dimension grows"
    return "MSE90 rises as dimension grows" if low > 0 else "These images show no clear trend with dimension"


def sentence(scaling: pd.DataFrame) -> str:
    known = scaling.dropna() if len(scaling) else scaling
    if len(known) == len(scaling) == 1:
        (row,) = scaling.to_dict("records")
        exponent = EXPONENT(row)
        return f"{trend(row['exponent_low'], row['exponent_high'])}: the exponent is {exponent}."
    if len(known) and np.isfinite(known["exponent_high"]).any():
        falling = int((known["exponent_high"] < 0).sum())
        series = marked(f"{falling} of {len(scaling)} series", is_loose(scaling))
        return f"MSE90 clearly falls with dimension in {series}."
    return ""


def plot_series(axes: Axes, series: pd.DataFrame, values: pd.DataFrame, bars: bool, **look: Any) -> None:
    """`values` has the columns mse90, mse90_low and mse90_high, in whichever unit is drawn."""
    values = values.where(np.isfinite(values) & (values > 0))
    axes.plot(series["dimension"], values["mse90"], **look)
    if bars:
        axes.vlines(
            series["dimension"],
            values["mse90_low"],
            values["mse90_high"].fillna(values["mse90"]),
            color=look["color"],
            linewidth=0.8,
        )
        unbounded = values["mse90_high"].isna()
        axes.plot(series["dimension"][unbounded], values["mse90"][unbounded] * 1.1, "2", color=look["color"])


def scaling_figure(table: pd.DataFrame) -> Figure:
    figure, (left, right) = style.panels(2, height=3.0 + 0.06 * table.groupby(["model", "regime"]).ngroups)
    models, regimes = list(table["model"].unique()), list(table["regime"].unique())
    names = style.distinct(models, 28)
    series = list(table.groupby(["model", "regime"], sort=False))
    for index, ((model, regime), rows) in enumerate(series):
        stroke, marker = style.STROKES[regimes.index(regime) % len(style.STROKES)]
        shade = style.color(models.index(model) if len(models) > 1 else index)
        look = {"color": shade, "linestyle": stroke, "marker": marker}
        mse = rows[["mse90", "mse90_low", "mse90_high"]]
        name = marked(f"{names[model]}, {regime}", is_loose(rows))
        plot_series(left, rows, mse, len(series) <= 4, label=name, **look)
        plot_series(right, rows, mse.mul(rows["dimension"], axis=0) ** 0.5, len(series) <= 4, **look)
    for axes, label in ((left, "MSE90"), (right, "L2 radius at 90%")):
        style.dimension_axis(axes, dict(zip(table["resolution"], table["dimension"], strict=True)))
        style.log_values(axes, label)
    figure.legend(loc="outside lower center", ncols=min(4, max(len(models), len(regimes))))
    return figure


def sections(table: pd.DataFrame, scaling: pd.DataFrame) -> list[Section]:
    if not len(scaling):
        return []
    bars = "exact 95% intervals"
    covered = "The interval covers the choice of images, and not that of the training seed."
    if table["seeds"].max() > 1:
        bars = "95% intervals that include training noise"
        covered = "It is the mean of the seeds' slopes, and the interval includes training noise."
    columns = (network_columns(scaling) or {"Model": text("model")}) | {"Exponent": EXPONENT}
    caption = (
        "Slope of ln MSE90 on ln n, with a 95% bootstrap interval paired by image. At -1 the L2 radius "
        f"is constant, and at 0 the MSE is. {covered}"
    )
    blocks: list[Block] = [*filter(None, [sentence(scaling)])]
    sound = table[~table["at_chance"]]
    if np.isfinite(sound["mse90"]).any():
        words = (
            f"MSE90, and the same distance as an L2 radius. Bars, where drawn, are {bars}; an upper end "
            f"needs {LEAST_FOR_INTERVAL} attacked images."
        )
        blocks.append(Plot("scaling", with_mark(words, sound), lambda: scaling_figure(sound)))
    return [Section("Scaling with dimension", [*blocks, Table("scaling", caption, scaling, columns)])]
