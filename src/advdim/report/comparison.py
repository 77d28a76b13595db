"""The report that compares runs image by image."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from advdim.analysis import curves
from advdim.analysis.comparison import both_right, paired_results, paired_rows
from advdim.analysis.loose import is_loose, loose_column, marked
from advdim.errors import InputError
from advdim.plots import style
from advdim.report import formats
from advdim.report.blocks import Block, Cell, Plot, Report, Section, Table
from advdim.report.formats import accuracy, distance, figures, interval, percent, text, with_mark
from advdim.runs import pairing
from advdim.runs.run import Run

NAMES = {"Run": "run", "Network": "network_second", "Against": "network_first", "px": "resolution"}
SERIES = list(NAMES.values())
SIDES_LOOSE = ("loose_first", "loose_second")
DIFFER = {"attack": "attacks differ", "photos": "photos differ", "preprocessing": "preprocessing differs"}


def compare_runs(runs: list[Run]) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """The summary and the rows of a comparison of each run with the first."""
    first, norm = runs[0], runs[0].summary.get("settings", {}).get("norm")
    for run in runs:
        pairing.check_comparable(run)
        if run.summary["settings"]["norm"] != norm:
            raise InputError(f"The attacks differ: {run.folder} and {first.folder} are in different norms.")
    parts, differences = [], {}
    for run in runs[1:]:
        sides = pairing.identified(first, run)
        differences[str(run.folder)] = pairing.differences(first, run)
        if not sides[0]["photo"].isin(sides[1]["photo"]).any():  # such as the same photos, saved again
            sides = (sides[0].assign(photo=sides[0]["file"]), sides[1].assign(photo=sides[1]["file"]))
            differences[str(run.folder)]["photos"] = "no file is the same, so they were matched by name"
        pairs = paired_rows(*sides)
        if not len(pairs):
            raise InputError(f"{run.folder} and {first.folder} share no photo at one resolution.")
        for side, rows in zip(("first", "second"), sides, strict=True):
            pairs = pairs.merge(_own_figures(rows, side, "mse90" if norm == "l2" else "distance90"))
        parts.append(pairs.assign(run=str(run.folder)))
    summary = {
        "kind": "comparison",
        "runs": [str(run.folder) for run in runs],
        "norm": norm,
        "same_data": not any("photos" in found for found in differences.values()),
        "differences": differences,
    }
    return summary, {"pairs": pd.concat(parts, ignore_index=True)}


def _own_figures(rows: pd.DataFrame, side: str, figure: str) -> pd.DataFrame:
    """What a run's own report gives for each network, on all of its photos."""
    table = curves.network_table(rows)
    return pd.DataFrame(
        {
            f"network_{side}": table["model"] + ", " + table["regime"],
            "resolution": table["resolution"],
            f"own_{side}": table[figure],
            f"at_chance_{side}": table["at_chance"],
        }
    )


def scatter_figure(pairs: pd.DataFrame) -> Figure:
    figure, (axes,) = style.panels(height=4.5)
    grid, groups = (
        style.log_grid([*pairs["mse_first"], *pairs["mse_second"]]),
        list(pairs.groupby(SERIES)),
    )
    several = len(groups) > pairs.groupby(["run", "resolution"]).ngroups
    for index, ((run, network, against, resolution), rows) in enumerate(groups):
        name = f"{style.literal(network)} against {style.literal(against)}" if several else style.literal(run)
        points = [np.minimum(rows[side], grid[-1]) for side in ("mse_first", "mse_second")]
        axes.scatter(
            points[0],
            points[1],
            s=8,
            alpha=0.6,
            color=style.color(index),
            linewidths=0,
            rasterized=True,
            label=marked(f"{name}, {resolution} px", is_loose(rows)),
        )
    axes.plot(grid, grid, color="0.5", linewidth=0.7)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="MSE in the first run",
        ylabel="MSE in the other run",
        aspect="equal",
    )
    figure.legend(loc="outside lower center", ncols=1 if several else 2)
    return figure


def _results(pairs: pd.DataFrame, column: str) -> pd.DataFrame:
    own = [f"{name}_{side}" for name in ("own", "at_chance") for side in ("first", "second")]
    return pd.DataFrame(
        dict(zip(SERIES, key, strict=True))
        | paired_results(rows, column)
        | rows[own].to_dict("records")[0]
        | {flag: bool(rows[flag].any()) for flag in SIDES_LOOSE}
        | loose_column(rows)
        for key, rows in pairs.groupby(SERIES, sort=False)
    )


def _answer(table: pd.DataFrame, first: str, differences: dict[str, dict[str, str]]) -> str:
    sentences, labelled = [], table.dropna(subset="accuracy_change")
    if len(labelled) == 1:
        row = labelled.iloc[0].to_dict()
        sentences.append(
            f"Accuracy is {row['accuracy_second']:.1%}, against {row['accuracy_first']:.1%} in {first}."
        )
    elif len(labelled):
        lower, higher = (
            (labelled["accuracy_change_high"] < 0).sum(),
            (labelled["accuracy_change_low"] > 0).sum(),
        )
        sentences.append(
            f"Accuracy is clearly lower than in {first} in {lower} of {len(labelled)} comparisons, and "
            f"clearly higher in {higher}."
        )
    for run, found in differences.items():
        sentences += [f"In {run}, the {DIFFER[aspect]} ({words})." for aspect, words in found.items()]
    other_attack = table["run"].isin([run for run, found in differences.items() if "attack" in found])
    guessing = table["at_chance_first"] | table["at_chance_second"]
    if other_attack.any():
        sentences.append("Under another attack, a ratio compares the attacks as much as the models.")
    if guessing.any():
        sentences.append("Where a network is at chance accuracy, a ratio says nothing of robustness.")
    if len(fair := table[~other_attack & ~guessing]):
        words = (
            f"Against {first}, the typical image is clearly easier to fool in "
            f"{(fair['typical_high'] < 1).sum()} of {len(fair)} comparisons, and clearly harder in "
            f"{(fair['typical_low'] > 1).sum()}"
        )
        sentences.append(marked(words, is_loose(fair)) + ".")
    sentences.append("Ratios count only the photos that both models get right, unlike each run's own figure.")
    return " ".join(sentences)


def _against(cell: Callable[[str], Cell]) -> Cell:
    return lambda row: f"{cell('_second')(row)} against {cell('_first')(row)}"


def _distance(column: str, side: str) -> Cell:
    return formats.figure(distance(column), f"loose{side}")


def report(run: Run) -> Report:
    summary, pairs = run.summary, run.tables["pairs"]
    differences = summary["differences"]
    column, figure = ("mse", "MSE90") if summary["norm"] == "l2" else ("distance", "Distance at 90%")
    table, right = _results(pairs, column), both_right(pairs)

    names = {heading: text(name) for heading, name in NAMES.items()}
    accuracies = {"Accuracy": _against(accuracy)}
    own = {f"Own {figure}": _against(lambda side: _distance(f"own{side}", side))}
    ratios = figures(
        {f"{figure} ratio": interval("ratio", ".2f"), "Typical ratio": interval("typical", ".2f")}
    )
    shared = {"Photos": text("photos"), "Change": interval("accuracy_change", ".1%")}
    paired = {"Photos": text("pairs"), figure: _against(lambda side: _distance(side[1:], side))}
    blocks: list[Block] = [
        Table(
            "accuracy",
            "Accuracy on the photos that both runs have, and the figure in each run's own report.",
            table,
            names | accuracies | shared | own,
        ),
        Table(
            "comparison",
            "On the images that both classify correctly. A ratio under 1 means weaker than the first run; "
            "intervals are 95%, paired by image.",
            table,
            names | paired | ratios | figures({"Weaker on": percent("smaller")}),
        ),
        *(_images(right) if len(right) else []),
    ]
    # The terminal is narrow, so it names a network only where that tells rows apart.
    telling = {h: text(name) for h, name in NAMES.items() if h in ("Run", "px") or table[name].nunique() > 1}
    terminal = Table("", "", table, telling | accuracies | own | ratios)
    answer = _answer(table, summary["runs"][0], differences)
    sections = [Section("Image by image", blocks)]
    return Report("Comparison", answer, sections, {"results": table.to_dict("records")}, terminal)


def _images(pairs: pd.DataFrame) -> list[Plot | Table]:
    columns = {"Run": text("run"), "Network": text("network_second"), "File": text("file")}
    columns |= {"px": text("resolution"), "First MSE": _distance("mse_first", "_first")}
    columns |= {"MSE": _distance("mse_second", "_second")}
    pairs = pairs.assign(loose=pairs["loose_first"] | pairs["loose_second"])
    caption = (
        "A point for each image; below the line it became easier to fool. Failures are drawn at the edge."
    )
    return [
        Plot("comparison", with_mark(caption, pairs, SERIES), partial(scatter_figure, pairs)),
        Table(
            "images",
            "The images, those that weakened most first.",
            pairs.iloc[(pairs["mse_second"] / pairs["mse_first"]).to_numpy().argsort()],
            columns,
            folded=True,
        ),
    ]
