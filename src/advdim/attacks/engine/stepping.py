"""A step at one batch size: its fixed buffers and, on a GPU, its recorded CUDA graph."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.state import Rule, State
from advdim.bounds.budget import within
from advdim.devices import out_of_memory
from advdim.models.contract import Logits

KEPT_STEPPERS = 9  # three sizes of three rules; older ones give their buffers back


@dataclass(eq=False)
class Network:
    """A model as the engine runs it. Its graphs live as long as it does."""

    logits: Logits
    recordable: bool = False
    precision: str = "float32"
    loss_scale: float = 1.0
    noise: float = 0.0  # squared sine of its gradient's error, which a search would take for curvature
    steppers: dict[object, "Stepper"] = field(default_factory=dict)

    def __call__(self, images: Tensor) -> Tensor:
        return self.logits(images)

    @cached_property
    def pool(self) -> Any:
        """Graphs never run at once and keep nothing between steps, so they share their memory."""
        return torch.cuda.graph_pool_handle()

    def stepper(self, rule: Rule, constraints: Constraints, state: State) -> "Stepper":
        """The stepper of that rule and size, loaded with `state`."""
        key = (rule, constraints, tuple(values.shape for values in state.tensors()))
        if stepper := self.steppers.pop(key, None):
            for buffer, values in zip(stepper.state.tensors(), state.tensors(), strict=True):
                buffer.copy_(values)
        else:
            # The stepper gets a network with no steppers, or the cycle would hold its memory past our end.
            bare = Network(self.logits, False, self.precision, self.loss_scale, self.noise)
            pool = self.pool if self.recordable else None
            stepper = Stepper(partial(_update, rule, bare, constraints), state.map(torch.clone), pool)
        if self.recordable:
            self.steppers = dict([*self.steppers.items(), (key, stepper)][-KEPT_STEPPERS:])
        return stepper


def _update(rule: Rule, model: Logits, constraints: Constraints, state: State) -> None:
    rule.update(model, constraints, state)
    if constraints.enough:
        state.done = state.done | within(state.found.distance, constraints.enough)


@dataclass
class Stepper:
    update: Callable[[State], None]
    state: State
    pool: Any  # None if steps are not recorded
    graph: Any = None
    warm: bool = False

    def step(self) -> Tensor:
        """Which slots are done, on the host.

        A recorded step answers for the step before, so that the host refills those slots while this one runs.
        """
        if self.warm and self.pool and not self.graph:
            try:
                self.graph = record(self._in_place, self.pool, self.state.done.device)
            except RuntimeError as error:
                if out_of_memory(error):
                    raise
                logging.getLogger(__name__).info("Running without a CUDA graph: %s", error)
                self.pool = None
        if not self.graph:  # the first step plans its kernels, which a recording cannot do
            self._in_place()
            self.warm = True
            return self.state.done.cpu()
        done, arrived = (
            self.state.done.to("cpu", non_blocking=True, copy=True),
            marker(self.state.done.device),
        )
        self.graph.replay()
        arrived()
        return done

    def _in_place(self) -> None:
        state, buffers = self.state.map(lambda values: values), list(self.state.tensors())
        self.update(state)
        state.found.steps, state.done = state.found.steps + ~self.state.done, state.done | self.state.done
        held = set(map(id, buffers))
        changed = [(a, b) for a, b in zip(buffers, state.tensors(), strict=True) if a is not b]
        for buffer, values in [(a, b.clone() if id(b) in held else b) for a, b in changed]:
            buffer.copy_(values)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all recordings, since cuBLAS keeps a workspace for each stream that it has seen."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream), torch.enable_grad():  # which it must not take from a graph's pool
        x = torch.ones(16, 16, device=device, requires_grad=True)
        torch.nn.functional.linear(x, x, x[0]).sum().backward()
    stream.synchronize()
    return stream


def marker(device: torch.device) -> Callable[[], None]:
    """A function that waits for the work that is queued on `device` now."""
    return (
        torch.cuda.current_stream(device).record_event().synchronize
        if device.type == "cuda"
        else lambda: None
    )


def record(work: Callable[[], None], pool: Any, device: torch.device) -> Any:
    """`torch.cuda.graph` would also empty the allocator's cache, which costs more than the recording."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph


def never_waits(work: Callable[[], object], device: torch.device) -> bool:
    """Whether `work` can be recorded. A wait for the host would abort a recording halfway."""
    if device.type != "cuda":
        return False
    mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        work()
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return True
