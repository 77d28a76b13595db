"""Accuracy against budget, from the distance of each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter
from numpy.typing import ArrayLike

from advdim.bounds.budget import BARELY, LEVELS, chances_at, interval, within
from advdim.plots import style
from advdim.settings.typed import show_budget

ACROSS = {
    "l2": "Budget: L2 norm of the change",
    "linf": "Budget: L-infinity, in levels of 255",
    "l1": "Budget: L1 norm of the change",
    "l0": "Budget: values changed (L0)",
}
POINTS = 300  # on a curve: about one for each four pixels of a figure
REACH = 0.97  # the axis runs to this quantile of the distances, so that one outlier cannot squeeze the rest
LINEAR_SPREAD = 25  # a curve whose median is a smaller part of a linear axis than 1 in this hugs its left end
MOST_BANDS = 5  # more hide each other


@dataclass(frozen=True)
class Curve:
    distances: ArrayLike  # (N,) or (N, calls): 0 for an image that is wrong already, inf if never fooled
    label: str = ""
    certified: bool = False  # they are certified radii, and the line is dashed
    only_at_budgets: bool = False  # they decide nothing between the budgets, so no line is drawn
    images: int | None = None  # for the band, where several distances are of one image
    color: Any = None
    ceiling: float | None = None  # the largest radius that the draws could certify, where the line ends

    @property
    def values(self) -> np.ndarray:
        return np.asarray(self.distances, dtype=float)

    def at(self, budgets: Sequence[float] | np.ndarray) -> np.ndarray:
        """(3, budgets): the accuracy, and the two ends of its 95% interval."""
        values = self.values
        shares = np.array([chances_at(values, budget).mean() for budget in budgets])
        count = self.images or len(values)
        return np.array([shares, *interval(shares * count, count)])


def budget_grid(curves: Sequence[Curve], budgets: Sequence[float] = ()) -> np.ndarray:
    """Evenly spaced from 0 where that shows every curve, and by equal ratios where it does not."""
    drawn = [curve.values for curve in curves if not curve.only_at_budgets]
    known = [part for values in drawn if len(part := values[np.isfinite(values) & (values > BARELY)])]
    ceilings = [curve.ceiling for curve in curves if curve.ceiling]
    end = 1.15 * max([*(np.quantile(part, REACH) for part in known), *budgets, *ceilings], default=1.0)
    if not known or end < LINEAR_SPREAD * min(np.median(part) for part in known):
        return np.linspace(0, end, POINTS)
    start = min([*(np.quantile(part, 1 - REACH) for part in known), *filter(None, budgets)])
    return np.geomspace(start / 2, 1.3 * end, POINTS)


def _rule(axes: Axes, place: float, words: str) -> None:
    axes.axvline(place, color="0.5", linewidth=0.7, linestyle=":")
    look: dict[str, Any] = {"rotation": 90, "ha": "right", "va": "top", "size": 7, "color": "0.35"}
    axes.text(place, 0.96, words, transform=axes.get_xaxis_transform(), **look)


def draw_accuracy(
    axes: Axes, curves: Sequence[Curve], norm: str, grid: np.ndarray, budgets: Sequence[float] = ()
) -> None:
    unit = LEVELS if norm == "linf" else 1
    for index, curve in enumerate(curves):
        color, label = style.color(index) if curve.color is None else curve.color, curve.label or None
        if not curve.only_at_budgets:
            share, low, high = np.where(within(curve.ceiling or np.inf, grid), np.nan, curve.at(grid))
            stroke = "--" if curve.certified else style.stroke(index // len(style.PALETTE))
            axes.plot(unit * grid, share, color=color, linestyle=stroke, label=label, drawstyle="steps-post")
            if len(curves) <= MOST_BANDS:
                axes.fill_between(unit * grid, low, high, color=color, alpha=0.15, linewidth=0, step="post")
        marks = np.array([0.0] * curve.only_at_budgets + list(budgets))
        share, low, high = curve.at(marks)
        if curve.only_at_budgets:
            bars = [share - low, high - share]
            axes.errorbar(unit * marks, share, bars, color=color, fmt="o", label=label, clip_on=False)
        elif len(marks):
            axes.plot(unit * marks, share, "o", color=color)
        if curve.ceiling:
            _rule(axes, unit * curve.ceiling, f"ceiling of the draws: {curve.ceiling:.3g}")
    for budget in budgets:
        _rule(axes, unit * budget, show_budget(budget))
    if grid[0]:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlim=(unit * grid[0], unit * grid[-1]), ylim=(-0.01, 1.01))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def accuracy_figure(
    curves: Sequence[Curve],
    norm: str,
    *,
    budgets: Sequence[float] = (),
    up: str = "Accuracy",
    ax: Axes | None = None,
) -> Figure:
    """The curves with their 95% bands, and a mark at each of `budgets`. It draws on `ax`, if given."""
    with style.applied():
        axes = ax or style.panels(height=3.2 + style.LEGEND_LINE * (len(curves) > 1) * len(curves))[1][0]
        draw_accuracy(axes, curves, norm, budget_grid(curves, budgets), budgets)
        axes.set(xlabel=ACROSS[norm], ylabel=up)
        figure = axes.figure.figure  # the whole one, where the axes lie in a subfigure
        if any(curve.label for curve in curves):
            (ax or figure).legend(loc="best" if ax else "outside upper center")
    return figure
