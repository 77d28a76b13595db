"""The section on attack success and risk against MSE, for every network."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advdim.analysis import calls, curves
from advdim.analysis.loose import is_loose, marked
from advdim.analysis.seeds import each_seed, per_seed, quantile_over_seeds, seed_count
from advdim.bounds.quantile import show
from advdim.plots import style
from advdim.report.blocks import Block, Plot, Section
from advdim.report.formats import with_mark
from advdim.settings.typed import NORM_NAMES


def _draw(
    axes: Axes, rows: pd.DataFrame, column: str, grid: np.ndarray, color: Any, label: str, *, risk: bool
) -> None:
    def share_in(part: pd.DataFrame) -> np.ndarray:
        values = calls.per_call(part, column).ravel() if risk else part[column]
        return curves.share_within(values, grid)

    share = share_in(rows)
    axes.plot(grid, share, color=color, label=label, drawstyle="steps-post")
    band = curves.share_band(share, per_seed(len(rows), rows))
    axes.fill_between(grid, *band, color=color, alpha=0.15, linewidth=0, step="post")
    for part in each_seed(rows) if seed_count(rows) > 1 else ():
        axes.plot(grid, share_in(part), color=color, linewidth=0.4, drawstyle="steps-post")


def rate_figure(rows: pd.DataFrame, risk: bool, column: str = "mse", across: str = "MSE") -> Figure:
    """A panel for each model and regime, with a curve for each resolution; one panel if none has several."""
    series, resolutions = rows.groupby(["model", "regime"], sort=False), sorted(rows["resolution"].unique())
    ladder, names = series["resolution"].nunique().max() > 1, style.distinct(rows["model"], 32)
    models, regimes, count = len(names), rows["regime"].nunique(), series.ngroups if ladder else 1
    columns = min(regimes, style.MOST_COLUMNS) if models > 1 and regimes > 1 else 2
    height = style.row_height(columns if count > 1 else 1)
    figure, axes = style.panels(count, columns=columns, height=height, extra=0.6, sharey=True)
    grid, ramp = (
        style.log_grid(rows[column]),
        dict(zip(resolutions, style.ramp(len(resolutions)), strict=True)),
    )
    for index, ((model, regime), own) in enumerate(series):
        name = ", ".join([names[model]] * (models > 1) + [regime] * (regimes > 1))
        panel = axes[index if ladder else 0]
        panel.set_title(marked(name, is_loose(own)) if count > 1 else "")
        for resolution, group in own.groupby("resolution"):
            counted = group if risk else curves.correct(group)
            label = f"{resolution} px" if ladder or not name else name
            if count == 1 and not risk and column == "mse":
                label += f": MSE90 {show(quantile_over_seeds(counted, column, curves.RATE).value)}"
            label = marked(label, is_loose(group))
            color = ramp[resolution] if ladder else style.color(index)
            _draw(panel, counted, column, grid, color, label, risk=risk)
        style.rate_axes(panel, grid, "", "", None if risk else curves.RATE)
    style.finish_panels(figure, across, "Risk" if risk else "Attack success rate")
    return figure


def section(rows: pd.DataFrame, statements: list[str], norm: str) -> Section:
    """`rows` are untargeted. The `statements` give the answer in the field's units."""
    bands = "Bands are exact 95% intervals."
    if seed_count(rows) > 1:
        bands = "Thin lines are the seeds. Bands are 95% intervals of their mean, for the choice of images."
    blocks: list[Block] = [
        " ".join(
            [
                *filter(None, statements),
                "MSE is the mean squared change of pixels in [0,1], and MSE90 the least that fools 90%. Its "
                "square root times 255 is the change in levels.",
            ]
        )
    ]
    if norm != "l2":
        name = f"{NORM_NAMES[norm]} distance"
        blocks += [
            f"The attack minimized the {name}. MSE values describe those examples, and are not the least "
            "possible.",
            Plot(
                "distance",
                with_mark(f"Attack success rate against the {name}.", rows),
                partial(rate_figure, rows, False, "distance", name),
            ),
        ]
    caption = f"Attack success rate: the share of correctly classified images fooled within each MSE. {bands}"
    blocks.append(Plot("asr", with_mark(caption, rows), partial(rate_figure, rows, False)))
    if rows["label"].notna().all():
        caption = f"Risk: the share of all images that are misclassified or fooled within each MSE. {bands}"
        blocks.append(Plot("risk", with_mark(caption, rows), partial(rate_figure, rows, True)))
    return Section("Success and risk", blocks)
