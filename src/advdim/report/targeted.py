"""The report's section on targeted attacks."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from advdim.analysis import curves, targeted
from advdim.analysis.loose import is_loose, loose_column, marked
from advdim.bounds.quantile import show
from advdim.plots import style
from advdim.report import formats
from advdim.report.blocks import Block, Plot, Section, Table
from advdim.report.formats import (
    distance,
    distance_interval,
    figures,
    fixed,
    interval,
    network_columns,
    percent,
    text,
    with_mark,
)

LABELLED = 12  # classes up to which a legend or the cells of a heat map are written out
CASES = {
    "average": "The mean of the targets' curves.",
    "worst": "The lowest of the targets' curves at each MSE.",
}


def bundle_figure(best: pd.DataFrame, names: Sequence[str]) -> Figure:
    groups, targets = list(curves.networks(best)), sorted(best["target"].dropna().unique())
    figure, axes = style.panels(len(groups), height=2.7, sharey=True)
    grid, lines = style.log_grid(targeted.pools(best)["mse"]), {}
    shades = colormaps["turbo"](np.linspace(0, 1, len(targets)))
    for panel, (network, rows) in zip(axes, groups, strict=True):
        for target, share in targeted.target_curves(rows, grid).items():
            place = targets.index(target)
            shade = style.color(place) if len(targets) <= len(style.PALETTE) else shades[place]
            (lines[target],) = panel.plot(grid, share, color=shade, linewidth=1, drawstyle="steps-post")
        style.rate_axes(panel, grid, "MSE", "Success toward the target", curves.RATE)
        panel.set_title(marked(f"{network['resolution']} px", is_loose(targeted.targeted(rows))))
    if len(targets) <= LABELLED:
        figure.legend(
            lines.values(), [style.literal(names[t], 20) for t in lines], loc="outside lower center", ncols=3
        )
    return figure


def draw_case(axes: Axes, best: pd.DataFrame, overhead: pd.DataFrame, case: str) -> None:
    grid, groups = style.log_grid(targeted.pools(best)["mse"]), list(curves.networks(best))
    crossing = overhead[overhead["case"] == case].set_index(curves.NETWORK)["t"]
    for (network, rows), shade in zip(groups, style.ramp(len(groups)), strict=True):
        label = f"{network['resolution']} px: MSE90 {show(crossing[tuple(network.values())])}"
        axes.plot(
            grid,
            targeted.case_curve(rows, grid, case),
            color=shade,
            label=marked(label, is_loose(targeted.targeted(rows))),
            drawstyle="steps-post",
        )
    style.rate_axes(axes, grid, "MSE", f"Targeted success, {case} case", curves.RATE)


def case_figure(best: pd.DataFrame, overhead: pd.DataFrame, case: str) -> Figure:
    figure, (axes,) = style.panels()
    draw_case(axes, best, overhead, case)
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def heat_figure(pairs: pd.DataFrame, names: Sequence[str]) -> Figure:
    figure, axes = style.panels(2, height=3.5)
    counts = pairs.pivot(index="source", columns="target", values="count")
    for panel, column in zip(axes, ("mse90", "asr"), strict=True):
        cells = pairs.pivot(index="source", columns="target", values=column).to_numpy(float)
        known = cells[np.isfinite(cells) & (cells > 0)]
        scale = (
            LogNorm(*((known.min(), known.max() * 1.001) if len(known) else (1e-8, 1)))
            if column == "mse90"
            else Normalize(0, 1)
        )
        image = panel.imshow(
            np.ma.masked_invalid(cells), norm=scale, cmap="viridis", aspect="auto", interpolation="nearest"
        )
        figure.colorbar(image, shrink=0.8)
        title = "MSE90" if column == "mse90" else f"Success at MSE {pairs['budget'].iloc[0]:.1e}"
        panel.set(title=marked(title, is_loose(pairs)), xlabel="Target", ylabel="Source")
        panel.grid(False)
        for setter, classes, turn in (
            (panel.set_xticks, counts.columns, 90),
            (panel.set_yticks, counts.index, 0),
        ):
            shown = range(0, len(classes), math.ceil(len(classes) / 30))
            setter(
                shown,
                [style.literal(names[classes[i]], 18) for i in shown],
                rotation=turn,
                fontsize=8 if len(classes) <= LABELLED else 5,
            )
        for (row, place), count in (
            np.ndenumerate(counts.to_numpy(float)) if max(counts.shape) <= LABELLED else ()
        ):
            if count > 0:
                value = cells[row, place]
                dark = np.isfinite(value) and scale(value) < 0.55
                panel.text(
                    place,
                    row,
                    f"{count:.0f}",
                    ha="center",
                    va="center",
                    fontsize=7,
                    color="white" if dark else "black",
                )
    return figure


def _by_class(rows: pd.DataFrame, overhead: pd.DataFrame, names: Sequence[str]) -> list[pd.DataFrame]:
    """The tables of risks, of targets and of pairs. Each network is read at its average T."""
    average = overhead[overhead["case"] == "average"].set_index(curves.NETWORK)["t"]
    per_target, per_pair, risks = [], [], []
    for network, group in curves.networks(rows):
        if (budget := average.get(tuple(network.values()))) is None:
            continue
        budget = budget if math.isfinite(budget) else float(style.log_grid(group["mse"])[-1])
        about = network | {"budget": budget}
        per_target.append(targeted.target_table(group, budget).assign(**about))
        per_pair.append(targeted.pair_table(group, budget).assign(**about))
        risks.append(about | {"risk": per_target[-1]["risk"].mean()} | loose_column(per_target[-1]))
    targets, pairs = (pd.concat(parts, ignore_index=True) for parts in (per_target, per_pair))
    targets["target_name"] = [names[i] for i in targets["target"]]
    for side in ("source", "target"):
        pairs[f"{side}_name"] = [names[i] for i in pairs[side]]
    return [pd.DataFrame(risks), targets, pairs]


def _overhead_table(overhead: pd.DataFrame) -> Table:
    columns = network_columns(overhead) | {
        "Case": text("case"),
        "U": formats.figure(distance_interval("u"), "u_loose"),
        "T": formats.figure(distance_interval("t"), "t_loose"),
    }
    columns |= figures({"T - U": interval("gap"), "T / U": interval("ratio", ".2f")})
    networks = overhead.drop_duplicates(["model", "regime"]).to_dict("records")
    caption = (
        f"Untargeted (U) and targeted (T) MSE90 of {formats.listing(map(formats.network_name, networks))}, "
        "with 95% bootstrap intervals paired by image. The average case is where the mean of the targets' "
        "curves reaches 90%; the worst case is the hardest target, which small pools make look harder than "
        "it is."
    )
    return Table("overhead", caption, overhead, columns)


def _plots(
    best: pd.DataFrame, overhead: pd.DataFrame, pairs: pd.DataFrame, names: Sequence[str]
) -> list[Plot]:
    aimed = targeted.targeted(best)
    words = "Success toward each target, among images neither labelled nor predicted as it."
    plots = [Plot("targets", with_mark(words, aimed), partial(bundle_figure, best, names))]
    for case, words in CASES.items():
        plots.append(
            Plot(f"targets_{case}", with_mark(words, aimed), partial(case_figure, best, overhead, case))
        )
    for network, own in curves.networks(pairs.merge(best[curves.NETWORK].drop_duplicates())):
        words = (
            f"Source by target at {network['resolution']} px. Numbers count the images in a cell; a blank "
            "cell has none, or did not reach 90%."
        )
        plots.append(
            Plot(f"pairs_{network['resolution']}", with_mark(words, own), partial(heat_figure, own, names))
        )
    return plots


def _folded_tables(risks: pd.DataFrame, targets: pd.DataFrame, pairs: pd.DataFrame) -> list[Table]:
    lead, at = network_columns(risks), {"At MSE": fixed("budget", ".2e")}
    risk = figures({"Risk": percent("risk")})
    outcomes = at | figures({"ASR": percent("asr")}) | risk
    of_target = {"Target": text("target_name"), "Pool": text("pool")}
    of_pair = {"Source": text("source_name"), "Target": text("target_name"), "Pool": text("count")}
    of_target |= figures({"MSE90": distance_interval("mse90")})
    of_pair |= figures({"MSE90": distance("mse90")})
    folded = partial(Table, folded=True)
    return [
        folded(
            "targeted_risk",
            "Targeted risk, averaged over sources and targets with equal weight.",
            risks,
            lead | at | risk,
        ),
        folded(
            "targets", "Each target's pool, MSE90, success and risk.", targets, lead | of_target | outcomes
        ),
        folded(
            "pairs",
            "Each source and target. The risk also counts images already predicted as the target.",
            pairs,
            lead | of_pair | outcomes,
        ),
    ]


def sentence(overhead: pd.DataFrame, leader: pd.DataFrame) -> str:
    """For the top of the page, on the one network in `leader`."""
    own = overhead[overhead["case"] == "average"].merge(leader[curves.NETWORK])
    if len(own) != 1 or not math.isfinite(own["ratio"].iloc[0]):
        return ""
    ratio = formats.figure(interval("ratio", ".1f"))(own.to_dict("records")[0])
    where = f"At {own['resolution'].iloc[0]} px"
    return f"{where}, forcing a chosen class takes {ratio} times the MSE of forcing any error."


def section(rows: pd.DataFrame, best: pd.DataFrame, names: Sequence[str]) -> tuple[Section, pd.DataFrame]:
    """`best` holds the rows of the most robust networks. Also returns the overhead table."""
    overhead = targeted.overhead_table(rows)
    risks, targets, pairs = _by_class(rows, overhead, names)
    best = best.merge(overhead[curves.NETWORK].drop_duplicates())
    plots = _plots(best, overhead, pairs, names) if len(best) else []
    blocks: list[Block] = [
        _overhead_table(overhead),
        *plots,
        *_folded_tables(risks, targets, pairs),
    ]
    return Section("Targeted attacks", blocks), overhead
