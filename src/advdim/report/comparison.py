"""The report that compares runs image by image."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from advdim.analysis.comparison import paired_ratios, paired_rows
from advdim.errors import InputError
from advdim.report import style
from advdim.report.blocks import Plot, Report, Section, Table
from advdim.report.formats import distance, interval, percent, text
from advdim.study.run import Run

SERIES = ["run", "network_first", "network_second", "resolution"]


def compare_runs(runs: list[Run]) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """The summary and the rows of a comparison of each run with the first."""
    for run in runs:
        if run.summary["kind"] not in ("measure", "study") or "samples" not in run.tables:
            raise InputError(f"{run.folder} has no rows of a measure or study run to compare.")
        if run.summary["settings"]["norm"] != runs[0].summary["settings"]["norm"]:
            raise InputError(f"{run.folder} and {runs[0].folder} were attacked in different norms.")
    parts = [paired_rows(runs[0].samples, run.samples).assign(run=str(run.folder)) for run in runs[1:]]
    for run, part in zip(runs[1:], parts, strict=True):
        if not len(part):
            raise InputError(
                f"{run.folder} and {runs[0].folder} share no correctly classified image at one resolution."
            )
    summary = {
        "kind": "comparison",
        "runs": [str(run.folder) for run in runs],
        "same_data": len({run.summary["data"]["fingerprint"] for run in runs}) == 1,
    }
    return summary, {"pairs": pd.concat(parts, ignore_index=True)}


def scatter_figure(pairs: pd.DataFrame) -> Figure:
    figure, (axes,) = style.panels(height=4.5)
    grid, groups = (
        style.log_grid([*pairs["mse_first"], *pairs["mse_second"]]),
        list(pairs.groupby(["run", "resolution"])),
    )
    for index, ((run, resolution), rows) in enumerate(groups):
        points = [np.minimum(rows[name], grid[-1]) for name in ("mse_first", "mse_second")]
        axes.scatter(
            points[0],
            points[1],
            s=8,
            alpha=0.6,
            color=style.color(index),
            linewidths=0,
            rasterized=True,
            label=f"{style.literal(run)}, {resolution} px",
        )
    axes.plot(grid, grid, color="0.5", linewidth=0.7)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="MSE in the first run",
        ylabel="MSE in the other run",
        aspect="equal",
    )
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def report(run: Run) -> Report:
    pairs, first = run.tables["pairs"], run.summary["runs"][0]
    table = pd.DataFrame(
        dict(zip(SERIES, key, strict=True)) | paired_ratios(rows, "mse_first", "mse_second")
        for key, rows in pairs.groupby(SERIES, sort=False)
    )
    weaker, stronger = int((table["typical_high"] < 1).sum()), int((table["typical_low"] > 1).sum())
    answer = (
        f"Against {first}, the typical image is clearly easier to fool in {weaker} of {len(table)} "
        f"comparisons, and clearly harder in {stronger}."
    )
    columns = {
        "Run": text("run"),
        "Network": text("network_second"),
        "Against": text("network_first"),
        "px": text("resolution"),
    }
    columns |= {"Images": text("pairs"), "First MSE90": distance("first"), "MSE90": distance("second")}
    ratios = {
        "MSE90 ratio": interval("ratio", ".2f"),
        "Typical ratio": interval("typical", ".2f"),
        "Weaker on": percent("smaller"),
    }
    caption = (
        "On the images that both classify correctly. A ratio under 1 means weaker than the first run; "
        "intervals are 95%, paired by image."
    )
    blocks: list[str | Table | Plot] = [
        Table("comparison", caption, table, columns | ratios),
        Plot(
            "comparison",
            "A point for each image; below the line it became easier to fool. Failures are drawn at the "
            "edge.",
            partial(scatter_figure, pairs),
        ),
        Table(
            "images",
            "The images, those that weakened most first.",
            pairs.iloc[(pairs["mse_second"] / pairs["mse_first"]).to_numpy().argsort()],
            {
                "Run": text("run"),
                "File": text("file"),
                "px": text("resolution"),
                "First MSE": distance("mse_first"),
                "MSE": distance("mse_second"),
            },
            folded=True,
        ),
    ]
    if not run.summary["same_data"]:
        blocks.insert(
            0,
            "The runs' data fingerprints differ. Images were matched by name: check that the names mean "
            "the same photos.",
        )
    terminal = Table("", "", table, {"Run": text("run"), "px": text("resolution")} | ratios)
    return Report(
        "Comparison",
        answer,
        [Section("Image by image", blocks)],
        {"results": table.to_dict("records")},
        terminal,
    )
