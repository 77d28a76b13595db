"""From finished jobs to a run's tables and files."""

import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from advdim import storage
from advdim.data.collection import Photo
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
    files = [publish(path, folder / "examples" / name) for name, path in by_name.items()]
    replace_outputs(folder, "examples", files)
    if not files or not len(rows):
        return rows
    by_network = {(s.model, s.regime, s.resolution, s.seed): s for s in subjects}

    def example(row: dict[Any, Any]) -> str | None:
        seed, target = (None if pd.isna(row.get(key)) else row[key] for key in ("seed", "target"))
        subject = by_network[row["model"], row["regime"], row["resolution"], seed]
        name = subject.example_name(row["file"], target)
        return f"examples/{name}" if name in by_name else None

    return rows.assign(example=[example(row) for row in rows.to_dict("records")])


def skipped_by(jobs: Iterable[Job]) -> dict[str, str]:
    """Why each photo that these shards left out could not be read."""
    return {name: why for job in jobs if job.done for name, why in job.notes["skipped"].items()}


def split_table(photos: Iterable[Photo]) -> pd.DataFrame:
    return pd.DataFrame(
        {"file": p.name, "label": p.label, "split": p.split, "digest": p.digest} for p in photos
    )
