"""Square (Andriushchenko et al., 2020), with a radius that follows the boundary to a minimum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints import Constraints
from advdim.attacks.engine import keep_best
from advdim.attacks.goal import margin
from advdim.attacks.rowwise import TINY, State, per_image, pick, scaled, size
from advdim.models.contract import Logits

RESIZE_EVERY = 12


@dataclass(frozen=True)
class Square:
    """Needs scores only: random search that rewrites one square at a time, in L2 or L-infinity."""

    queries: int = 5000


@dataclass(frozen=True)
class Squares:
    """A problem with a `radius` is searched at that radius alone, as the spot check does."""

    constraints: Constraints
    queries: int

    def start(self, problem: State) -> State:
        x = problem["x"]
        stripes = torch.randn_like(x[:, :, :1]).sign().expand_as(x)
        first = 0.01 * size(stripes, self.constraints.norm)
        return self.constraints.room(x) | {
            "pattern": stripes,
            "length": problem.get("radius", first),
            "loss": torch.full_like(first, torch.inf),
        }

    def _window(self, state: State) -> Tensor:
        """A square with a random sign in each channel; it shrinks as the queries are spent."""
        count, channels, height, width = state["x"].shape
        device = state["x"].device
        share = 0.3 * 0.5 ** (9 * (state["steps"] / self.queries).sqrt())
        side = (share * height * width).sqrt().round().clamp(1, min(height, width))[:, None]

        def span(length: int) -> Tensor:
            corner = (torch.rand_like(side) * (length - side + 1)).floor()
            offset = torch.arange(length, device=device) - corner
            return (offset >= 0) & (offset < side)

        inside = span(height)[:, None, :, None] & span(width)[:, None, None, :]
        return inside * torch.randn(count, channels, 1, 1, device=device).sign()

    def step(self, model: Logits, state: State) -> State:
        norm, pattern, window = self.constraints.norm, state["pattern"], self._window(state)
        if norm == "linf":
            changed = torch.where(window != 0, window, pattern)
        else:
            changed = pattern + window * per_image(0.7 * size(pattern) / pattern[0].numel() ** 0.5, window)
        # Now and then a query goes to the radius: the secant from the clean image points at the boundary.
        gap = margin(state["logits"], state) + state["safety"]
        resizing = (state["steps"] % RESIZE_EVERY == RESIZE_EVERY - 1) & ("radius" not in state)
        secant = (gap / (gap - state["loss"]).clamp_min(TINY)).clamp(0.7, 1.3)
        length = state["length"] * torch.where(resizing, secant * torch.where(secant > 1, 1.003, 0.99), 1.0)
        length = length.minimum(4 * size(torch.ones_like(pattern), norm))
        pattern = pick(resizing, pattern, changed)

        delta = self.constraints.project(pattern)
        delta = scaled(delta, length / size(delta, norm).clamp_min(TINY))
        point = self.constraints.point(state["x"], delta.clamp(state["low"], state["high"]))
        loss = margin(model(point), state) + state["safety"]
        kept = resizing | (loss <= state["loss"])
        delta = point - state["x"]
        return keep_best(state, delta, size(delta, norm), loss < 0) | {
            "pattern": pick(kept, pattern, state["pattern"]),
            "length": length,
            "loss": loss.where(kept, state["loss"]),
            "done": state["steps"] + 1 >= self.queries,
        }
