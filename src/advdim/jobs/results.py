"""From finished jobs to a run's tables and files."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from advdim import storage
from advdim.jobs.attacking import example_name
from advdim.jobs.job import Job
from advdim.jobs.workbench import Subject
from advdim.runs.run import replace_outputs


def gather(jobs: Sequence[Job], name: str = "rows") -> pd.DataFrame:
    """The rows of `jobs`, or none at all if any of them failed: half a network's rows would mislead."""
    if not all(job.done for job in jobs):
        return pd.DataFrame()
    last = [job for job in jobs if name == "rows" and job.notes.get("replaces_rows")]
    replaced = {need.key for job in last for need in job.needs}
    paths = [job.folder / f"{name}.parquet" for job in jobs if job.key not in replaced]
    return stacked([pd.read_parquet(path) for path in paths if path.exists()])


def stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    full = [table for table in tables if len(table)]
    return pd.concat(full, ignore_index=True) if full else pd.DataFrame()


def publish(source: Path, destination: Path) -> Path:
    """Show a finished file under a readable name, at no cost in space where the file system has links."""
    with storage.atomic(destination) as scratch:
        try:
            os.link(source, scratch)
        except OSError:
            shutil.copyfile(source, scratch)
    return destination


def publish_examples(
    folder: Path, subjects: Sequence[Subject], jobs: Sequence[Job], rows: pd.DataFrame
) -> pd.DataFrame:
    """Gather the saved examples under `examples/`, and name each in its row."""
    # A later job's example of one name is the smaller.
    by_name = {
        path.name: path for job in jobs if job.done for path in (job.folder / "examples").glob("[!.]*")
    }
    files = list(by_name.values())
    replace_outputs(folder, "examples", [publish(path, folder / "examples" / path.name) for path in files])
    if not files or not len(rows):
        return rows
    saved, by_title = (
        set(by_name),
        {(s.model, s.regime, s.resolution, s.seed): s for s in subjects},
    )
    names = [
        example_name(
            r["file"],
            by_title[r["model"], r["regime"], r["resolution"], None if pd.isna(r.get("seed")) else r["seed"]],
            None if pd.isna(r["target"]) else r["target"],
        )
        for r in rows.to_dict("records")
    ]
    return rows.assign(example=[f"examples/{name}" if name in saved else None for name in names])
