"""The report of a subspace run."""

import math
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from advdim import bounds
from advdim.analysis import curves, viability
from advdim.analysis.loose import is_loose, loose_column, marked
from advdim.analysis.targeted import pools
from advdim.bounds.quantile import quantile
from advdim.report import account, formats
from advdim.report.blocks import Block, Cell, Plot, Report, Section, Table
from advdim.report.checks import checks
from advdim.report.formats import figures, fixed, interval, number, percent, text, with_mark
from advdim.report.subspace_figures import (
    NAMES,
    THEORY,
    fooling_figure,
    size_figure,
    theory_figure,
    whole_space,
)
from advdim.runs.run import Run

MULTIPLES = (3, 10, 30)  # of the radius in the whole space: the budgets shown unless one is given
IN_THE_BOX = (
    "Each example lies in its subspace and in [0,1] at once. Where a photo has more saturated pixels than "
    "the subspace can steer around, no example may exist; the theory ignores that."
)
LEAD = {"px": text("resolution"), "Subspace": text("family"), "k": text("k")}


def _radius(column: str) -> Cell:
    return lambda row: "not reached" if math.isinf(row[column]) else number(row[column])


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
    whole = (marked(f"{row['radius']:.3g}", row["loose"]) for row in whole_space(top))
    words = marked(words, is_loose(options)) + "."
    return words + "".join(f" With all dimensions, {radius} is enough." for radius in whole)


def _budgets(table: pd.DataFrame, asked: float | None) -> dict[int, list[float]]:
    budgets = {}
    for resolution, group in table.groupby("resolution"):
        least = min(group["radius"].min(), math.sqrt(group["dimension"].iloc[0]))
        budgets[resolution] = [asked] if asked else [float(f"{times * least:.2g}") for times in MULTIPLES]
    return budgets


def _captioned(words: str, rows: pd.DataFrame) -> str:
    return with_mark(words, rows, ["family", "k"])


def _radius_table(table: pd.DataFrame, rate: float) -> Table:
    columns = figures({"Fooled": percent("success"), f"Radius for {rate:.0%}": _radius("radius")})
    caption = "The radius in each subspace, pooled over draws, beside the linearized model's."
    return Table("subspaces", caption, table, LEAD | columns | {"Linearized": _radius("linearized_radius")})


def _smallest_table(smallest: pd.DataFrame, rate: float) -> Table:
    def least_k(row: dict[str, Any]) -> str:
        return f"over {row['largest_tested']}" if pd.isna(row["k"]) else f"{row['k']:.0f}"

    columns = {"px": text("resolution"), "Subspace": text("family"), "L2 budget": fixed("budget")}
    caption = f"The smallest k tested that fools {rate:.0%} within each budget."
    return Table("smallest_k", caption, smallest, columns | {"k": formats.figure(least_k)})


def _rates(
    rows: pd.DataFrame, table: pd.DataFrame, smallest: pd.DataFrame, settings: dict[str, Any]
) -> Section:
    delta, rate = settings["delta"], settings["rate"]
    setting = "Images may leave [0,1], as in the theory." if settings["unbounded"] else IN_THE_BOX
    blocks: list[Block] = [f"The model's own predictions were attacked. {setting}"]
    for resolution, group in rows.groupby("resolution"):
        words = (
            f"Fooling rate at {resolution} px. A band is the range over draws, or the images' 95% interval "
            "where that is wider."
        )
        blocks.append(
            Plot(f"fooling_{resolution}", _captioned(words, group), partial(fooling_figure, group, rate))
        )
        words = f"The radius needed, and the alignment with the gradient, against k at {resolution} px."
        draw = partial(size_figure, table[table["resolution"] == resolution], delta, rate)
        blocks.append(Plot(f"size_{resolution}", _captioned(words, group), draw))
    return Section("Fooling rates", [*blocks, _smallest_table(smallest, rate), _radius_table(table, rate)])


def _theory(
    rows: pd.DataFrame, table: pd.DataFrame, budgets: dict[int, list[float]], delta: float
) -> Section:
    blocks: list[Block] = []
    for resolution, group in rows.groupby("resolution"):
        words = (
            f"The largest subspace of each family at {resolution} px. Constants are sampled and so "
            "understate their suprema: no curve here is a certificate."
        )
        blocks.append(
            Plot(f"theory_{resolution}", _captioned(words, group), partial(theory_figure, group, delta))
        )
    alphas = {
        "Measured alpha": fixed("alpha"),
        "Beta law": fixed("beta_alpha"),
        "Published bound": fixed("blog_alpha"),
        "Obeys the law": text("law"),
        "Mean squared alignment": fixed("captured"),
        "Alpha assured by it": fixed("markov_alpha"),
    }
    caption = f"(alpha, {delta:g})-viability on the tested images, which no subspace was fitted on."
    blocks.append(Table("viability", caption, table, LEAD | alphas))
    columns = LEAD | {"L2 radius": fixed("radius"), "Measured": formats.figure(percent("measured"))}
    columns |= {words: percent(name) for name, (words, _) in THEORY.items()}
    caption = "Measured fooling rates beside the prediction and the bounds."
    blocks.append(Table("theory", caption, theory_table(rows, budgets, delta), columns, folded=True))
    return Section("Viability and bounds", blocks)


def _targeted(aimed: pd.DataFrame, rate: float) -> Section:
    table = aimed.groupby(viability.SUBSPACE, sort=False).agg(
        success=("distance", lambda d: np.isfinite(d).mean()),
        radius=("distance", lambda d: quantile(d, rate).value),
        loose=("loose", "any"),
    )
    columns = LEAD | figures({"Reached": percent("success"), f"Radius for {rate:.0%}": _radius("radius")})
    return Section(
        "Targeted attacks",
        [Table("targeted", "Pooled over targets and draws.", table.reset_index(), columns)],
    )


def report(run: Run) -> Report:
    title, settings = "Attacks inside subspaces", run.summary["settings"]
    closing = [account.data(run), account.method(run)]
    if "samples" not in run.tables or (run.samples["family"] == "full").all():
        return Report(title, "No subspace was measured.", account.failures(run) + closing)
    rows, delta, rate = curves.untargeted(run.samples), settings["delta"], settings["rate"]
    table = viability.viability_table(rows, delta, rate)
    budgets = _budgets(table, settings["budget"])
    smallest = viability.smallest_k_table(table, budgets)

    sections = [
        *account.failures(run),
        _rates(rows, table, smallest, settings),
        _theory(rows, table, budgets, delta),
    ]
    results = {"results": table.to_dict("records"), "smallest_k": smallest.to_dict("records")}
    if len(aimed := pools(run.samples)):
        sections.append(_targeted(aimed, rate))
    if "universal" in run.tables:
        universal = universal_table(run.tables["universal"])
        sections.append(Section("A universal perturbation", [universal]))
        results["universal"] = universal.data.to_dict("records")
    sections += [checks(run), *closing]
    return Report(title, _answer(table, smallest, settings), sections, results, _radius_table(table, rate))
