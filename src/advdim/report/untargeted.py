"""The core of a report: the answer, the curves, the scaling and the tables."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advdim.analysis import curves
from advdim.analysis.comparison import pgd_table
from advdim.analysis.seeds import each_seed, per_seed, quantile_over_seeds, seed_count
from advdim.bounds.quantile import show
from advdim.plots import style
from advdim.report import formats
from advdim.report.blocks import Cell, Plot, Section, Table
from advdim.report.formats import distance, distance_interval, fixed, interval, network_columns, percent, text

NORM_NAMES = {"l2": "L2", "linf": "L-infinity", "l1": "L1", "l0": "L0"}


def answer(best: pd.DataFrame, scaling: pd.DataFrame, norm: str, several: bool) -> str:
    """`best` has the most robust network at each resolution, in rising order."""
    top, bottom = best.iloc[-1], best.iloc[0]
    name = top["model"] + ("" if top["regime"] == "standard" else f" ({top['regime']})")
    name = f"the most robust network, {name}," if several else name
    where = f"At {top['resolution']} px"
    if not top["attacked"]:
        return f"{where}, {name} classifies no image correctly, so there was nothing to attack."
    if not math.isfinite(top["mse90"]):
        return (
            f"{where}, the attack fooled {name} on only {top['success']:.0%} of the images, so MSE90 was "
            "not reached. That is no proof of robustness."
        )
    images = "the images" if math.isnan(top["accuracy"]) else "the images that it gets right"
    size = f"with an MSE of {top['mse90']:.1e} (L2 radius {top['radius90']:.2g}, PSNR {top['psnr90']:.0f} dB)"
    size = size if norm == "l2" else f"of {top['distance90']:.3g} in the {NORM_NAMES[norm]} norm"
    sentence = f"{where}, a change {size} fools {name} on 90% of {images}."
    if math.isinf(top["mse90_high"]):
        sentence += f" With so few images attacked ({top['attacked']}), its interval has no upper end."
    if len(best) > 1 and math.isfinite(bottom["mse90"]) and norm == "l2":
        which = "the most robust one" if several else "it"
        sentence += f" At {bottom['resolution']} px {which} takes {bottom['mse90']:.1e}."
    known = scaling.dropna() if len(scaling) else scaling
    if len(known) == len(scaling) == 1:
        row = scaling.iloc[0]
        sentence += (
            f" {trend(row['exponent_low'], row['exponent_high'])}: the exponent is "
            f"{interval('exponent', '.2f')(dict(row))}."
        )
    elif len(known) and np.isfinite(known["exponent_high"]).any():
        falling = int((known["exponent_high"] < 0).sum())
        sentence += f" MSE90 clearly falls with dimension in {falling} of {len(scaling)} series."
    return sentence


def trend(low: float, high: float) -> str:
    if high < 0:
        return "MSE90 falls as dimension grows"
    return "MSE90 rises as dimension grows" if low > 0 else "These images show no clear trend with dimension"


def rate_figure(
    rows: pd.DataFrame, risk: bool, named: bool, column: str = "mse", across: str = "MSE"
) -> Figure:
    figure, (axes,) = style.panels()
    grid, groups = style.log_grid(rows[column]), list(curves.networks(rows))
    for (network, group), color in zip(groups, style.ramp(len(groups)), strict=True):
        counted = group if risk else curves.correct(group)
        values = counted[column]
        share = curves.share_within(values, grid)
        label = (
            f"{network['resolution']} px"
            + f", {style.literal(network['model'])}, {network['regime']}" * named
        )
        if not risk and column == "mse":
            label += f": MSE90 {show(quantile_over_seeds(counted, column, curves.RATE).value)}"
        axes.plot(grid, share, color=color, label=label, drawstyle="steps-post")
        band = curves.share_band(share, per_seed(len(values), group))
        axes.fill_between(grid, *band, color=color, alpha=0.15, linewidth=0, step="post")
        for part in each_seed(counted) if seed_count(counted) > 1 else ():
            own = curves.share_within(part[column], grid)
            axes.plot(grid, own, color=color, linewidth=0.4, drawstyle="steps-post")
    style.rate_axes(
        axes, grid, across, "Risk" if risk else "Attack success rate", None if risk else curves.RATE
    )
    figure.legend(loc="outside upper center", ncols=1 if named else 4 if risk else 2)
    return figure


def plot_series(axes: Axes, series: pd.DataFrame, values: pd.DataFrame, bars: bool, **look: Any) -> None:
    """`values` has the columns mse90, mse90_low and mse90_high, in whichever unit is drawn."""
    values = values.where(np.isfinite(values) & (values > 0))
    axes.plot(series["dimension"], values["mse90"], **look)
    if bars:
        axes.vlines(
            series["dimension"],
            values["mse90_low"],
            values["mse90_high"].fillna(values["mse90"]),
            color=look["color"],
            linewidth=0.8,
        )
        unbounded = values["mse90_high"].isna()
        axes.plot(series["dimension"][unbounded], values["mse90"][unbounded] * 1.1, "2", color=look["color"])


def scaling_figure(table: pd.DataFrame) -> Figure:
    figure, (left, right) = style.panels(2, height=3.0 + 0.06 * table.groupby(["model", "regime"]).ngroups)
    models, regimes = list(table["model"].unique()), list(table["regime"].unique())
    series = list(table.groupby(["model", "regime"], sort=False))
    for index, ((model, regime), rows) in enumerate(series):
        stroke, marker = style.STROKES[regimes.index(regime) % len(style.STROKES)]
        shade = style.color(models.index(model) if len(models) > 1 else index)
        look = {"color": shade, "linestyle": stroke, "marker": marker}
        mse = rows[["mse90", "mse90_low", "mse90_high"]]
        plot_series(left, rows, mse, len(series) <= 4, label=f"{style.literal(model, 28)}, {regime}", **look)
        plot_series(right, rows, mse.mul(rows["dimension"], axis=0) ** 0.5, len(series) <= 4, **look)
    for axes, label in ((left, "MSE90"), (right, "L2 radius at 90%")):
        style.dimension_axis(axes, dict(zip(table["resolution"], table["dimension"], strict=True)))
        style.log_values(axes, label)
    figure.legend(loc="outside lower center", ncols=min(4, max(len(models), len(regimes))))
    return figure


def main_table(table: pd.DataFrame, norm: str, *, short: bool = False) -> Table:
    star = table["most_robust"].any() and not table["most_robust"].all()
    mse90 = distance_interval("mse90")
    columns: dict[str, Cell] = network_columns(table) | {"Accuracy": formats.accuracy()}
    columns |= {} if short else {"Attacked": text("attacked")}
    columns |= {"Fooled": percent("success")}
    columns |= {
        "MSE90 (95% interval)": lambda row: (
            f"{formats.BEST} " * bool(star and row["most_robust"]) + mse90(row)
        )
    }
    columns |= {"L2 radius": fixed("radius90"), "PSNR, dB": fixed("psnr90", ".1f")}
    if norm != "l2":
        columns[f"{NORM_NAMES[norm]} at 90%"] = fixed("distance90")
    if "mse90_8bit" in table:
        columns["8-bit MSE90"] = distance("mse90_8bit")
    columns |= {} if short else {"Median MSE": distance("mse50"), "Mean steps": fixed("steps", ".0f")}
    caption = "MSE90 is the least MSE that fools 90% of the correctly classified images."
    caption += (
        f" {formats.BEST} marks the most robust network at each resolution, chosen on validation images."
        * bool(star)
    )
    if (seeds := table["seeds"].max()) > 1:
        caption += f" It is the geometric mean of {seeds} seeds, and its interval includes training noise."
    if table["at_chance"].any():
        caption += " A network at chance does not read its images, so its MSE90 is no sign of robustness."
    return Table("robustness", caption, table, columns)


def grid_table(table: pd.DataFrame) -> Table:
    """A row for each network and a pair of columns for each resolution, as the paper lays it out."""
    wide = table.pivot_table(
        ["accuracy", "at_chance", "mse90", "most_robust"],
        ["model", "regime"],
        "resolution",
        sort=False,
        aggfunc="first",
        dropna=False,
    )
    wide.columns = [f"{name}_{resolution}" for name, resolution in wide.columns]
    columns: dict[str, Cell] = {"Model": text("model"), "Regime": text("regime")}

    def marked(r: int) -> Cell:
        return lambda row: (
            f"{formats.BEST} " * (row[f"most_robust_{r}"] is True)
            + ("n/a" if pd.isna(row[f"mse90_{r}"]) else show(row[f"mse90_{r}"]))
        )

    for r in sorted(table["resolution"].unique()):
        columns |= {f"SAcc {r}": formats.accuracy(f"_{r}"), f"MSE90 {r}": marked(r)}
    caption = (
        f"Accuracy and MSE90 by resolution. {formats.BEST} marks the most robust network, chosen on "
        "validation images."
    )
    return Table("grid", caption, wide.reset_index(), columns)


def sections(
    rows: pd.DataFrame, best: pd.DataFrame, table: pd.DataFrame, scaling: pd.DataFrame, norm: str
) -> list[Section]:
    """`rows` are all untargeted rows, and `best` those of the most robust networks."""
    several = len(table) > table["resolution"].nunique()
    whose = " of the most robust network at each resolution" * several
    labelled = bool(rows["label"].notna().all())
    bands, bars = " Bands are exact 95% intervals.", "exact 95% intervals"
    covered = "The interval covers the choice of images, and not that of the training seed."
    if seed_count(rows) > 1:
        bands = " Thin lines are the seeds. Bands are 95% intervals of their mean, for the choice of images."
        bars = "95% intervals that include training noise"
        covered = "It is the mean of the seeds' slopes, and the interval includes training noise."
    overview: list[str | Table | Plot] = [
        Plot(
            "asr",
            f"Attack success rate{whose}: the share of correctly classified images fooled within each "
            f"MSE.{bands}",
            lambda: rate_figure(best, False, several),
        ),
        Plot(
            "risk",
            f"Risk{whose}: the share of all images that are misclassified or fooled within each MSE.{bands}",
            lambda: rate_figure(best, True, several),
        ),
    ]
    overview = overview[: 1 + labelled]
    if norm != "l2":
        name = f"{NORM_NAMES[norm]} distance"
        overview.insert(
            0,
            Plot(
                "distance",
                f"Attack success rate against the {name}.",
                lambda: rate_figure(best, False, several, "distance", name),
            ),
        )
        overview.insert(
            0,
            f"The attack minimized the {name}. MSE values describe those examples, and are not the least "
            "possible.",
        )
    result = [Section("Success and risk", overview)]

    if len(scaling):
        exponents = network_columns(scaling) or {"Model": text("model")}
        caption = (
            "Slope of ln MSE90 on ln n, with a 95% bootstrap interval paired by image. At -1 the L2 radius "
            f"is constant, and at 0 the MSE is. {covered}"
        )
        blocks: list[str | Table | Plot] = [
            Plot(
                "scaling",
                f"MSE90, and the same distance as an L2 radius. Bars, where drawn, are {bars}; "
                "an upper end needs 36 attacked images.",
                lambda: scaling_figure(table[~table["at_chance"]]),
            ),
            Table("scaling", caption, scaling, exponents | {"Exponent": interval("exponent", ".2f")}),
        ]
        result.append(Section("Scaling with dimension", blocks))

    grid = style.log_grid(best["mse"])
    risks = curves.risk_table(
        rows, 10.0 ** np.arange(math.ceil(math.log10(grid[0])), math.ceil(math.log10(grid[-1])) + 1)
    )
    shares = {"asr": "ASR", "aacc": "AAcc", "risk_ci": "CI risk", "risk_pc": "PC risk", "risk_er": "ER risk"}
    risk_columns = network_columns(risks) | {
        "MSE": fixed("mse", ".0e"),
        "L2 radius": fixed("radius"),
        "PSNR, dB": fixed("psnr", ".0f"),
    }
    risk_columns |= {heading: percent(name) for name, heading in shares.items() if name in risks}
    accuracy = curves.robust_accuracy_table(rows, norm)
    kind = "Robust accuracy" if labelled else "Share of predictions that hold"
    tables: list[str | Table | Plot] = [
        *([grid_table(table)] if several else []),
        main_table(table, norm),
        Table(
            "robust_accuracy",
            f"{kind} at customary {NORM_NAMES[norm]} budgets: at most this much.",
            accuracy,
            network_columns(accuracy) | {name: percent(name) for name in curves.BUDGETS[norm]},
            folded=several,
        ),
        Table(
            "risks",
            "Success, accuracy and risks at fixed MSE. CI: the prediction differs from the label. PC: it "
            "changes. ER: it differs from the labelling function's, on the changed image.",
            risks,
            risk_columns,
            folded=True,
        ),
    ]
    result.append(Section("Tables", tables))
    if "mse_pgd" in rows and len(pgd := pgd_table(rows)):
        columns = network_columns(pgd) | {"MSE90": distance("first"), "PGD's MSE90": distance("second")}
        columns |= {
            "PGD overstates by": interval("ratio", ".2f"),
            "On a typical image": interval("typical", ".2f"),
        }
        caption = (
            "The paper's PGD on the same images, as a multiple of the MSE found here, with paired 95% "
            "intervals."
        )
        result.append(Section("How far PGD overstates robustness", [Table("pgd", caption, pgd, columns)]))
    return result
