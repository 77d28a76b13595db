"""Work on many photos is cut into shards. Each is a job, and so is stored as it finishes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from advdim.data.collection import Photo
from advdim.data.decoding import Read
from advdim.jobs.job import Job
from advdim.jobs.workbench import Subject, Workbench


@dataclass(frozen=True)
class Shard:
    bench: Workbench
    subject: Subject
    start: int  # the place of its first photo
    photos: Sequence[Photo]
    following: Sequence[Photo]

    @property
    def key(self) -> tuple[object, ...]:
        """All of it that decides a result."""
        subject = self.subject
        photos = [(photo.name, photo.digest, subject.outputs.get(photo.label or "")) for photo in self.photos]
        return subject.key, subject.title, photos

    def read(self) -> Read:
        return self.bench.read(self.subject, self.photos, self.following)

    def job(
        self,
        purpose: str,
        folder: Path,
        work: Callable[[Read, Path], dict[str, Any]],
        cost_of_each: float,
        *needs: Job | None,
    ) -> Job:
        """`work` gets the readable photos, if there are any. The job's notes name the others."""

        def run(folder: Path) -> dict[str, Any]:
            read = self.read()
            return (work(read, folder) if read.photos else {}) | {"skipped": read.skipped}

        name = f"{purpose}: {self.subject.title}, images {self.start + 1}-{self.start + len(self.photos)}"
        return self.subject.job(name, folder, run, len(self.photos) * cost_of_each, *needs)


def shards_of(bench: Workbench, subject: Subject, photos: Sequence[Photo], size: int) -> list[Shard]:
    return [
        Shard(bench, subject, start, photos[start : start + size], photos[start + size : start + 2 * size])
        for start in range(0, len(photos), size)
    ]
