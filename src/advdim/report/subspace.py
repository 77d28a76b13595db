"""The report of a subspace run."""

import math
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from advdim import bounds
from advdim.analysis import curves, viability
from advdim.analysis.loose import is_loose, loose_column, marked
from advdim.analysis.targeted import pools
from advdim.bounds.quantile import quantile
from advdim.plots import style
from advdim.report import account, formats
from advdim.report.blocks import Cell, Plot, Report, Section, Table
from advdim.report.checks import checks
from advdim.report.formats import figures, fixed, interval, number, percent, text, with_mark
from advdim.runs.run import Run

MULTIPLES = (3, 10, 30)  # of the radius in the whole space: the budgets shown unless one is given
THEORY = {
    "linearized": ("Linearized prediction", "-"),
    "linear": ("Lower bound, if linear", "--"),
    "lipschitz": ("Lower bound, Lipschitz (estimate)", "-."),
    "almost_affine": ("Lower bound, almost affine (estimate)", ":"),
    "convex": ("Upper bound, if convex (estimate)", "--"),
}
NAMES = {"full": "whole space", "dct": "DCT"}
Block = str | Table | Plot


def _radius(column: str) -> Cell:
    return lambda row: "not reached" if math.isinf(row[column]) else number(row[column])


def _whole_space(table: pd.DataFrame) -> list[dict[str, Any]]:
    return table[(table["family"] == "full") & np.isfinite(table["radius"])].to_dict("records")


def fooling_figure(rows: pd.DataFrame, rate: float) -> Figure:
    groups = list(rows[rows["family"] != "full"].groupby("family", sort=False))
    figure, axes = style.panels(len(groups), height=2.5, sharey=True)
    radii, full = style.log_grid(rows["distance"]), rows[rows["family"] == "full"]
    sizes = sorted(rows["k"][rows["family"] != "full"].unique())
    shades, lines = dict(zip(sizes, style.ramp(len(sizes)), strict=True)), {}
    for panel, (family, group) in zip(axes, groups, strict=True):
        for k, one in group.groupby("k"):
            mean, low, high = viability.fooling_rate(one, radii)
            (lines[k],) = panel.plot(radii, mean, color=shades[k])
            panel.fill_between(radii, low, high, color=shades[k], alpha=0.13, linewidth=0)
        (whole,) = panel.plot(
            radii, curves.share_within(full["distance"], radii), "--", color="black", linewidth=1
        )
        style.rate_axes(panel, radii, "L2 radius", "Fooling rate", rate)
        panel.set_title(marked(NAMES.get(family, family), is_loose(group)))
    figure.legend(
        [*(lines[k] for k in sizes), whole],
        [*(f"k = {k}" for k in sizes), marked("Whole space", is_loose(full))],
        loc="outside lower center",
        ncols=6,
    )
    return figure


def size_figure(table: pd.DataFrame, delta: float, rate: float) -> Figure:
    figure, (left, right) = style.panels(2, height=3.3)
    n, parts = int(table["dimension"].iloc[0]), table[table["family"] != "full"]
    for index, (family, rows) in enumerate(parts.groupby("family", sort=False)):
        left.plot(
            rows["k"],
            rows["radius"].where(np.isfinite(rows["radius"])),
            "o-",
            color=style.color(index),
            label=marked(NAMES.get(family, family), is_loose(rows)),
        )
        right.plot(rows["k"], rows["alpha"].where(rows["alpha"] > 0), "o-", color=style.color(index))
    sizes = np.geomspace(parts["k"].min(), n, 100).clip(1, n)
    for row in _whole_space(table):
        label = marked("Whole space, times √(n/k)", row["loose"])
        left.plot(sizes, row["radius"] * np.sqrt(n / sizes), color="0.6", linewidth=0.8, label=label)
    published = bounds.blog_alpha(sizes, n, delta)
    right.plot(
        sizes, bounds.viable_alpha(sizes, n, delta), "--", color="black", linewidth=1, label="Beta law"
    )
    right.plot(
        sizes,
        np.where(published > 0, published, np.nan),
        ":",
        color="black",
        linewidth=1,
        label="Published bound",
    )
    left.set(xscale="log", yscale="log", xlabel="k", ylabel=f"L2 radius that fools {rate:.0%}")
    right.set(xscale="log", yscale="log", xlabel="k", ylabel=f"Alignment reached by {1 - delta:.0%}")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def theory_figure(rows: pd.DataFrame, delta: float) -> Figure:
    parts = rows[rows["family"] != "full"]
    groups = list(
        parts[parts["k"] == parts.groupby("family")["k"].transform("max")].groupby(
            ["family", "k"], sort=False
        )
    )
    figure, axes = style.panels(len(groups), height=2.5, sharey=True)
    for panel, ((family, k), group) in zip(axes, groups, strict=True):
        radii = style.log_grid([*group["distance"], *(group["linear_distance"] / group["alignment"])])
        panel.plot(
            radii, viability.fooling_rate(group, radii)[0], color="black", linewidth=2, label="Measured"
        )
        for index, (name, values) in enumerate(viability.theory_curves(group, radii, delta).items()):
            panel.plot(
                radii, values, THEORY[name][1], color=style.color(index), linewidth=1.1, label=THEORY[name][0]
            )
        style.rate_axes(panel, radii, "L2 radius", "Fooling rate")
        panel.set_title(marked(f"{NAMES.get(family, family)}, k = {k}", is_loose(group)))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def theory_table(rows: pd.DataFrame, budgets: dict[int, list[float]], delta: float) -> pd.DataFrame:
    parts = []
    for key, group in rows.groupby(viability.SUBSPACE, sort=False):
        radii = np.array(budgets[key[0]])
        measured = {"radius": radii, "measured": viability.fooling_rate(group, radii)[0]}
        parts.append(
            pd.DataFrame(
                dict(zip(viability.SUBSPACE, key, strict=True))
                | measured
                | viability.theory_curves(group, radii, delta)
                | loose_column(group)
            )
        )
    return pd.concat(parts, ignore_index=True)


def universal_table(rows: pd.DataFrame) -> Table:
    records = []
    for (resolution, n, radius), group in rows.groupby(["resolution", "dimension", "radius"]):
        fitting, held_out = (group[group["part"] == part] for part in ("fitting", "held_out"))
        low, high = curves.share_band(np.array(held_out["fooled"].mean()), len(held_out))
        records.append(
            {
                "resolution": resolution,
                "radius": radius,
                "fitting": fitting["fooled"].mean(),
                "held_out": held_out["fooled"].mean(),
                "held_out_low": float(low),
                "held_out_high": float(high),
                "noise": held_out["fooled_by_noise"].mean(),
                "compact_region": float(bounds.compact_region_rate(radius, n, bounds.equal_volume_radius(n))),
            }
        )
    columns = {"px": text("resolution"), "L2 radius": fixed("radius"), "Fitting images": percent("fitting")}
    columns |= {
        "Held-out images": interval("held_out", ".1%"),
        "Random noise": percent("noise"),
        "Compact-region bound": percent("compact_region"),
    }
    caption = (
        "Predictions changed by one perturbation, fitted on other images and saved as "
        "universal-RESOLUTION.npy. The bound is for points uniform on a decision region inside the cube. "
        "Photos are not, so they may fall under it."
    )
    return Table("universal", caption, pd.DataFrame(records), columns)


def _answer(table: pd.DataFrame, smallest: pd.DataFrame, settings: dict[str, Any]) -> str:
    resolution = table["resolution"].max()
    top, options = table[table["resolution"] == resolution], smallest[smallest["resolution"] == resolution]
    budgets = sorted(options["budget"].unique())
    budget = budgets[len(budgets) // 2]
    reached = options[options["budget"] == budget].drop(columns="loose").dropna()
    reached = reached.merge(top).sort_values(["k", "radius"])
    goal = (
        f"{settings['rate']:.0%} of the predictions of {settings['model']} within an L2 radius of "
        f"{budget:.3g}"
    )
    if len(reached):
        family = NAMES.get(reached["family"].iloc[0], reached["family"].iloc[0])
        words = (
            f"At {resolution} px, {reached['k'].iloc[0]:,.0f} of {top['dimension'].iloc[0]:,} dimensions "
            f"({family}) are enough to change {goal}"
        )
    else:
        words = f"At {resolution} px, none of the subspaces tested changes {goal}"
    whole = (marked(f"{row['radius']:.3g}", row["loose"]) for row in _whole_space(top))
    words = marked(words, is_loose(options)) + "."
    return words + "".join(f" With all dimensions, {radius} is enough." for radius in whole)


def report(run: Run) -> Report:
    title, settings = "Attacks inside subspaces", run.summary["settings"]
    closing = [account.data(run), account.method(run)]
    if "samples" not in run.tables or (run.samples["family"] == "full").all():
        return Report(title, "No subspace was measured.", account.failures(run) + closing)
    rows, delta, rate = curves.untargeted(run.samples), settings["delta"], settings["rate"]
    table = viability.viability_table(rows, delta, rate)
    budgets = {}
    for resolution, group in table.groupby("resolution"):
        least = min(group["radius"].min(), math.sqrt(group["dimension"].iloc[0]))
        budgets[resolution] = (
            [settings["budget"]] if settings["budget"] else [float(f"{m * least:.2g}") for m in MULTIPLES]
        )
    smallest = viability.smallest_k_table(table, budgets)

    lead = {"px": text("resolution"), "Subspace": text("family"), "k": text("k")}
    sizes = lead | {
        "Fooled": formats.figure(percent("success")),
        f"Radius for {rate:.0%}": formats.figure(_radius("radius")),
        "Linearized": _radius("linearized_radius"),
    }
    setting = (
        "Images may leave [0,1], as in the theory."
        if settings["unbounded"]
        else (
            "Each example lies in its subspace and in [0,1] at once. Where a photo has more saturated "
            "pixels than the subspace can steer around, no example may exist; the theory ignores that."
        )
    )
    rates: list[Block] = [f"The model's own predictions were attacked. {setting}"]
    theory: list[Block] = []
    for resolution, group in rows.groupby("resolution"):
        at, captioned = f" at {resolution} px", partial(with_mark, rows=group, by=["family", "k"])
        rates.append(
            Plot(
                f"fooling_{resolution}",
                captioned(
                    f"Fooling rate{at}. A band is the range over draws, or the images' 95% interval where "
                    "that is wider."
                ),
                partial(fooling_figure, group, rate),
            )
        )
        rates.append(
            Plot(
                f"size_{resolution}",
                captioned(f"The radius needed, and the alignment with the gradient, against k{at}."),
                partial(size_figure, table[table["resolution"] == resolution], delta, rate),
            )
        )
        theory.append(
            Plot(
                f"theory_{resolution}",
                captioned(
                    f"The largest subspace of each family{at}. Constants are sampled and so understate "
                    "their suprema: no curve here is a certificate."
                ),
                partial(theory_figure, group, delta),
            )
        )

    def least_k(row: dict[str, Any]) -> str:
        return f"over {row['largest_tested']}" if pd.isna(row["k"]) else f"{row['k']:.0f}"

    rates += [
        Table(
            "smallest_k",
            f"The smallest k tested that fools {rate:.0%} within each budget.",
            smallest,
            {
                "px": text("resolution"),
                "Subspace": text("family"),
                "L2 budget": fixed("budget"),
                "k": formats.figure(least_k),
            },
        ),
        Table(
            "subspaces",
            "The radius in each subspace, pooled over draws, beside the linearized model's.",
            table,
            sizes,
        ),
    ]
    alphas = {
        "Measured alpha": fixed("alpha"),
        "Beta law": fixed("beta_alpha"),
        "Published bound": fixed("blog_alpha"),
        "Obeys the law": text("law"),
    }
    alphas |= {"Mean squared alignment": fixed("captured"), "Alpha assured by it": fixed("markov_alpha")}
    theory += [
        Table(
            "viability",
            f"(alpha, {delta:g})-viability on the tested images, which no subspace was fitted on.",
            table,
            lead | alphas,
        ),
        Table(
            "theory",
            "Measured fooling rates beside the prediction and the bounds.",
            theory_table(rows, budgets, delta),
            lead
            | {"L2 radius": fixed("radius"), "Measured": formats.figure(percent("measured"))}
            | {words: percent(name) for name, (words, _) in THEORY.items()},
            folded=True,
        ),
    ]
    sections = [
        *account.failures(run),
        Section("Fooling rates", rates),
        Section("Viability and bounds", theory),
    ]
    results = {"results": table.to_dict("records"), "smallest_k": smallest.to_dict("records")}
    if len(aimed := pools(run.samples)):
        groups = aimed.groupby(viability.SUBSPACE, sort=False)
        targeted = groups.agg(
            success=("distance", lambda d: np.isfinite(d).mean()),
            radius=("distance", lambda d: quantile(d, rate).value),
            loose=("loose", "any"),
        ).reset_index()
        columns = lead | figures({"Reached": percent("success"), f"Radius for {rate:.0%}": _radius("radius")})
        sections.append(
            Section(
                "Targeted attacks", [Table("targeted", "Pooled over targets and draws.", targeted, columns)]
            )
        )
    if "universal" in run.tables:
        universal = universal_table(run.tables["universal"])
        sections.append(Section("A universal perturbation", [universal]))
        results["universal"] = universal.data.to_dict("records")
    return Report(
        title,
        _answer(table, smallest, settings),
        [*sections, checks(run), *closing],
        results,
        Table("", "", table, sizes),
    )
