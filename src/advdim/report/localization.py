"""Localization, separation and the bounds: a report of their own, and a section of a study's."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from advdim import bounds
from advdim.analysis import curves
from advdim.analysis.loose import is_loose, marked
from advdim.bounds.quantile import quantile
from advdim.plots import style
from advdim.report import account, formats
from advdim.report.blocks import Block, Cell, Plot, Report, Section, Table
from advdim.report.formats import distance, fixed, percent, text, with_mark
from advdim.runs.run import Run


def estimates(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each class and for the whole set at each resolution, with the subsamples averaged."""
    real = rows[rows["kind"] != "noise"].groupby(
        ["resolution", "dimension", "kind", "label", "samples"], sort=False
    )
    table = real.agg(
        rate=("rate", "mean"),
        spread=("rate", "std"),
        coverage=("coverage", "mean"),
        originals=("originals", "mean"),
    ).reset_index()
    whole = table[table["kind"] == "whole"].set_index("resolution")["rate"]
    table["relative"] = (table["rate"] - table["resolution"].map(whole)).where(table["kind"] == "class")
    table["samples_per_dimension"] = table["samples"] / table["dimension"]
    if len(noise := rows[rows["kind"] == "noise"]):
        table = table.merge(
            noise[["resolution", "samples", "rate"]].rename(columns={"rate": "noise_rate"}), how="left"
        )
        table["inflation"] = [
            bounds.sampling_inflation(n, d) for n, d in zip(table["samples"], table["dimension"], strict=True)
        ]
    return table.assign(label=table["label"].where(table["kind"] == "class", "Whole set"))


def paper_table(table: pd.DataFrame) -> Table:
    """The classes are ranked at the top resolution, so that each row follows one class."""
    wide = table.pivot_table("rate", ["kind", "label"], "resolution")
    rows = {}
    if "class" in wide.index:
        classes = wide.loc["class"].sort_values(wide.columns[-1], ascending=False)
        for title, place in (
            ("Least volume", 0),
            ("Median volume", len(classes) // 2),
            ("Greatest volume", -1),
        ):
            rows[f"{title}: {classes.index[place]}"] = classes.iloc[place]
        rows["Mean of the classes"] = classes.mean()
    if "whole" in wide.index:
        rows["Whole set"] = wide.loc["whole"].iloc[0]
    if len(rows) > 4:
        rows["Relative localization"] = rows["Mean of the classes"] - rows["Whole set"]
    if "noise_rate" in table:
        controls = table[table["kind"] == table["kind"].iloc[0]].groupby("resolution")
        names = {
            "noise_rate": "Uniform noise (true value 0)",
            "samples_per_dimension": "N/n",
            "coverage": "Held-out coverage",
        }
        rows |= {title: controls[column].mean() for column, title in names.items()}
    data = pd.DataFrame(rows).T.rename(columns=lambda r: f"{r} px").rename_axis("set").reset_index()
    estimator = "the PCA box" if "noise_rate" in table else "the conformal ellipsoid"
    caption = (
        f"The rate λ, by {estimator}: a set of volume exp(-λn) holds the class. "
        "Relative localization is the classes' mean less the whole set's."
    )
    return Table(
        "localization",
        caption,
        data,
        {"": text("set")} | {name: fixed(name, ".3f") for name in data.columns[1:]},
    )


def rate_figure(table: pd.DataFrame) -> Figure:
    figure, (axes,) = style.panels()
    classes = list(table[table["kind"] == "class"].groupby("label"))
    few = len(classes) <= 6
    for index, (label, rows) in enumerate(classes):
        name = style.literal(label, 20) if few else "Each class" if index == 0 else None
        axes.plot(
            rows["dimension"],
            rows["rate"],
            "o-",
            color=style.color(index) if few else "0.7",
            linewidth=1,
            label=name,
        )
    if len(whole := table[table["kind"] == "whole"]):
        axes.plot(whole["dimension"], whole["rate"], "s-", color="black", label="Whole set")
    if "noise_rate" in table:
        noise = table.groupby("dimension")["noise_rate"].first()
        axes.plot(noise.index, noise, "x--", color="0.4", label="Uniform noise")
    style.dimension_axis(axes, dict(zip(table["resolution"], table["dimension"], strict=True)))
    axes.set_ylabel("Localization rate λ")
    figure.legend(loc="outside right center")
    return figure


def rate_blocks(rows: pd.DataFrame, table: pd.DataFrame) -> list[Block]:
    boxed = rows["method"].iloc[0] == "pca-box"
    columns: dict[str, Cell] = {
        "Set": text("label"),
        "px": text("resolution"),
        "λ": fixed("rate", ".3f"),
        "Relative": fixed("relative", ".3f"),
    }
    columns |= {"Photos": fixed("originals", ".0f"), "Coverage": percent("coverage")}
    if boxed:
        columns |= {
            "N": text("samples"),
            "N/n": fixed("samples_per_dimension"),
            "λ of noise": fixed("noise_rate", ".3f"),
        }
        columns |= {"Sampling adds": fixed("inflation", ".3f"), "Spread": fixed("spread", ".3f")}
    words = (
        "These are the paper's bounding boxes along principal axes, around augmented images. They are "
        "descriptive only: λ rises as N/n falls and with near-duplicates, a rotated box inflates even the "
        "cube, and a box that holds few held-out photos says little about the class. The spread of "
        "subsamples does not measure that bias."
        if boxed
        else "Each set is an ellipsoid in the DCT basis, fitted on some photos and sized on others, so "
        "that it holds at "
        f"least {rows['coverage'].min():.0%} of new photos in expectation. The class may be more "
        "localized than this shows."
    )
    return [
        words,
        paper_table(table),
        Plot("localization", "Localization against dimension.", partial(rate_figure, table)),
        Table("localization_by_class", "Every estimate.", table, columns, folded=True),
    ]


def separation_table(rows: pd.DataFrame, leaders: pd.DataFrame | None = None) -> Table:
    records = []
    for (resolution, n), group in rows.groupby(["resolution", "dimension"]):
        stable = group["stable_radius"][group["stable_radius"] > 0]
        records.append(
            {
                "resolution": resolution,
                "least_distance": group["distance"].min(),
                "median_distance": group["distance"].median(),
                "allowed_mse90": quantile(group["distance"] / 2, curves.RATE).value ** 2 / n,
                "neighbor_accuracy": len(stable) / len(group),
                "neighbor_mse90": quantile(stable, curves.RATE).value ** 2 / n,
            }
        )
    table = pd.DataFrame(records)
    columns = {
        "px": text("resolution"),
        "Least distance": fixed("least_distance"),
        "Median distance": fixed("median_distance"),
    }
    columns |= {
        "The data allow MSE90 of at least": distance("allowed_mse90"),
        "1-NN accuracy": percent("neighbor_accuracy"),
        "1-NN MSE90, at least": distance("neighbor_mse90"),
    }
    if leaders is not None:
        table = table.merge(leaders[["resolution", "mse90", "loose"]])
        columns["Network's MSE90"] = formats.figure(distance("mse90"))
    caption = (
        "Separation: the L2 distance to the nearest image of another class. A classifier that knew these "
        "photos could be stable within half of it, which gives the MSE90 that the data allow. 1-NN is a "
        "nearest-neighbor classifier that has not seen the image; its figure is a proven lower bound."
    )
    return Table("separation", caption, table, columns)


def bounds_figure(best: pd.DataFrame, rates: pd.Series) -> Figure:
    figure, (axes,) = style.panels()
    grid, groups = np.geomspace(style.log_grid(best["mse"])[0], 10, 800), list(curves.networks(best))
    for (network, rows), shade in zip(groups, style.ramp(len(groups)), strict=True):
        n, resolution = rows["dimension"].iloc[0], network["resolution"]
        label = marked(f"{resolution} px", is_loose(rows))
        axes.plot(grid, curves.share_within(rows["mse"], grid), color=shade, label=label)
        axes.plot(grid, bounds.shafahi(grid, n).probability, "--", color=shade, linewidth=1)
        if resolution in rates:
            axes.plot(grid, bounds.localized(grid, n, rates[resolution]).probability, ":", color=shade)
    for stroke, name in (("-", "Measured"), ("--", "Bound, uniform class"), (":", "Bound, at measured λ")):
        axes.plot([], [], stroke, color="0.3", label=name)
    style.rate_axes(axes, grid, "MSE", "Risk")
    figure.legend(loc="outside right center")
    return figure


def study_section(run: Run, best: pd.DataFrame, leaders: pd.DataFrame) -> Section:
    blocks: list[Block] = []
    rates = pd.Series(dtype=float)
    if "localization" in run.tables:
        table = estimates(run.tables["localization"])
        blocks += rate_blocks(run.tables["localization"], table)
        rates = table[table["kind"] == table["kind"].iloc[0]].groupby("resolution")["rate"].mean()
    else:
        blocks.append("There are too few photos to estimate localization.")
    blocks.append(separation_table(run.tables["separation"], leaders))

    records, volume = [], 1 / len(run.summary["data"]["classes"])
    for row in leaders[np.isfinite(leaders["mse90"])].to_dict("records"):
        mse, n, rate = row["mse90"], row["dimension"], rates.get(row["resolution"])
        records.append(
            {
                "resolution": row["resolution"],
                "mse90": mse,
                "uniform": str(bounds.shafahi(mse, n)),
                "localized": "n/a" if rate is None else str(bounds.localized(mse, n, rate)),
                "needed": np.nan if rate is None else bounds.localized_mse(curves.RATE, n, rate),
                "overhead": bounds.targeted_mse(mse, n, volume) / mse,
                "pal_rate": bounds.pal_rate(mse),
                "loose": row["loose"],
            }
        )
    columns = {
        "px": text("resolution"),
        "MSE90": formats.figure(distance("mse90")),
        "Bound, uniform class": formats.figure(text("uniform")),
        "Bound at λ": formats.figure(text("localized")),
    }
    columns |= {
        "MSE for 90% at λ": fixed("needed"),
        "Theorem 1's T / U": formats.figure(fixed("overhead")),
        "λ that Pal requires": formats.figure(fixed("pal_rate")),
    }
    caption = (
        "The concentration bounds at the measured MSE90. Each is 1 - exp(z). A volume only bounds the "
        "density from below, so the bound at λ is the most that the theory could give. Theorem 1 takes "
        "equal decision regions."
    )
    blocks.append(
        Plot(
            "bounds",
            with_mark(
                "Measured risk, beside the risk that concentration would force on a class that filled the "
                "cube, and at most forces at the measured λ.",
                best,
            ),
            partial(bounds_figure, best, rates),
        )
    )
    blocks += [Table("bounds", caption, pd.DataFrame(records), columns)] if records else []
    return Section("Localization and bounds", blocks)


def report(run: Run) -> Report:
    closing = [account.data(run), account.method(run)]
    if "localization" not in run.tables:
        return Report(
            "Localization", "Nothing was estimated, because the jobs failed.", account.failures(run) + closing
        )
    rows = run.tables["localization"]
    table = estimates(rows)
    leading = table[table["kind"] == table["kind"].iloc[0]].groupby("resolution")[["rate", "coverage"]].mean()
    top, bottom = leading.iloc[-1], leading.iloc[0]
    what = "the average class" if table["kind"].iloc[0] == "class" else "the collection"
    answer = (
        f"At {top.name} px, {what} fits in a set of volume exp(-λn) with λ = {top['rate']:.2f}, which holds "
        f"{top['coverage']:.0%} of new photos."
    )
    answer += f" At {bottom.name} px, λ is {bottom['rate']:.2f}." * (len(leading) > 1)
    sections = [*account.failures(run), Section("Localization", rate_blocks(rows, table))]
    results = {"results": table.to_dict("records")}
    if "separation" in run.tables:
        separation = separation_table(run.tables["separation"])
        sections.append(Section("Separation", [separation]))
        results["separation"] = separation.data.to_dict("records")
    return Report("Localization", answer, sections + closing, results, paper_table(table))
