"""Jobs are keyed by all that decides their result, so a finished one is never run twice."""

import errno
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from advdim import storage
from advdim.errors import InputError, first_line
from advdim.progress import bar, say

# Raise it whenever the same settings come to give another result, so that old work is not reused.
REVISION = 1


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    work: Callable[[Path], dict[str, Any]]  # writes its files into the folder and returns its notes
    needs: tuple["Job", ...] = ()
    cost: float = 1.0  # in gradients of one image
    subject: tuple[str, int] | None = None  # the backbone and resolution that those gradients go through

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


def job_folder(work: Path, kind: str, *parts: object) -> Path:
    return work / f"{kind}-{storage.key_of(REVISION, *parts)}"


def execute(jobs: Sequence[Job], *, strict: bool = False) -> dict[str, str]:
    """Run what is not done yet, in order. Returns the reason for each job that failed.

    A failure stops only the jobs that need its result. A full disk stops them all, and so does bad input
    if `strict`.
    """
    failures: dict[str, str] = {}
    waiting = [job for job in jobs if not job.done]
    with bar("All jobs", sum(job.weight for job in waiting)) as advance:
        for job in waiting:
            if missing := next((need for need in job.needs if not need.done), None):
                failures[job.name] = f"needs {missing.name}"
            elif not job.done:
                start = time.monotonic()
                try:
                    with bar(job.name, None):
                        notes = job.work(job.folder) | {"seconds": time.monotonic() - start}
                    storage.write_text(job.folder / "done.json", json.dumps(notes))
                    (job.folder / "progress.pt").unlink(missing_ok=True)
                except Exception as error:
                    no_room = isinstance(error, OSError) and error.errno in (
                        errno.ENOSPC,
                        errno.EDQUOT,
                        errno.EFBIG,
                    )
                    if no_room or (strict and isinstance(error, InputError)):
                        raise
                    failures[job.name] = f"{type(error).__name__}: {first_line(error)}"
                    say(f"Failed: {job.name}. {failures[job.name]}")
            advance(job.weight)
    return failures
