"""The look that all figures share: small, plain, and legible in print and to color-blind readers."""

import io
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from advdim.plots import borrowed

RC: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "0.92",
    "axes.axisbelow": True,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # TrueType, since publishers refuse the default Type 3
}
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
STROKES = (("-", "o"), ("--", "s"), ("-.", "^"), (":", "D"))
MOST_COLUMNS = 4  # of panels; more are too narrow to read
LEGEND_LINE = 0.17  # inches
LEGEND_LETTERS = 100  # that fit across a figure


class ShownFigure(Figure):
    """A notebook shows it, though pyplot does not know it."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=110)
        return picture.getvalue()


def applied() -> AbstractContextManager[None]:
    return matplotlib.style.context(["default", RC])


def panels(
    count: int = 1, *, columns: int = 2, height: float = 3.0, extra: float = 0.0, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """`height` is a row's, and `extra` is room for a legend, both in inches."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    if lent := borrowed.lent():
        return borrowed.panels_in(lent, count, rows, columns)
    figure = ShownFigure((7.2 if columns > 1 else 6.0, height * rows + extra), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def row_height(columns: int) -> float:
    """In inches, so that a panel stays about as high as it is wide once there are many."""
    return 2.6 if columns <= 2 else 1.8


def finish_panels(figure: Figure, across: str, up: str) -> None:
    """One label for each axis, and one legend, for panels that share them."""
    lines = {
        name: line
        for axes in figure.axes
        for line, name in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    columns = max(1, LEGEND_LETTERS // (8 + max(map(len, lines), default=0)))  # 8 for the line and the gap
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=columns)
    figure.supxlabel(across, fontsize=RC["font.size"])
    figure.supylabel(up, fontsize=RC["font.size"])


def color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def stroke(index: int) -> str:
    return STROKES[index % len(STROKES)][0]


def ramp(count: int) -> list[Any]:
    """Colors for an ordered quantity."""
    return list(colormaps["viridis"](np.linspace(0, 0.85, count)))


def literal(name: object, longest: int = 40) -> str:
    """A user's text, safe from mathtext and from the legend's rule that hides a leading underscore."""
    shown = str(name) if len(str(name)) <= longest else "…" + str(name)[1 - longest :]
    return (" " if shown.startswith("_") else "") + shown.replace("$", r"\$")


def distinct(names: Iterable[str], longest: int = 40) -> dict[str, str]:
    """`literal` for each of `names`. Those that would look alike when cut get their place as a number."""
    shown = {name: literal(name, longest) for name in names}
    counts = Counter(shown.values())
    return {
        name: f"{cut} #{place}" if counts[cut] > 1 else cut
        for place, (name, cut) in enumerate(shown.items(), 1)
    }


def log_grid(values: Iterable[float]) -> np.ndarray:
    """Points that span the finite, positive `values`."""
    known = np.fromiter(values, float)
    known = known[np.isfinite(known) & (known > 0)]
    low, high = (np.quantile(known, 0.01), known.max()) if len(known) else (1e-8, 1e-2)
    return np.geomspace(low / 2, high * 2, 400)


def rate_axes(axes: Axes, grid: np.ndarray, across: str, up: str, mark: float | None = None) -> None:
    axes.set(xscale="log", xlabel=across, ylabel=up, xlim=(grid[0], grid[-1]), ylim=(-0.01, 1.01))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_minor_formatter(NullFormatter())
    if mark:
        axes.axhline(mark, color="0.5", linewidth=0.7, linestyle=":")


def dimension_axis(axes: Axes, dimensions: dict[int, int]) -> None:
    """A log axis of dimension, labelled by resolution. `dimensions` maps the second to the first."""
    axes.set(xscale="log", xlabel="Resolution in px, and dimension n")
    axes.set_xticks(list(dimensions.values()), [f"{r}\n{n:,}" for r, n in dimensions.items()])
    axes.set_xticks([], minor=True)
    axes.tick_params("x", labelsize=7)


def log_values(axes: Axes, label: str) -> None:
    """A log axis that stays readable over less than a decade."""
    axes.set(yscale="log", ylabel=label)
    low, high = axes.get_ylim()
    if high < 30 * low:
        axes.yaxis.set_major_locator(
            LogLocator(subs=(1, 2, 5) if high > 5 * low else (1, 1.5, 2, 3, 4, 5, 7))
        )
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:.3g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
