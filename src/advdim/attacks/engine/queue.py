"""The one loop under every attack: slots that are refilled from a queue as their rows finish."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.graphs import Graphs
from advdim.attacks.engine.state import Found, Rule, State
from advdim.attacks.engine.stepping import Network, Stepper
from advdim.progress import bar

IDLE = -1  # in place of the row that a slot holds
log = logging.getLogger(__name__)


@dataclass
class Engine:
    sizes: tuple[int, ...]  # every pass through a model is padded to one of them
    counts: Counter[str] = field(default_factory=Counter)  # of the work done
    graphs: Graphs = field(default_factory=Graphs)
    retries: bool = False  # a call further out will handle a lack of memory

    @property
    def slots(self) -> int:
        return self.sizes[0]

    def size_for(self, rows: int, passes: int = 1) -> int:
        """The least number of slots that holds these `rows`, if each takes so many `passes` in a step."""
        fitting = [size for size in self.sizes if size >= rows * passes]
        return max(1, min(fitting, default=self.slots) // passes)

    def retrying[T](self, work: Callable[[], T]) -> T:
        """Run `work`, with half the slots each time that it runs out of memory."""
        if self.retries:  # a step may call `map`, and graphs cannot be released in the middle of a step
            return work()
        while True:
            self.retries = True
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if self.slots == 1 or not devices.out_of_memory(error):
                    raise
            finally:
                self.retries = False
            self.halve()

    def halve(self) -> None:
        half = max(1, self.slots // 2)
        log.info("Out of memory: going on in batches of %d", half)
        self.sizes = (half, *(size for size in self.sizes if size < half))
        self.graphs.release()

    def map(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """`function` of any number of rows, in batches of the engine's sizes."""

        def padded(*parts: Tensor) -> Tensor:
            count = len(parts[0])
            if missing := self.size_for(count) - count:
                parts = tuple(torch.cat([p, p[-1:].expand(missing, *p.shape[1:])]) for p in parts)
            return function(*parts)[:count]

        def cuts() -> list[int]:
            full, rest = divmod(len(tensors[0]), self.slots)
            parts = [self.slots] * full
            while rest:  # where every number is a sum of sizes, no query is spent on padding
                parts.append(max(size for size in self.sizes if size <= rest) if 1 in self.sizes else rest)
                rest -= parts[-1]
            return parts

        return self.retrying(lambda: torch.cat(list(map(padded, *(t.split(cuts()) for t in tensors)))))

    def run(
        self,
        rule: Rule,
        network: Network,
        constraints: Constraints,
        start: Callable[[Tensor], State],
        like: Tensor,
        count: int,
        passes: int = 1,
    ) -> Found:
        """Run `count` rows of the queue, each an image `like` that one. `start` gives rows their state.

        In each step, a row takes so many `passes` through the network, in one batch.
        """
        found = Found.nothing(like.expand(count, *like.shape))
        if count:
            self.counts.update({network.precision: count, "compiled": count * network.compiled})
            stepper_for = partial(Stepper.of, rule, network, constraints, graphs=self.graphs)
            with torch.no_grad(), bar("Attacking", count) as advance:
                queue = _Queue(self, passes, stepper_for, start, found, advance)
                self.retrying(queue.drain)
        return found


@dataclass
class _Queue:
    """The host keeps the books, so that it never has to ask the device which row a slot holds."""

    engine: Engine
    passes: int
    stepper_for: Callable[[State], Stepper]
    start: Callable[[Tensor], State]
    found: Found
    advance: Callable[[int], object]

    def __post_init__(self) -> None:
        self.unfinished = torch.ones(len(self.found.steps), dtype=torch.bool)

    def drain(self) -> None:
        """After a lack of memory, it takes up the rows that are unfinished."""
        engine, waiting = self.engine, self.unfinished.nonzero()[:, 0]
        exact_fit = 1 in engine.sizes  # or else the slots start at least half full
        size = engine.size_for(len(waiting) if exact_fit else max(1, len(waiting) // 2), self.passes)
        places = torch.arange(size)
        rows = waiting[places % len(waiting)]
        stepper = self.stepper_for(self.start(self.on_device(rows)))
        rows, waiting = rows.where(places < len(waiting), IDLE), waiting[size:]

        while busy := int((rows != IDLE).sum()):
            if (size := engine.size_for(busy, self.passes)) < len(rows):
                kept = (rows == IDLE).argsort(stable=True)[:size]
                stepper, rows = self.stepper_for(stepper.state.take(self.on_device(kept))), rows[kept]
            free = (stepper.step() & (rows != IDLE)).nonzero()[:, 0]
            engine.counts.update(steps=1, replayed=int(bool(stepper.graph)), slots=len(rows), busy=busy)
            if len(free):
                self.collect(stepper.state, rows, free)
                waiting = self.refill(stepper.state, rows, free, waiting)

    def collect(self, state: State, rows: Tensor, free: Tensor) -> None:
        self.found.put(self.on_device(rows[free]), state.found.take(self.on_device(free)))
        self.unfinished[rows[free]], rows[free] = False, IDLE
        self.advance(len(free))

    def refill(self, state: State, rows: Tensor, free: Tensor, waiting: Tensor) -> Tensor:
        """Returns the rows that still wait."""
        if len(free := free[: len(waiting)]):
            rows[free] = waiting[: len(free)]
            state.put(self.on_device(free), self.start(self.on_device(rows[free])))
        return waiting[len(free) :]

    def on_device(self, indices: Tensor) -> Tensor:
        steps = self.found.steps
        return (indices.pin_memory() if steps.is_cuda else indices).to(steps.device, non_blocking=True)
