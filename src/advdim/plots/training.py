"""The figures of hardening: what robustness costs, and the course of training."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from advdim.plots import style

MARKERS = "osD^vP*"  # of the models; a line's color is its budget's


def trade_figure(
    names: Sequence[str], clean: Sequence[float], robust: Mapping[str, Sequence[float]]
) -> Figure:
    """A point for each model, on a line for each budget of the attack."""
    figure, (axes,) = style.panels(height=3.4)
    for place, (budget, shares) in enumerate(robust.items()):
        axes.plot(clean, shares, color=style.color(place), label=f"attacked at {budget}")
        for point in zip(clean, shares, MARKERS, strict=False):
            axes.plot(*point, color=style.color(place), clip_on=False)
    for name, marker in zip(names, MARKERS, strict=False):
        axes.plot([], [], marker, color="0.3", label=name)
    axes.set(xlabel="Clean accuracy", ylabel="Robust accuracy", ylim=(-0.02, 1.02))
    axes.set_xlim(max(0, min(clean) - 0.03), min(1.005, max(clean) + 0.03))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right upper")
    return figure


def loss_figure(losses: Mapping[str, Sequence[float]]) -> Figure:
    """The stages one after another."""
    figure, (axes,) = style.panels(height=2.6)
    done = 0
    for place, (name, values) in enumerate(losses.items()):
        axes.plot(done + 1 + np.arange(len(values)), values, "o-", color=style.color(place), label=name)
        done += len(values)
    axes.set(xlabel="Epoch", ylabel="Training loss", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=min(3, len(losses)))
    return figure
