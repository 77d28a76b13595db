"""A step at one batch size: its fixed buffers and, on a GPU, its recorded CUDA graph."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.graphs import Graphs
from advdim.attacks.engine.state import Rule, State
from advdim.bounds.budget import within
from advdim.models.contract import Logits

EAGER_STEPS = 2  # before a recording, which costs about two. The first also plans the kernels


@dataclass(frozen=True, eq=False)
class Network:
    """A model as the engine runs it."""

    logits: Logits
    recordable: bool = False
    precision: str = "float32"
    loss_scale: float = 1.0
    noise: float = 0.0  # squared sine of its gradient's error, which a search would take for curvature
    compiled: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        return self.logits(images)


@dataclass
class Stepper:
    rule: Rule
    network: Network
    constraints: Constraints
    state: State
    graphs: Graphs | None  # None if its steps are not recorded
    graph: torch.cuda.CUDAGraph | None = None
    taken: int = 0

    @classmethod
    def of(
        cls, rule: Rule, network: Network, constraints: Constraints, state: State, graphs: Graphs
    ) -> "Stepper":
        """Loaded with `state`. One that is recorded serves every later run of that rule and size."""
        if not (network.recordable and graphs.open):
            return cls(rule, network, constraints, state.map(torch.clone), None)
        key = (rule, network, constraints, tuple(values.shape for values in state.tensors()))
        if stepper := graphs.steppers.get(key):
            for buffer, values in zip(stepper.state.tensors(), state.tensors(), strict=True):
                buffer.copy_(values)
        else:
            stepper = graphs.steppers[key] = cls(rule, network, constraints, state.map(torch.clone), graphs)
        return stepper

    def step(self) -> Tensor:
        """Which slots are done, on the host.

        A recorded step answers for the step before, so that the host refills those slots while this one runs.
        """
        done = self.state.done
        if self.graphs and self.taken == EAGER_STEPS:
            self.graph = self.graphs.record(self._in_place, done.device)
        self.taken += 1
        if not self.graph:
            self._in_place()
            return done.cpu()
        answer = done.to("cpu", non_blocking=True, copy=True)
        arrived = torch.cuda.current_stream(done.device).record_event()
        self.graph.replay()
        arrived.synchronize()
        return answer

    def _in_place(self) -> None:
        """A rule assigns new tensors to its state. A graph needs the results in the buffers that it read."""
        state, buffers = self.state.map(lambda values: values), list(self.state.tensors())
        self.rule.update(self.network, self.constraints, state)
        if self.constraints.enough:
            state.done = state.done | within(state.found.distance, self.constraints.enough)
        state.found.steps, state.done = state.found.steps + ~self.state.done, state.done | self.state.done

        held = set(map(id, buffers))
        changed = [(a, b) for a, b in zip(buffers, state.tensors(), strict=True) if a is not b]
        for buffer, values in [(a, b.clone() if id(b) in held else b) for a, b in changed]:
            buffer.copy_(values)
