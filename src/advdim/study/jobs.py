"""Jobs are keyed by all that decides their result, so a finished one is never run twice."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from advdim import storage

T = TypeVar("T")
# By kind of job, from 1. Raise one whenever the same settings come to give another result, so that old
# work is not reused.
REVISIONS = {"attack": 3}
PROGRESS = "progress.pt"  # where a long job keeps its state until it is done


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    work: Callable[[Path], dict[str, Any]]  # writes its files into the folder and returns its notes
    needs: tuple["Job", ...] = ()
    cost: float = 1.0  # in gradients of one image
    subject: tuple[str, int] | None = None  # the backbone and resolution that those gradients go through
    gpu: bool = True  # whether it takes one, in a run on GPUs
    cpus: int = 4  # the most that it gains from

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def done(self) -> bool:
        return (self.folder / "done.json").exists()

    @property
    def notes(self) -> dict[str, Any]:
        return json.loads((self.folder / "done.json").read_text(encoding="utf-8"))

    @property
    def weight(self) -> float:
        return self.cost * (self.subject[1] ** 2 if self.subject else 64**2)

    def run(self) -> dict[str, Any]:
        start = time.monotonic()
        return self.work(self.folder) | {"seconds": time.monotonic() - start}

    def mark_done(self, notes: dict[str, Any]) -> None:
        storage.write_text(self.folder / "done.json", json.dumps(notes))
        (self.folder / PROGRESS).unlink(missing_ok=True)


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


class Lazy(Generic[T]):
    """A value that each process makes for itself on first use, so that it never travels with a job."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.make = make

    @cached_property
    def value(self) -> T:
        return self.make()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lazy, (self.make,)
