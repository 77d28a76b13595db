"""HopSkipJump (Chen, Jordan and Wainwright, 2020): walk along the boundary by labels alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints import Constraints
from advdim.attacks.engine import keep_best
from advdim.attacks.goal import margin
from advdim.attacks.rowwise import State, bisect, per_image, pick, scaled, size, unit
from advdim.models.contract import Logits

JUMPS, HALVINGS = 5, 11


@dataclass(frozen=True)
class HopSkipJump:
    """Needs the predicted class only, in L2 or L-infinity."""

    queries: int = 10_000


@dataclass(frozen=True)
class Hopping:
    """Problems carry an `origin` that already fools the model."""

    constraints: Constraints
    queries: int
    batch: int  # images that the model may be shown at once

    @property
    def samples(self) -> int:
        """Queries for one estimate of the boundary's normal."""
        return max(8, min(round(1.5 * math.sqrt(self.queries)), self.queries - JUMPS - HALVINGS))

    def start(self, problem: State) -> State:
        origin = problem["origin"]
        state = self.constraints.room(problem["x"])
        return state | {"best": origin, "distance": size(origin, self.constraints.norm), "delta": origin}

    def step(self, model: Logits, state: State) -> State:
        x, delta, norm = state["x"], state["delta"], self.constraints.norm
        cost = self.samples + JUMPS + HALVINGS

        def legal(change: Tensor) -> Tensor:
            return self.constraints.point(x, change.clamp(state["low"], state["high"])) - x

        def fooled(*changes: Tensor) -> Tensor:
            logits = model(torch.cat([x + legal(change) for change in changes])).split(len(x))
            return torch.stack([margin(z, state) < -state["safety"] for z in logits])

        # The votes of nearby points give the normal. Their mean is taken out, since we are never quite on
        # the boundary.
        radius = size(delta)
        spread = (0.1 * radius).clamp_min(self.constraints.quantize * x[0].numel() ** 0.5 / 400)
        weighted, plain, votes = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(radius)
        for group in torch.arange(self.samples).split(max(1, self.batch // len(x))):
            probes = [unit(self.constraints.project(torch.randn_like(x))) for _ in group]
            answers = fooled(*(delta + scaled(probe, spread) for probe in probes))
            for probe, answer in zip(probes, answers, strict=True):
                weighted += scaled(probe, answer * 2.0 - 1)
                plain += probe
                votes += answer * 2.0 - 1
        mean = votes / self.samples
        normal = weighted - scaled(plain, mean * (mean.abs() < 1))
        normal = unit(normal.sign() if norm == "linf" else normal)

        jump = radius / (state["steps"] / cost + 1).sqrt()
        landed, target = torch.zeros_like(state["done"]), delta
        for _ in range(JUMPS):
            trial = legal(delta + scaled(normal, jump))
            works = fooled(trial)[0] & ~landed
            target, landed, jump = pick(works, trial, target), landed | works, jump / 2

        def nearer(share: Tensor) -> Tensor:
            if norm == "linf":
                level = per_image(share * size(target, "linf"), target)
                return legal(target.clamp(-level, level))
            return legal(scaled(target, share))

        delta = nearer(bisect(lambda share: fooled(nearer(share))[0], 0 * radius, 0 * radius + 1, HALVINGS))
        steps = state["steps"] + cost
        new = keep_best(state, delta, size(delta, norm), radius > 0)
        return new | {"delta": delta, "steps": steps, "done": steps + cost > self.queries}
