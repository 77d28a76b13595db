"""The section on accuracy against budget."""

from collections.abc import Sequence
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from advdim.analysis import curves
from advdim.analysis.budgets import budget_table, least_distances
from advdim.analysis.seeds import seed_count
from advdim.plots import style
from advdim.plots.accuracy import ACROSS, Curve, accuracy_figure, budget_grid, draw_accuracy
from advdim.report import formats
from advdim.report.blocks import Cell, Plot, Section, Table
from advdim.settings.typed import NORM_NAMES, show_budget

IN_ONE_PANEL = 6  # curves; more get a panel for each resolution


def kind(rows: pd.DataFrame) -> str:
    return "Robust accuracy" if rows["label"].notna().all() else "The share of predictions that hold"


def named_budgets(settings: dict) -> dict[str, float]:
    """Those of --eps, by the way that they are written."""
    return {show_budget(eps): eps for eps in settings.get("eps") or ()}


def with_budgets(table: pd.DataFrame, rows: pd.DataFrame, budgets: dict[str, float]) -> pd.DataFrame:
    """A `table` of networks, with robust accuracy and its interval under the name of each budget."""
    for name, eps in budgets.items():
        shares = budget_table(rows, [eps]).drop(columns=["eps", "images"])
        table = table.merge(shares.rename(columns=lambda c, name=name: c.replace("robust_accuracy", name)))
    return table


def budget_columns(budgets: dict[str, float], norm: str) -> dict[str, Cell]:
    return {f"At {NORM_NAMES[norm]} {name}": formats.interval(name, ".1%") for name in budgets}


def _figure(rows: pd.DataFrame, norm: str, budgets: Sequence[float]) -> Figure:
    varied = [name for name in curves.NETWORK if rows[name].nunique() > 1]
    names, groups = style.distinct(rows["model"]), list(curves.networks(rows))
    up = "Accuracy" if rows["label"].notna().all() else "Predictions that hold"

    def title(network: dict, keys: list[str]) -> str:
        words = network | {"model": names[network["model"]], "resolution": f"{network['resolution']} px"}
        return ", ".join(words[key] for key in keys)

    def curve(group: pd.DataFrame, label: str, color: object = None) -> Curve:
        return Curve(least_distances(group), label, images=group["file"].nunique(), color=color)

    repeated = rows.groupby(["model", "regime"])["resolution"].nunique().max() > 1
    if len(groups) <= IN_ONE_PANEL or not repeated or varied == ["resolution"]:
        colors = style.ramp(len(groups)) if varied == ["resolution"] else [None] * len(groups)
        drawn = [curve(g, title(n, varied), color) for (n, g), color in zip(groups, colors, strict=True)]
        return accuracy_figure(drawn, norm, budgets=budgets, up=up)

    inner = "regime" if "regime" in varied else "model"
    outer = [name for name in varied if name != inner]
    series, panels = list(rows[inner].unique()), dict[str, list[Curve]]()
    for network, group in sorted(
        groups, key=lambda g: (list(names).index(g[0]["model"]) * ("model" in outer), g[0]["resolution"])
    ):
        color = style.color(series.index(network[inner]))
        panels.setdefault(title(network, outer), []).append(curve(group, title(network, [inner]), color))
    rungs = rows["resolution"].nunique()
    columns = rungs if rungs <= style.MOST_COLUMNS and "model" in outer else 2
    figure, axes = style.panels(
        len(panels), columns=columns, height=style.row_height(columns), extra=0.6, sharey=True
    )
    grid = budget_grid([one for drawn in panels.values() for one in drawn], budgets)
    for panel, (heading, drawn) in zip(axes, panels.items(), strict=True):
        draw_accuracy(panel, drawn, norm, grid, budgets)
        panel.set_title(heading)
    style.finish_panels(figure, ACROSS[norm], up)
    return figure


def section(rows: pd.DataFrame, table: pd.DataFrame, settings: dict, *, folded: bool) -> Section:
    """`rows` are untargeted, and `table` has a row for each network. `folded` if another table tells it."""
    norm, asked = settings["norm"], named_budgets(settings)
    budgets, labelled = asked or curves.BUDGETS[norm], rows["label"].notna().all()
    caption = (
        "The share of all photos that are classified correctly and that no change within the budget was "
        "found to fool. It starts at the accuracy on clean photos."
        if labelled
        else "The share of all photos whose prediction no change within the budget was found to alter."
    )
    caption += " A better attack can only lower it. Bands, where drawn, are exact 95% intervals"
    caption += " for the choice of photos, around the mean of the seeds." if seed_count(rows) > 1 else "."
    shares = with_budgets(table[[*curves.NETWORK, "images", "accuracy", "at_chance"]], rows, budgets)
    columns = formats.network_columns(shares) | {"Photos": formats.text("images")}
    columns |= {"Clean": formats.accuracy()} if labelled else {}
    columns |= budget_columns(asked, norm) or {name: formats.percent(name) for name in budgets}
    words = f"{kind(rows)} at {'' if asked else 'customary '}{NORM_NAMES[norm]} budgets, over all photos"
    words += ", with 95% intervals." if asked else ": at most this much."
    blocks: list[str | Table | Plot] = [
        Plot("accuracy", caption, partial(_figure, rows, norm, list(asked.values()))),
        Table("robust_accuracy", words, shares, columns, folded or len(shares) > 2 * IN_ONE_PANEL),
    ]
    if norm != "linf" and table["dimension"].nunique() > 1:
        blocks.append(f"One {NORM_NAMES[norm]} budget is a smaller change to each pixel of a larger image.")
    return Section("Accuracy against budget", blocks)
