"""What a study's page says of training noise: the seeds one by one, and the regimes against each other."""

from typing import Any

import pandas as pd

from advdim.analysis import curves
from advdim.analysis.regimes import regime_tables
from advdim.analysis.seeds import each_seed, seed_count
from advdim.report import formats
from advdim.report.blocks import Block, Section, Table
from advdim.report.formats import (
    distance_interval,
    figure,
    figures,
    interval,
    network_columns,
    percent,
    text,
)


def coverage(rows: pd.DataFrame) -> str:
    """What the intervals of a study with these rows cover."""
    if (count := seed_count(rows)) > 1:
        return f"Intervals cover the choice of images and training noise, from {count} seeds."
    return (
        "Each network was trained with one seed, so intervals cover the choice of images and do not include "
        "training noise (see --seeds)."
    )


def sections(rows: pd.DataFrame) -> tuple[list[Section], dict[str, Any]]:
    """Also returns their tables, for the summary."""
    rungs, slopes = regime_tables(rows)
    result, tables = [], {"regimes": rungs, "regime_exponents": slopes}
    if len(rungs):
        result.append(_regimes(rungs, slopes, coverage(rows)))
    if seed_count(rows) > 1:
        tables["seeds"] = pd.concat(
            curves.network_table(part).drop(columns="seeds").assign(seed=part["seed"].iloc[0])
            for part in each_seed(rows)
        ).sort_values(["model", "regime", "resolution", "seed"])
        result.append(_seeds(tables["seeds"]))
    return result, {name: table.to_dict("records") for name, table in tables.items() if len(table)}


def _regimes(rungs: pd.DataFrame, slopes: pd.DataFrame, covered: str) -> Section:
    against = rungs["against"].iloc[0]
    names = ({"Model": text("model")} if rungs["model"].nunique() > 1 else {}) | {"Regime": text("regime")}
    changes = {
        "MSE90 ratio": figure(interval("ratio", ".2f")),
        "Accuracy change": interval("accuracy_change", ".1%"),
    }
    caption = (
        f"Each regime against {against}, with 95% intervals paired by image and seed. A ratio above 1 is "
        f"more robust. {covered}"
    )
    blocks: list[Block] = [Table("regimes", caption, rungs, names | {"px": text("resolution")} | changes)]
    if len(slopes):
        caption = f"Each regime's exponent minus that of {against}. Above 0, its MSE90 falls more slowly."
        columns = names | {"Difference": figure(interval("exponent_change", ".2f"))}
        blocks.append(Table("regime_exponents", caption, slopes, columns))
    return Section("Regimes compared", blocks)


def _seeds(table: pd.DataFrame) -> Section:
    words = (
        f"Each network was trained {table['seed'].nunique()} times, on one split, and attacked on the same "
        "images. Elsewhere on this page, distances and ratios are geometric means over the seeds, and shares "
        "and exponents are plain means. An interval joins that of the images with Student's t on the "
        "spread between seeds, so it is wide with two or three. A network is at chance if any seed is."
    )
    columns = network_columns(table) | {"Seed": text("seed"), "Accuracy": formats.accuracy()}
    columns |= figures({"Fooled": percent("success"), "MSE90 (95% interval)": distance_interval("mse90")})
    caption = "Each seed alone. These intervals cover the choice of images only."
    return Section("Training seeds", [words, Table("seeds", caption, table, columns, folded=True)])
