"""SimBA (Guo et al., 2019): try a step along one basis vector, either way, and keep it if it helps."""

from dataclasses import dataclass

import torch

from advdim.attacks.constraints import Constraints
from advdim.attacks.engine import keep_best
from advdim.attacks.goal import margin
from advdim.attacks.rowwise import State, pick, scaled, size
from advdim.attacks.subspaces import Subspace
from advdim.models.contract import Logits

STRIDE = 1_000_003  # a prime above any likely k, so that its multiples visit every basis vector in turn


@dataclass(frozen=True)
class SimBA:
    """Needs scores only. It searches the given subspace, or else the low frequencies.

    Without a `step`, each image finds one that would close its margin within the budget of `queries`.
    """

    queries: int = 10_000
    step: float | None = None


@dataclass(frozen=True)
class Probing:
    settings: SimBA
    constraints: Constraints
    basis: Subspace
    queries: int

    def start(self, problem: State) -> State:
        x = problem["x"]
        zero = x.new_zeros(len(x))
        return self.constraints.room(x) | {
            "delta": torch.zeros_like(x),
            "loss": margin(problem["logits"], problem),
            "turn": torch.randint(self.basis.k, zero.shape, device=x.device),
            "way": zero + 1,
            "stride": zero + (self.settings.step or 0.05),
            "response": zero,
        }

    def step(self, model: Logits, state: State) -> State:
        x, way = state["x"], state["way"]
        index = (state["turn"] * STRIDE % self.basis.k)[:, None]
        direction = self.basis.expand(x.new_zeros(len(x), self.basis.k).scatter_(1, index, 1.0)).view(x.shape)
        trial = state["delta"] + scaled(direction, way * state["stride"])
        clipped = trial.clamp(state["low"], state["high"])
        logits = model(self.constraints.point(x, clipped))
        loss = margin(logits, state)
        better = loss < state["loss"]
        if self.constraints.coupled:  # clipping would leave the subspace
            better &= size(clipped - trial) == 0
        fooled = better & (loss < -state["safety"])

        stride, steps = state["stride"], state["steps"] + 1
        change = (loss - state["loss"]).abs() / stride
        response = torch.lerp(state["response"], change, (1 / steps).clamp_min(0.02))
        if self.settings.step is None:
            moves = ((self.queries * 0.8 - steps) / 1.5).clamp(10, self.basis.k)
            wanted = state["loss"].clamp_min(state["safety"]) / (response * moves).clamp_min(1e-12)
            stride = torch.where(steps < 8, stride, wanted.clamp(stride * 0.8, stride * 1.25).clamp(1e-5, 2))
            # Near the boundary the wanted stride tends to 0, and would never cross it.
            stride = stride.maximum(state["stride"] * (steps > 50))
        onward = better | (way < 0)
        return keep_best(state, clipped, size(clipped, self.constraints.norm), fooled) | {
            "delta": pick(better, clipped, state["delta"]),
            "loss": loss.where(better, state["loss"]),
            "turn": state["turn"] + onward,
            "way": torch.where(onward, 1.0, -1.0),
            "stride": stride,
            "response": response,
            "done": fooled | (steps >= self.queries),
        }
