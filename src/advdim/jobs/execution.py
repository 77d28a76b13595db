"""Running jobs, each after those that it needs, in this process or on a pool of workers."""

import errno
import heapq
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from graphlib import TopologicalSorter
from typing import Any, Protocol

from advdim import devices
from advdim.errors import InputError, first_line
from advdim.jobs.job import Job, in_order
from advdim.jobs.tally import Tally, tallied
from advdim.progress import bar, say

logger = logging.getLogger(__name__)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
type Outcome = dict[str, Any] | Exception  # a job's notes, or why it failed


class GpuLost(RuntimeError):
    """A job's error has left its process unable to use the GPU."""


class Pool(Protocol):
    def load(self, jobs: Sequence[Job]) -> None:
        """Take the jobs that the calls below name by their place."""

    def start(self, place: int) -> None:
        """All that this job needs is done."""

    def finish(self) -> tuple[int, Outcome]:
        """Wait for any job that was started."""


class InProcess:
    """One job at a time, the earliest in the plan first, so that a network's jobs run together.

    Only a new process gets a lost GPU back. The later jobs then fail untried, and name the one that lost it.
    """

    lost_by: str | None = None

    def load(self, jobs: Sequence[Job]) -> None:
        self.jobs, self.ready = jobs, list[int]()

    def start(self, place: int) -> None:
        heapq.heappush(self.ready, place)

    def finish(self) -> tuple[int, Outcome]:
        place = heapq.heappop(self.ready)
        job = self.jobs[place]
        if self.lost_by:
            return place, GpuLost(f"Not tried, since the GPU failed in '{self.lost_by}'. Run this again.")
        logger.info("Running: %s, in %s", job.name, job.folder)
        with bar(job.name, None):
            outcome = attempt(job)
        if isinstance(outcome, GpuLost):
            self.lost_by = job.name
        return place, outcome


def attempt(job: Job) -> Outcome:
    try:
        return job.run()
    except Exception as error:  # a job runs the user's model, and its failure must not stop the others
        if not devices.gpu_is_lost():
            return error
        lost = GpuLost(first_line(error))
        lost.__cause__ = error
        return lost


def execute(
    jobs: Sequence[Job], pool: Pool | None = None, *, strict: bool = False, tally: Tally | None = None
) -> dict[str, str]:
    """Run what is not done yet. Returns the reason for each job that failed.

    A failure stops only the jobs that need its result. A full disk stops them all, and so does bad input
    if `strict`. Only this process marks a job as done, so a worker's second try adds nothing twice.
    """
    every = in_order(jobs)
    waiting = [job for job in every if not job.done]
    logger.info("%d jobs to run, and %d whose results are reused", len(waiting), len(every) - len(waiting))
    places = {job.key: place for place, job in enumerate(waiting)}
    order = TopologicalSorter(
        {job.key: [need.key for need in job.needs if need.key in places] for job in waiting}
    )
    order.prepare()
    pool, running, reasons = pool or InProcess(), 0, dict[str, str]()
    pool.load(waiting)
    with nullcontext(tally) if tally else tallied() as tally:
        tally.expect(waiting)
        while True:
            for place in sorted(places[key] for key in order.get_ready()):
                waiting[place].reset()
                pool.start(place)
                running += 1
            if not running:
                break
            (place, outcome), running = pool.finish(), running - 1
            job = waiting[place]
            if not isinstance(outcome, Exception):
                job.mark_done(outcome)
                logger.info("Finished: %s, with %s", job.name, outcome)
                order.done(job.key)
                tally.count(job, outcome["seconds"])
            elif getattr(outcome, "errno", None) in NO_ROOM or (strict and isinstance(outcome, InputError)):
                raise outcome
            else:
                reasons[job.key] = f"{type(outcome).__name__}: {first_line(outcome)}"
                say(f"Failed: {job.name}. {reasons[job.key]}")
                logger.debug("The traceback of %s", job.name, exc_info=outcome)
                tally.drop(job)
    return {job.name: reasons.get(job.key) or _why_undone(job) for job in every if not job.done}


def _why_undone(job: Job) -> str:
    need = next((need for need in job.needs if not need.done), None)
    return f"needs {need.name}" if need else "its files changed during the run"
