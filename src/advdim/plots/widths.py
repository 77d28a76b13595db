"""The shape of a set that holds a class."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advdim.plots import style


def widths_figure(widths: np.ndarray, ax: Axes | None = None) -> Figure:
    with style.applied():
        axes = ax or style.panels()[1][0]
        axes.loglog(np.arange(1, len(widths) + 1), np.sort(widths)[::-1], color=style.color(0))
        axes.set(xlabel="Axis, the widest first", ylabel="Width, for pixels in [0,1]")
    return axes.figure.figure
