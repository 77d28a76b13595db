"""Jobs are keyed by all that decides their result, so a finished one is never run twice.

A job counts as finished only while its files, and those of the jobs that it needs, are as it left them.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from advdim import storage
from advdim.runs.run import REVISIONS

PROGRESS = "progress.pt"  # where a long job keeps its state until it is done
RECORD = "done.json"  # its notes, the digest of each of its files, and the stamp of each job that it needs
ROWS = "rows.parquet"
type Work = Callable[[Path], dict[str, Any]]  # writes a job's files into its folder, and returns its notes


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    work: Work
    needs: tuple["Job", ...] = ()
    cost: float = 1.0  # in gradients of one image
    subject: tuple[str, int] | None = None  # the backbone and resolution that those gradients go through

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def done(self) -> bool:
        record = _record(self.folder)
        return (
            "files" in record
            and all(
                storage.current_digest(self.folder / name) == digest
                for name, digest in record["files"].items()
            )
            and all(need.done for need in self.needs)
            and record["needs"] == [need.stamp for need in self.needs]
        )

    @property
    def notes(self) -> dict[str, Any]:
        return _record(self.folder).get("notes", {})

    @property
    def stamp(self) -> str:
        """Of its result, which on a GPU may differ when it is computed again."""
        return storage.key_of(_record(self.folder).get("files"), self.notes | {"seconds": None})

    @property
    def weight(self) -> float:
        return self.cost * (self.subject[1] ** 2 if self.subject else 64**2)

    def run(self) -> dict[str, Any]:
        start = time.monotonic()
        return self.work(self.folder) | {"seconds": time.monotonic() - start}

    def mark_done(self, notes: dict[str, Any]) -> None:
        files = {
            path.relative_to(self.folder).as_posix(): storage.current_digest(path)
            for path in self.folder.rglob("*")
            if path.is_file() and path.name not in (RECORD, PROGRESS) and not path.name.startswith(".")
        }
        record = {"notes": notes, "files": files, "needs": [need.stamp for need in self.needs]}
        storage.write_text(self.folder / RECORD, json.dumps(record))
        (self.folder / PROGRESS).unlink(missing_ok=True)

    def reset(self) -> None:
        """Before it runs again, so that no file of its last result passes for one of the next."""
        _erase(self.folder)


def _record(folder: Path) -> dict[str, Any]:
    return storage.read_json(folder / RECORD, dict)


def _erase(folder: Path) -> None:
    """A job's record and the files that it lists. A network stays until another takes its place."""
    files = _record(folder).get("files", {})
    (folder / RECORD).unlink(missing_ok=True)
    for path in (folder / name for name in files if not name.endswith(".safetensors")):
        if path.resolve().is_relative_to(folder.resolve()):
            path.unlink(missing_ok=True)


def forget_results(work: Path) -> None:
    """Have every job in `work` computed again, except those that train a network."""
    for record in list(work.glob(f"*-{'[0-9a-f]' * storage.KEY_LENGTH}/{RECORD}")):
        if not any(record.parent.glob("*.safetensors")):
            _erase(record.parent)


def job_folder(work: Path, kind: str, *parts: object) -> Path:
    return work / f"{kind}-{storage.key_of(REVISIONS.get(kind, 1), *parts)}"


def in_order(jobs: Sequence[Job]) -> list[Job]:
    """Each job once, after all that it needs."""
    ordered: dict[str, Job] = {}

    def add(job: Job) -> None:
        if job.key not in ordered:
            for need in job.needs:
                add(need)
            ordered[job.key] = job

    for job in jobs:
        add(job)
    return list(ordered.values())


class Lazy[T]:
    """A value that each process makes for itself on first use, so that it never travels with a job."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.make = make

    @cached_property
    def value(self) -> T:
        return self.make()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lazy, (self.make,)
