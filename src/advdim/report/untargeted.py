"""The core of a report: its tables of MSE90 and of the risks."""

import math
from typing import Any

import numpy as np
import pandas as pd

from advdim.analysis import curves
from advdim.analysis.comparison import pgd_table
from advdim.analysis.loose import marked
from advdim.bounds.quantile import show
from advdim.plots import style
from advdim.report import formats
from advdim.report.blocks import Block, Cell, Section, Table
from advdim.report.challenges import is_challenged, left_out
from advdim.report.formats import (
    distance,
    distance_interval,
    figure,
    figures,
    fixed,
    interval,
    network_columns,
    percent,
    text,
)
from advdim.runs.run import Run
from advdim.settings.typed import NORM_NAMES

STAR_MEANS = f" {formats.BEST} marks the most robust network at each resolution, chosen on validation images."


def statement(top: dict[str, Any], norm: str) -> str:
    """One network's MSE90, in the field's units."""
    if not math.isfinite(top["mse90"]):
        return ""
    images = "the images" if math.isnan(top["accuracy"]) else "the images that it gets right"
    size = f"with an MSE of {top['mse90']:.1e} (L2 radius {top['radius90']:.2g}, PSNR {top['psnr90']:.0f} dB)"
    size = size if norm == "l2" else f"of {top['distance90']:.3g} in the {NORM_NAMES[norm]} norm"
    size = marked(size, top["loose"])
    return f"At {top['resolution']} px, a change {size} fools {formats.network_name(top)} on 90% of {images}."


def _starred(table: pd.DataFrame) -> bool:
    return bool(table["most_robust"].any() and not table["most_robust"].all())


def main_table(table: pd.DataFrame, norm: str, *, short: bool = False) -> Table:
    star = _starred(table)
    mse90 = distance_interval("mse90")
    columns: dict[str, Cell] = network_columns(table) | {"Accuracy": formats.accuracy()}
    columns |= {} if short else {"Attacked": text("attacked")}
    found = {"Fooled": percent("success")}
    found |= {
        "MSE90 (95% interval)": lambda row: (
            f"{formats.BEST} " * bool(star and row["most_robust"]) + mse90(row)
        )
    }
    found |= {"L2 radius": fixed("radius90"), "PSNR, dB": fixed("psnr90", ".1f")}
    if norm != "l2":
        found[f"{NORM_NAMES[norm]} at 90%"] = fixed("distance90")
    if "mse90_8bit" in table:
        found["8-bit MSE90"] = distance("mse90_8bit")
    found |= {} if short else {"Median MSE": distance("mse50")}
    columns |= figures(found)
    columns |= {} if short else {"Mean steps": fixed("steps", ".0f")}
    caption = "MSE90 is the least MSE that fools 90% of the correctly classified images."
    caption += STAR_MEANS * star
    if (seeds := table["seeds"].max()) > 1:
        caption += f" It is the geometric mean of {seeds} seeds, and its interval includes training noise."
    if table["at_chance"].any():
        caption += " A network at chance does not read its images, so its MSE90 is no sign of robustness."
    return Table("robustness", caption, table, columns)


def grid_table(table: pd.DataFrame, name: str = "grid", where: str = "") -> Table:
    """A row for each network and a pair of columns for each resolution, as the paper lays it out."""
    wide = table.pivot_table(
        ["accuracy", "at_chance", "mse90", "most_robust", "loose"],
        ["model", "regime"],
        "resolution",
        sort=False,
        aggfunc="first",
        dropna=False,
    )
    wide.columns = [f"{column}_{resolution}" for column, resolution in wide.columns]
    columns: dict[str, Cell] = {"Model": text("model"), "Regime": text("regime")}

    star = _starred(table)

    def starred(r: int) -> Cell:
        return lambda row: (
            f"{formats.BEST} " * (star and row[f"most_robust_{r}"] is True)
            + ("n/a" if pd.isna(row[f"mse90_{r}"]) else show(row[f"mse90_{r}"]))
        )

    for r in sorted(table["resolution"].unique()):
        columns |= {f"SAcc {r}": formats.accuracy(f"_{r}"), f"MSE90 {r}": figure(starred(r), f"loose_{r}")}
    caption = f"Accuracy and MSE90 by resolution{where}." + STAR_MEANS * star
    wide["loose"] = wide.filter(like="loose_").eq(True).any(axis=1)
    return Table(name, caption, wide.reset_index(), columns)


def _where_challenged(run: Run, risks: pd.DataFrame) -> pd.DataFrame:
    """AAcc is a robust accuracy at an L2 radius, so it stays only where the attack was challenged."""
    in_l2 = run.summary["settings"]["norm"] == "l2"
    kept = [in_l2 and is_challenged(run, risks[i : i + 1], eps) for i, eps in enumerate(risks["radius"])]
    return risks.assign(aacc=risks["aacc"].where(kept)) if any(kept) else risks.drop(columns="aacc")


def sections(run: Run, best: pd.DataFrame, table: pd.DataFrame) -> list[Section]:
    """`best` are the untargeted rows of the most robust networks."""
    rows, norm = curves.untargeted(run.samples), run.summary["settings"]["norm"]
    grid = style.log_grid(best["mse"])
    risks = curves.risk_table(
        rows, 10.0 ** np.arange(math.ceil(math.log10(grid[0])), math.ceil(math.log10(grid[-1])) + 1)
    )
    labelled = "aacc" in risks
    risks = _where_challenged(run, risks) if labelled else risks
    shares = {"asr": "ASR", "aacc": "AAcc", "risk_ci": "CI risk", "risk_pc": "PC risk", "risk_er": "ER risk"}
    risk_columns = network_columns(risks) | {
        "MSE": fixed("mse", ".0e"),
        "L2 radius": fixed("radius"),
        "PSNR, dB": fixed("psnr", ".0f"),
    }
    risk_columns |= figures({heading: percent(name) for name, heading in shares.items() if name in risks})
    tables: list[Block] = [
        *([grid_table(table)] if run.summary["kind"] == "study" or _starred(table) else []),
        main_table(table, norm),
        Table(
            "risks",
            "Success, accuracy and risks at fixed MSE. CI: the prediction differs from the label. PC: it "
            "changes. ER: it differs from the labelling function's, on the changed image.",
            risks,
            risk_columns,
            folded=True,
        ),
    ]
    if labelled and ("aacc" not in risks or risks["aacc"].isna().any()):
        tables.append(left_out("each L2 radius that has no AAcc here", "l2"))
    result = [Section("Tables", tables)]
    if "mse_pgd" in rows and len(pgd := pgd_table(rows)):
        columns = network_columns(pgd) | {
            "MSE90": figure(distance("first")),
            "PGD's MSE90": distance("second"),
        }
        columns |= {
            "PGD overstates by": figure(interval("ratio", ".2f")),
            "On a typical image": figure(interval("typical", ".2f")),
        }
        caption = (
            "The paper's PGD on the same images, as a multiple of the MSE found here, with paired 95% "
            "intervals."
        )
        result.append(Section("How far PGD overstates robustness", [Table("pgd", caption, pgd, columns)]))
    return result
