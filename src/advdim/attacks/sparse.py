"""The search's step in L1 and L0.

Large changes to single values are far from linear. Gradients are therefore averaged over steps, and the
perturbation's size follows the secant from the clean image and not the gradient.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from advdim.attacks.geometry import Geometry, Move, movable
from advdim.attacks.rowwise import TINY, State, bisect, on_grid_, per_image, scaled, size


def _secant(state: State, move: Move, amount: Tensor) -> Tensor:
    """How much more of `amount` would close the margin, at the rate achieved so far."""
    return amount * move.wanted / (state["gap"] - move.wanted).clamp_min(0.1 * state["gap"])


@dataclass(frozen=True)
class Manhattan(Geometry):
    """L1: a gradient step, then the soft threshold that meets a budget."""

    patience: ClassVar[float] = 1.5
    overshoot: ClassVar[float] = 0.0

    def move(self, state: State, move: Move) -> State:
        delta, total, searching = state["delta"], size(state["delta"], "l1"), move.forget > 0
        slope = size(move.gradient * movable(state, move.gradient), "linf").clamp_min(TINY)
        memory = torch.lerp(state["memory"], scaled(move.gradient, 1 / slope), 0.3)
        more = (_secant(state, move, total) * torch.where(searching, 0.5, 1.0)).clamp(
            -0.2 * total, move.reach * total
        )
        budget = torch.where(total > 0, total + more, (move.wanted / slope).clamp(max=10))
        if self.constraints.quantize:
            budget = budget + (move.wanted > 0) * (more < 1 / 255) / 255
        stride = (1.5 * move.forget + 0.003) * (move.reach > 0) * total.clamp(max=1).where(total > 0, 1.0)
        # A landing hardly steps, so it grows by scaling.
        growth = (budget / total.clamp_min(TINY)).clamp(1, 2).where(~searching, 1.0)
        wish = scaled(delta - scaled(memory, stride), growth)

        def cut(threshold: Tensor) -> Tensor:
            level = per_image(threshold, wish)
            kept = wish - wish.clamp(-level, level)
            kept = on_grid_(kept) if self.constraints.quantize else kept
            return kept.clamp_(state["low"], state["high"])

        threshold = bisect(lambda t: size(cut(t), "l1") <= budget, 0 * total, size(wish, "linf"), 16)
        return {"delta": cut(threshold), "memory": memory, "bend": torch.ones_like(total)}


@dataclass(frozen=True)
class Sparse(Geometry):
    """L0: gradient steps add up in `memory`, and only its most useful values are applied."""

    patience: ClassVar[float] = 1.6
    overshoot: ClassVar[float] = 0.0

    def resume(self, state: State, delta: Tensor) -> State:
        return {"delta": delta, "memory": delta}

    def move(self, state: State, move: Move) -> State:
        delta, count = state["delta"], size(state["delta"], "l0")
        room = torch.where(move.gradient > 0, -state["low"], state["high"])
        pull = move.gradient * room
        stride = (0.5 * move.forget + 0.04) * (move.reach > 0) / size(pull, "linf").clamp_min(TINY)
        fading = torch.where(delta == 0, 0.75, 1.0)
        memory = (state["memory"] * fading - scaled(pull, stride)).clamp_(
            1.5 * state["low"], 1.5 * state["high"]
        )
        change = memory.clamp(state["low"], state["high"])
        if self.constraints.quantize:
            change = on_grid_(change)

        secant = _secant(state, move, count)
        more = torch.where(
            move.wanted > 0,
            (secant / 2).minimum(move.reach * count).ceil().clamp_min(1),
            secant.maximum(-0.2 * count).floor(),
        )
        # It never pays to search among more values than the best example changes.
        count = (count + more * (move.reach > 0)).minimum(state["distance"] - 1).clamp(1, delta[0].numel())
        score = memory.abs().flatten(1)
        least = score.topk(int(count.max())).values.gather(1, count.long()[:, None] - 1)
        return {
            "delta": change * (score >= least).view(delta.shape),
            "memory": memory,
            "bend": torch.ones_like(count),
        }
