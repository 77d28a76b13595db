"""The report that sets studies of different data sets side by side, as the paper does."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from advdim.analysis import curves, targeted
from advdim.analysis.loose import is_loose, marked
from advdim.analysis.scaling import scaling_table
from advdim.errors import InputError
from advdim.report import formats, localization, paper, scaling, untargeted
from advdim.report.blocks import Block, Report, Section, Table
from advdim.report.formats import fixed, text
from advdim.report.robustness import picks_of
from advdim.runs import pairing
from advdim.runs.run import Run


def are_of_different_data(runs: list[Run]) -> bool:
    """Then there are no photos to compare them on."""
    first, *others = runs
    studies = all(run.summary["kind"] == "study" and "samples" in run.tables for run in runs)
    return studies and not all(pairing.of_one_data_set(first, run) for run in others)


def names_of(runs: list[Run]) -> list[str]:
    """Each data set's own name, or the runs' folders if those do not tell them apart."""
    sources = [run.summary["data"]["source"] for run in runs]
    names = [
        run.summary["settings"].get("preset") or Path(s).name for run, s in zip(runs, sources, strict=True)
    ]
    return names if len(set(names)) == len(runs) and all(names) else [str(run.folder) for run in runs]


def side_by_side(runs: list[Run]) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """The summary and the rows. Each row has the column `data_set`."""
    if len({run.summary["settings"]["norm"] for run in runs}) > 1:
        raise InputError("The attacks differ: these studies are in different norms.")
    named = dict(zip(names_of(runs), runs, strict=True))
    parts: dict[str, list[pd.DataFrame]] = {"samples": [], "most_robust": [], "localization": []}
    for name, run in named.items():
        for kind, rows in (run.tables | {"most_robust": picks_of(run)}).items():
            if kind in parts:
                parts[kind].append(rows.assign(data_set=name))
    summary = {
        "kind": "data_sets",
        "runs": [str(run.folder) for run in runs],
        "data_sets": {name: run.summary["data"] for name, run in named.items()},
    }
    return summary, {kind: pd.concat(own, ignore_index=True) for kind, own in parts.items() if own}


def _each(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Without the columns that only another data set has."""
    return {
        str(name): own.drop(columns=[c for c in own if c != "target" and own[c].isna().all()])
        for name, own in rows.groupby("data_set", sort=False)
    }


def _stacked(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["data_set"]).reset_index("data_set").reset_index(drop=True)


def _description(data_sets: dict[str, Any]) -> Table:
    """The paper's Table I."""
    records = []
    for name, data in data_sets.items():
        sizes = [sum(counts.values()) for counts in data["counts"].values()]
        per_class = f"{min(sizes)}" if min(sizes) == max(sizes) else f"{min(sizes)} to {max(sizes)}"
        about = {"data_set": name, "classes": len(sizes), "images": data["images"], "per_class": per_class}
        records.append(about | {"short_side": data["short_side"]["median"]})
    headings = ("Data set", "Classes", "Images", "In each class", "Median short side, px")
    table = pd.DataFrame(records)
    return Table("data_sets", "The data sets.", table, dict(zip(headings, map(text, table), strict=True)))


def _localization(rows: pd.DataFrame) -> Table:
    """The paper's Table II."""
    tables = {
        name: localization.paper_table(localization.estimates(own)) for name, own in _each(rows).items()
    }
    data = _stacked({name: table.data for name, table in tables.items()})
    columns = {"Data set": text("data_set"), "": text("set")}
    columns |= {f"{r} px": fixed(f"{r} px", ".3f") for r in sorted(rows["resolution"].unique())}
    return replace(next(iter(tables.values())), data=data, columns=columns)


def _grids(samples: paper.Sets, picks: paper.Sets) -> list[Table]:
    """The paper's Tables III to V."""
    grids = []
    for place, (name, rows) in enumerate(samples.items(), 1):
        table = curves.network_table(rows).merge(picks[name], how="left")
        table["most_robust"] = table.pop("data_set").notna()
        grids.append(untargeted.grid_table(table, f"grid_{place}", f" on {name}"))
    return grids


def report(run: Run) -> Report:
    samples, picks = _each(run.samples), _each(run.tables["most_robust"])
    best = {name: picks[name].merge(rows) for name, rows in samples.items()}
    exponents = _stacked({name: scaling_table(rows) for name, rows in samples.items()})
    blocks: list[Block] = [*paper.rate_plots(best), *_grids(samples, picks)]
    terminal, results = None, {"results": _stacked({n: curves.network_table(r) for n, r in samples.items()})}
    if len(exponents):
        columns = {"Data set": text("data_set"), "Model": text("model"), "Regime": text("regime")}
        caption = "Slope of ln MSE90 on ln n, with a 95% interval."
        terminal = Table("scaling", caption, exponents, columns | {"Exponent": scaling.EXPONENT})
        blocks.append(terminal)
        results["scaling"] = exponents
    sections = [Section("Untargeted attacks", blocks)]

    overheads = {
        name: targeted.overhead_table(rows) for name, rows in best.items() if len(targeted.pools(rows))
    }
    if overheads:
        blocks = [*paper.case_plots(best, overheads), paper.overhead_grid(overheads)]
        sections.append(Section("Targeted attacks", blocks))
        results["overhead"] = _stacked(overheads)
    if "localization" in run.tables:
        sections.append(Section("Localization", [_localization(run.tables["localization"])]))
    sections.append(Section("Data", [_description(run.summary["data_sets"])]))

    studies = marked(f"These are studies of {formats.listing(samples)}", is_loose(run.samples))
    answer = f"{studies}. {scaling.sentence(exponents)}".rstrip()
    records = {name: table.to_dict("records") for name, table in results.items()}
    return Report("Data sets side by side", answer, sections, records, terminal)
