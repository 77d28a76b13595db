"""The figures of the reproduction's page."""

from pathlib import Path

import pandas as pd
import published
from matplotlib.figure import Figure

from advdim.analysis import curves, targeted
from advdim.plots import style
from advdim.report import paper
from advdim.report.scaling import plot_series
from advdim.runs.run import Run

DPI = 130


def scaling_figure(rows: pd.DataFrame) -> Figure:
    """Ours beside the paper's: a panel for MobileNet's regimes, and one for the other backbones."""
    table = curves.network_table(rows).sort_values("resolution", kind="stable")
    panels = list(table.groupby(table["model"] != "mobilenet"))
    figure, axes = style.panels(len(panels), height=3.8, sharey=True)
    for panel, (_, own) in zip(axes, panels, strict=True):
        for index, (key, series) in enumerate(own.groupby(["model", "regime"], sort=False)):
            look = {"color": style.color(index), "marker": "o", "label": ", ".join(key)}
            plot_series(panel, series, series[["mse90", "mse90_low", "mse90_high"]], True, **look)
            dimensions = {r: 3 * r**2 for r in published.RESOLUTIONS}
            panel.plot(dimensions.values(), published.MSE90[key], ":", color=look["color"])
        panel.plot([], [], ":", color="0.3", label="the paper's, on Food-30")
        style.dimension_axis(panel, dimensions)
        style.log_values(panel, "MSE90: the change that fools 90%")
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.28), ncols=3 if len(panels) == 1 else 1)
    return figure


def save_all(rows: pd.DataFrame, aimed: pd.DataFrame, subspaces: Run | None, folder: Path) -> list[str]:
    """Returns the names of those that could be drawn."""
    drawings = {"scaling": lambda: scaling_figure(rows)}
    if len(aimed):
        sets = {"": aimed}
        plots = [*paper.rate_plots(sets), *paper.case_plots(sets, {"": targeted.overhead_table(aimed)})]
        drawings |= {plot.name: plot.draw for plot in plots}
    if subspaces:
        drawings["theory"] = lambda: subspaces.plot(f"theory_{subspaces.samples['resolution'].iloc[0]}")
    folder.mkdir(parents=True, exist_ok=True)
    for name, draw in drawings.items():
        with style.applied():
            draw().savefig(folder / f"reproduction-{name}.png", dpi=DPI)
    return list(drawings)
