"""The one loop under every attack: slots that are refilled from a queue as their rows finish."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.state import Found, Rule, State
from advdim.attacks.engine.stepping import Network
from advdim.progress import bar

BUFFERS = 16  # image-sized tensors that a slot needs besides the model's activations
CPU_BYTES, CPU_SLOTS = 320 * 2**20, (4, 256)  # a larger batch only loses the caches
CPU_LEAST_BYTES = 2**32  # the fewest slots above must still fit into this
GPU_BYTES, GPU_SHARE = 16 * 2**30, 0.15  # a step this large hides its launches; the most of the card to take
GPU_SLOTS = (16, 2048)  # under 16, a step is no faster
REFILLS, SMALL_JOB = 4, 128  # a job fills its slots this often, so that few idle; a smaller one runs at once


def batch_sizes(device: torch.device, slots: int) -> tuple[int, ...]:
    """Descending from `slots`. A new size costs a CPU one step, so it has two for each doubling. On a GPU
    each makes cuDNN plan its kernels again, so there are three.
    """
    if device.type == "cpu":
        steps = {part << shift for shift in range(slots.bit_length()) for part in (1, 3)}
    else:
        steps = {2 ** ((slots * GPU_SLOTS[0]).bit_length() // 2), GPU_SLOTS[0]}
    return (slots, *sorted((size for size in steps if size < slots), reverse=True))


def slots_for(device: torch.device, activations: int, image: Tensor, attacks: int) -> int:
    """From sizes and never from timings, so that one machine always batches alike."""
    need = activations + BUFFERS * image.nbytes
    if device.type != "cuda":
        return min(CPU_SLOTS[1], max(CPU_BYTES // need, min(CPU_SLOTS[0], CPU_LEAST_BYTES // need), 1))
    fits = int(GPU_SHARE * devices.total_memory(device)) // need
    wanted = min(GPU_SLOTS[1], GPU_BYTES // need, max(attacks // REFILLS, min(2 * attacks - 1, SMALL_JOB)))
    return 2 ** (max(1, min(fits, max(GPU_SLOTS[0], wanted))).bit_length() - 1)


@dataclass
class Engine:
    sizes: tuple[int, ...]  # every pass through a model is padded to one of them
    counts: Counter[str] = field(default_factory=Counter)  # of the work done, for benchmarks and tests

    @property
    def slots(self) -> int:
        return self.sizes[0]

    def size_for(self, rows: int) -> int:
        return min((size for size in self.sizes if size >= rows), default=self.slots)

    def retrying[T](self, work: Callable[[], T]) -> T:
        """Run `work`, with half the slots each time that it runs out of memory."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if self.slots == 1 or not devices.out_of_memory(error):
                    raise
                self.sizes = (self.slots // 2, *(size for size in self.sizes if size < self.slots // 2))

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
    ) -> Found:
        """Run `count` rows of the queue, each an image `like` that one. `start` gives rows their state."""
        found = Found.nothing(like.expand(count, *like.shape))
        waiting = torch.ones(count, dtype=torch.bool)

        def there(indices: Tensor) -> Tensor:
            return (indices.pin_memory() if like.is_cuda else indices).to(like.device, non_blocking=True)

        def drain() -> None:
            queue = waiting.nonzero()[:, 0]
            size = self.size_for(
                max(1, len(queue) // 2) if 1 not in self.sizes else len(queue)
            )  # at least half full
            places = torch.arange(size)
            rows = queue[places % len(queue)]
            stepper = network.stepper(rule, constraints, start(there(rows)))
            rows, queue = rows.where(places < len(queue), -1), queue[size:]  # -1 marks an idle slot
            while busy := int((rows >= 0).sum()):
                if self.size_for(busy) < len(rows):
                    kept = (rows < 0).argsort(stable=True)[: self.size_for(busy)]
                    stepper, rows = (
                        network.stepper(rule, constraints, stepper.state.take(there(kept))),
                        rows[kept],
                    )
                self.counts.update({"steps": 1, "slot-steps": len(rows)})
                free = (stepper.step() & (rows >= 0)).nonzero()[:, 0]
                if not len(free):
                    continue
                found.put(there(rows[free]), stepper.state.found.take(there(free)))
                waiting[rows[free]], rows[free] = False, -1
                advance(len(free))
                if len(queue):
                    free = free[: len(queue)]
                    rows[free], queue = queue[: len(free)], queue[len(free) :]
                    stepper.state.put(there(free), start(there(rows[free])))

        if count:
            with torch.no_grad(), bar("Attacking", count) as advance:
                self.retrying(drain)
            self.counts["needed"] += int(found.steps.sum())
        return found
