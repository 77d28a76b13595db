"""The section that asks why resolution hurts, and claims no more than its intervals allow."""

import math
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from advdim.analysis import curves
from advdim.analysis.bootstrap import Resampling
from advdim.analysis.loose import is_loose, loose_column, marked
from advdim.analysis.regimes import exponent_change
from advdim.analysis.scaling import exponents
from advdim.analysis.seeds import as_columns, resampled_over_seeds, seed_count
from advdim.bounds.quantile import Estimate
from advdim.plots import style
from advdim.report import formats
from advdim.report.blocks import Block, Plot, Section, Table
from advdim.report.formats import accuracy, distance_interval, interval, percent, text, with_mark
from advdim.report.scaling import EXPONENT, plot_series
from advdim.report.seeds import coverage
from advdim.runs.run import Run

TITLES = {
    "standard": "As measured",
    "freedom": "Coarse attacker",
    "information": "No new detail",
    "linear": "Linear classifier",
    "null": "Null case",
    "downsampling": "Downsampling defense",
}
# What each control does, and what it means if the fall in MSE90 is weaker there, or is not.
READINGS = {
    "freedom": (
        "The attacker may only use perturbations upsampled from {lowest} px.",
        "the attacker's added directions account for at least part of the fall",
        "the networks grow more fragile even along the directions that the lowest resolution has",
    ),
    "information": (
        "Each network is trained and tested on the {lowest} px images, upsampled.",
        "the detail in larger images accounts for at least part of the fall",
        "the fall needs no new information in the images",
    ),
    "linear": (
        "A linear classifier is fitted at each resolution, and its distances are exact.",
        "the fall is larger for these networks than for a linear model of the same data, so dimension "
        "alone does not force it",
        "the fall is not peculiar to deep networks",
    ),
}
NULL_TOLERANCE = 0.05


def series_of(run: Run) -> pd.DataFrame:
    """The controls' rows, each completed by the lowest resolution, where it is the standard network."""
    rows, controls = curves.untargeted(run.samples), run.tables["controls"]
    backbone = run.summary["explained"]
    standard = rows[(rows["model"] == backbone) & (rows["regime"] == "standard")]
    lowest = standard[standard["resolution"] == min(run.summary["data"]["resolutions"])]
    shared = [lowest.assign(regime=name) for name in controls["regime"].unique() if name != "linear"]
    if seed_count(rows) > 1:  # the linear classifier has no training noise, and stands for every seed
        linear = controls["regime"] == "linear"
        shared += [controls[linear].assign(seed=seed) for seed in rows["seed"].unique()]
        controls = controls[~linear]
    return pd.concat([standard, *shared, controls], ignore_index=True)


def exponent_table(rows: pd.DataFrame) -> pd.DataFrame:
    resampling, rows = Resampling(rows["file"]), curves.above_chance(rows)
    series = {name: rows[rows["regime"] == name] for name in TITLES}
    series = {name: one for name, one in series.items() if one["dimension"].nunique() > 1}

    def difference(name: str) -> Estimate:
        if "standard" not in series:
            return Estimate(math.nan, -math.inf, math.inf)
        both = rows[rows["regime"].isin([name, "standard"])]
        return resampled_over_seeds(both, partial(exponent_change, resampling, name, "standard"))

    return pd.DataFrame(
        {"control": name, "title": TITLES[name]}
        | as_columns("exponent", resampled_over_seeds(one, partial(exponents, resampling=resampling)))
        | as_columns("difference", difference(name))
        | loose_column(one)
        | {"difference_loose": is_loose(rows[rows["regime"].isin([name, "standard"])])}
        for name, one in series.items()
    )


def reading(row: dict[str, Any], lowest: int, falls: bool) -> str:
    name, shown = row["control"], EXPONENT(row)
    if name == "standard":
        return f"As measured, the exponent is {shown}" + (
            "." if falls else ", so there is no clear fall to explain."
        )
    if name == "downsampling":
        return (
            f"Downsampling defense. The {lowest} px network behind an area downsampling, on the real "
            f"photos, has the exponent {shown}. The table shows what it costs in accuracy."
        )
    if name == "null":
        sound = abs(row["exponent"]) <= NULL_TOLERANCE
        verdict = "as it must be" if sound else "where it should be 0: treat these results with caution"
        exponent = marked(f"{row['exponent']:z.3f}", row["loose"])
        return (
            "Null case. That network on its own images, with each pixel repeated, has the exponent "
            f"{exponent}, {verdict}."
        )
    setup, weaker, persists = READINGS[name]
    words = f"{row['title']}. {setup.format(lowest=lowest)} The exponent is {shown}."
    if not falls or math.isnan(row["exponent"]):
        return words
    meanings = [weaker] * (row["difference_low"] > 0) + [persists] * (row["exponent_high"] < 0)
    if not meanings:
        return f"{words} The interval tells it apart neither from 0 nor from the measured exponent."
    return f"{words} This suggests that {'; and also that '.join(meanings)}."


def figure_of(table: pd.DataFrame, slopes: pd.DataFrame) -> Figure:
    figure, (left, right) = style.panels(2, height=3.2)
    for place, row in enumerate(slopes.to_dict("records")):
        series, shade = (
            table[table["regime"] == row["control"]].sort_values("dimension"),
            style.color(place - 2 * (place == 0)),
        )
        plot_series(
            left, series, series[["mse90", "mse90_low", "mse90_high"]], False, color=shade, marker="o"
        )
        right.plot(row["exponent"], place, "o", color=shade)
        if math.isfinite(row["exponent_high"] - row["exponent_low"]):
            right.hlines(place, row["exponent_low"], row["exponent_high"], color=shade)
    rungs = table[table["regime"] != "null"]
    style.dimension_axis(left, dict(zip(rungs["resolution"], rungs["dimension"], strict=True)))
    style.log_values(left, "MSE90")
    for level in (0, -1):
        right.axvline(level, color="0.5", linewidth=0.7, linestyle=":")
    right.locator_params("x", nbins=4)
    right.set_yticks(range(len(slopes)), list(map(marked, slopes["title"], slopes["loose"])))
    right.set(xlabel="Exponent (0: constant MSE)", ylim=(len(slopes) - 0.5, -0.5))
    return figure


def section(run: Run) -> tuple[Section, pd.DataFrame]:
    rows = series_of(run)
    table, slopes = curves.network_table(rows), exponent_table(rows)
    if not len(slopes):
        return Section(
            "Why does resolution matter?", ["The controls failed, or were at chance accuracy."]
        ), slopes
    records, lowest = slopes.to_dict("records"), int(rows["resolution"].min())
    falls = any(row["control"] == "standard" and row["exponent_high"] < 0 for row in records)
    table = table.assign(
        title=table["regime"].map(TITLES), place=table["regime"].map(list(TITLES).index)
    ).sort_values(["place", "resolution"])
    blocks: list[Block] = [
        Plot(
            "controls",
            with_mark(
                "MSE90 under each control, and its exponent with a 95% interval paired by image.",
                table,
                ["title", "resolution"],
            ),
            partial(figure_of, table[~table["at_chance"]], slopes),
        ),
        *(reading(row, lowest, falls) for row in records),
        coverage(rows),
        Table(
            "control_exponents",
            "Each control's exponent, and how it differs from the measured one.",
            slopes,
            {
                "Control": text("title"),
                "Exponent": EXPONENT,
                "Difference": formats.figure(interval("difference", ".2f"), "difference_loose"),
            },
        ),
        Table(
            "controls",
            "Accuracy and MSE90 under each control.",
            table.drop(columns="place"),
            {
                "Control": text("title"),
                "px": text("resolution"),
                "Accuracy": accuracy(),
                "Fooled": formats.figure(percent("success")),
                "MSE90": formats.figure(distance_interval("mse90")),
            },
        ),
    ]
    return Section("Why does resolution matter?", blocks), slopes
