"""The one loop under every attack: slots that are refilled from a queue as images finish."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from advdim.attacks.rowwise import State, pick, take
from advdim.devices import out_of_memory
from advdim.models.contract import Logits
from advdim.progress import bar

T = TypeVar("T")
RESULTS = ("best", "distance", "steps", "fit", "rough")
GRAPH_WORTH = 4  # batches in the queue that repay recording a CUDA graph


class Rule(Protocol):
    """An attack's update. Every tensor in its state has one row per slot.

    The engine provides `best` (the smallest perturbation that fooled the model), its `distance`,
    `steps` (model passes so far), `fit` and `rough` (see `Search`), and `done`.
    """

    def start(self, problem: State) -> State:
        """The rule's own state for new problems."""

    def step(self, model: Logits, state: State) -> State:
        """The entries that change. It must not write into `state`."""


@dataclass
class Engine:
    slots: int
    fixed_shape: bool = False  # a GPU picks new kernels for each new shape, so idle slots are cheaper
    graphs: bool = False

    def retrying(self, work: Callable[[], T]) -> T:
        """Run `work`, with half the slots each time that it runs out of memory."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if self.slots == 1 or not out_of_memory(error):
                    raise
                self.slots //= 2

    def logits(self, model: Logits, images: Tensor) -> Tensor:
        with torch.no_grad():
            return self.retrying(lambda: torch.cat([model(part) for part in images.split(self.slots)]))

    def solve(self, rule: Rule, model: Logits, problem: State, *, capture: bool = False) -> State:
        """Run `rule` on every problem. `capture` promises that a step never waits for the host."""
        results = _blank(problem["x"])
        with torch.no_grad(), bar("Attacking", len(problem["x"])) as advance:
            self.retrying(lambda: self._drain(rule, model, problem, results, advance, capture))
        return {name: results[name] for name in RESULTS}

    def _drain(
        self,
        rule: Rule,
        model: Logits,
        problem: State,
        results: State,
        advance: Callable[[float], None],
        capture: bool,
    ) -> None:
        def admit(rows: Tensor) -> State:
            new = take(problem, rows)
            # Cloned, because refills write in place and a rule may use one tensor for two entries.
            own = {name: values.clone() for name, values in rule.start(new).items()}
            return new | _blank(new["x"]) | own | {"row": rows.clone()}

        def step(state: State) -> State:
            changes = {"steps": state["steps"] + 1} | rule.step(model, state)
            if self.fixed_shape:  # a finished slot idles until the next look, and must keep its result
                changes |= {k: pick(state["done"], state[k], changes[k]) for k in RESULTS if k in changes}
                changes["done"] = changes["done"] | state["done"]
            return state | changes

        queue = (~results["done"]).nonzero()[:, 0]
        if not len(queue):
            return
        state, queue = admit(queue[: self.slots]), queue[self.slots :]
        stepper: Callable[[State], State] = step
        if capture and self.graphs and len(queue) >= GRAPH_WORTH * self.slots:
            stepper, state = self._recorded(step, state)
        while True:
            for _ in range(2 if self.fixed_shape else 1):
                state = stepper(state)
            free = (state["done"] & (state["row"] >= 0)).nonzero()[:, 0]
            if not len(free):
                continue
            for name, values in results.items():
                values[state["row"][free]] = state[name][free]
            advance(len(free))
            state["row"][free] = -1
            rows, queue = queue[: len(free)], queue[len(free) :]
            if len(rows):
                for name, values in admit(rows).items():
                    state[name][free[: len(rows)]] = values
            busy = state["row"] >= 0
            if not busy.any():
                return
            if not self.fixed_shape and (size := _rounded_up(int(busy.sum()))) < len(busy):
                state = take(state, (~busy).argsort(stable=True)[:size])

    def _recorded(
        self, step: Callable[[State], State], state: State
    ) -> tuple[Callable[[State], State], State]:
        """`step` as a CUDA graph over fixed buffers, or `step` itself if the model cannot be recorded."""
        buffers = {name: values.clone() for name, values in state.items()}

        def in_place() -> None:
            changes = {k: v.clone() for k, v in step(buffers).items() if v is not buffers[k]}
            for name, values in changes.items():
                buffers[name].copy_(values)

        try:
            replay = record(lambda: step(state), in_place, state["x"].device)
        except RuntimeError as error:
            logging.getLogger(__name__).info("Running without a CUDA graph: %s", error)
            self.graphs = False
            return step, state

        def stepper(_: State) -> State:
            replay()
            return buffers

        return stepper, buffers


def record(
    warm_up: Callable[[], object], work: Callable[[], None], device: torch.device
) -> Callable[[], None]:
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            warm_up()
            # A wait for the host would abort the recording halfway. Find it while that is harmless.
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                warm_up()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
    return graph.replay


def _rounded_up(count: int) -> int:
    """To three binary digits. A CPU builds its kernels anew for each size of batch, which costs a step."""
    unit = 2 ** max(0, count.bit_length() - 3)
    return -(-count // unit) * unit


def _blank(x: Tensor) -> State:
    return {
        "best": torch.zeros_like(x),
        "distance": x.new_full((len(x),), torch.inf),
        "steps": x.new_zeros(len(x)),
        "fit": x.new_ones(len(x)),
        "rough": x.new_zeros(len(x), dtype=torch.bool),
        "done": x.new_zeros(len(x), dtype=torch.bool),
    }


def keep_best(state: State, delta: Tensor, distance: Tensor, fooled: Tensor) -> State:
    better = fooled & (distance < state["distance"])
    return {"best": pick(better, delta, state["best"]), "distance": distance.where(better, state["distance"])}
