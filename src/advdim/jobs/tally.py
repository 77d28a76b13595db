"""One count of progress for a run, though its jobs are started in several rounds."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from advdim.jobs.job import Job, in_order
from advdim.progress import bar, log_line


class Tally:
    """`later` are the jobs expected after the present round. Others of their kind may take their place."""

    def __init__(self, later: Sequence[Job], advance: Callable[[float], None]) -> None:
        self.later, self.advance = in_order(later), advance
        self.left: dict[str, float] = {}  # the weight of each job that is to come
        self.finished, self.weight_finished, self.shown = 0, 0.0, 0.0
        self.start = time.monotonic()

    def expect(self, waiting: Sequence[Job]) -> None:
        """A round begins. What was expected after the round before is now known."""
        self.left = {job.key: job.weight for job in waiting}
        self.left |= {job.key: job.weight for job in self.later if job.key not in self.left and not job.done}
        self.later = []

    def drop(self, job: Job) -> None:
        del self.left[job.key]

    def count(self, job: Job, seconds: float) -> None:
        self.finished += 1
        self.weight_finished += self.left.pop(job.key)
        share = self.weight_finished / ((self.weight_finished + sum(self.left.values())) or 1)
        self.advance(share - self.shown)
        self.shown = share
        left = timedelta(seconds=round((time.monotonic() - self.start) * (1 / (share or 1) - 1)))
        total = self.finished + len(self.left)
        log_line(f"Done {self.finished} of {total}: {job.name}, in {seconds:.0f} s. About {left} left.")


@contextmanager
def tallied(later: Sequence[Job] = ()) -> Iterator[Tally]:
    with bar("All jobs", 1) as advance:
        yield Tally(later, advance)
