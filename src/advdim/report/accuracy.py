"""The section on accuracy against budget."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from advdim.analysis import calls, curves
from advdim.analysis.budgets import budget_table, strongest
from advdim.analysis.loose import is_loose, marked
from advdim.analysis.seeds import seed_count
from advdim.bounds.budget import CUSTOMARY
from advdim.plots import style
from advdim.plots.accuracy import ACROSS, Curve, accuracy_figure, budget_grid, draw_accuracy
from advdim.report import formats
from advdim.report.blocks import Block, Cell, Plot, Section, Table
from advdim.report.challenges import challenged, left_out
from advdim.report.formats import figure, figures, with_mark
from advdim.runs.run import Run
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
        shares = shares.rename(columns={"loose": "robust_accuracy_loose"})
        table = table.merge(shares.rename(columns=lambda c, name=name: c.replace("robust_accuracy", name)))
    return table


def budget_columns(budgets: dict[str, float], norm: str) -> dict[str, Cell]:
    return {
        f"At {NORM_NAMES[norm]} {name}": figure(formats.interval(name, ".1%"), f"{name}_loose")
        for name in budgets
    }


def _figure(rows: pd.DataFrame, norm: str, budgets: Sequence[float]) -> Figure:
    varied = [name for name in curves.NETWORK if rows[name].nunique() > 1]
    names, groups = style.distinct(rows["model"]), list(curves.networks(rows))
    up = "Accuracy" if rows["label"].notna().all() else "Predictions that hold"

    def title(network: dict, keys: list[str]) -> str:
        words = network | {"model": names[network["model"]], "resolution": f"{network['resolution']} px"}
        return ", ".join(words[key] for key in keys)

    def curve(group: pd.DataFrame, label: str, color: object = None) -> Curve:
        return Curve(
            calls.per_call(group),
            marked(label, is_loose(group)).strip(),
            images=group["file"].nunique(),
            color=color,
        )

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


def _table(
    rows: pd.DataFrame, table: pd.DataFrame, norm: str, budgets: dict[str, float], asked: bool
) -> Table:
    shares = with_budgets(table[[*curves.NETWORK, "images", "accuracy", "at_chance"]], rows, budgets)
    shares["loose"] = shares[[f"{name}_loose" for name in budgets]].any(axis=1)
    columns = formats.network_columns(shares) | {"Photos": formats.text("images")}
    columns |= {"Clean": formats.accuracy()} if rows["label"].notna().all() else {}
    if asked:
        columns |= budget_columns(budgets, norm)
    else:
        columns |= figures({name: formats.percent(name) for name in budgets})
    words = f"{kind(rows)} at {'' if asked else 'customary '}{NORM_NAMES[norm]} budgets, over all photos"
    words += ", with 95% intervals." if asked else ": at most this much."
    return Table("robust_accuracy", words, shares, columns, len(shares) > 2 * IN_ONE_PANEL)


def section(run: Run, table: pd.DataFrame, *, folded: bool) -> Section:
    """`table` has a row for each network. `folded` if another table tells it."""
    rows, settings = strongest(curves.untargeted(run.samples)), run.summary["settings"]
    norm, asked = settings["norm"], named_budgets(settings)
    wanted, labelled = asked or CUSTOMARY[norm], rows["label"].notna().all()
    budgets = challenged(run, wanted)
    caption = (
        "The share of all photos that are classified correctly and that no change within the budget was "
        "found to fool. It starts at the accuracy on clean photos."
        if labelled
        else "The share of all photos whose prediction no change within the budget was found to alter."
    )
    caption += " A better attack can only lower it. Bands, where drawn, are exact 95% intervals"
    caption += " for the choice of photos, around the mean of the seeds." if seed_count(rows) > 1 else "."
    if calls.is_random(rows):
        caption += " A random model counts with the chance that one call is right, and not by a vote."
    dots = list(budgets.values()) if asked else []
    blocks: list[Block] = [Plot("accuracy", with_mark(caption, rows), partial(_figure, rows, norm, dots))]
    if budgets:
        shares = _table(rows, table, norm, budgets, bool(asked))
        blocks.append(replace(shares, folded=folded or shares.folded))
    if missing := [name for name in wanted if name not in budgets]:
        blocks.append(left_out(f"{NORM_NAMES[norm]} {formats.listing(missing)}", norm))
    if norm != "linf" and table["dimension"].nunique() > 1:
        blocks.append(f"One {NORM_NAMES[norm]} budget is a smaller change to each pixel of a larger image.")
    return Section("Accuracy against budget", blocks)
