"""HopSkipJump (Chen, Jordan and Wainwright, 2020): walk along the boundary by labels alone."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from advdim.attacks.algorithms import starts
from advdim.attacks.algorithms.base import Attack
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.state import State
from advdim.attacks.engine.stepping import Network
from advdim.attacks.goal import Problem
from advdim.attacks.judging.results import Results
from advdim.attacks.rowwise import bisect, per_image, pick, scaled, size, unit
from advdim.models.contract import Logits

JUMPS, HALVINGS = 5, 11
VOTES, LEAST_VOTES = 1.5, 8  # for one estimate of the boundary's normal: times the root of the budget
SPREAD = 0.1  # of the votes' points, relative to the radius
GRID_SPREAD = 1 / 400  # and at least this RMS among 8-bit images, or they would round to one point
GROUP_VALUES = 2**23  # in the votes that are held at once


@dataclass
class Hop(State):
    delta: Tensor


@dataclass(frozen=True)
class HopSkipJump(Attack):
    """Needs the predicted class only, in L2 or L-infinity."""

    queries: int = 10_000
    norms: ClassVar[tuple[str, ...]] = ("l2", "linf")

    def run(self, results: Results, rows: Tensor) -> None:
        """From the best example held, or else from an image of another class."""
        starts.toward_other_classes(results, rows)
        rows, engine = results.held(rows), results.engine

        def start(problem: Problem, at: Tensor) -> Hop:
            return Hop.of(problem, delta=results.delta(rows[at]))

        batched = Network(
            lambda images: engine.map(results.ready.reference, images)
        )  # votes fill the spare slots
        found = results.run(replace(self, queries=self.queries - starts.PASSES), batched, rows, start)
        results.steps[rows] += found.steps
        results.offer(rows, found.best, found.distance)

    def update(self, model: Logits, constraints: Constraints, s: Hop) -> None:
        problem, x, norm, room = s.problem, s.problem.x, constraints.norm, constraints.room(s.problem.x)
        samples = max(
            LEAST_VOTES, min(round(VOTES * math.sqrt(self.queries)), self.queries - JUMPS - HALVINGS)
        )
        cost = samples + JUMPS + HALVINGS

        def legal(change: Tensor) -> Tensor:
            return constraints.point(x, change.clamp(*room)) - x

        def fooled(*changes: Tensor) -> Tensor:
            logits = model(torch.cat([x + legal(change) for change in changes])).split(len(x))
            return torch.stack([problem.fooled(z, problem.safety) for z in logits])

        # The votes of nearby points give the normal. Their mean is taken out, since we are never quite on
        # the boundary.
        radius = size(s.delta)
        spread = (SPREAD * radius).clamp_min(constraints.quantize * GRID_SPREAD * x[0].numel() ** 0.5)
        weighted, plain, votes = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(radius)
        for group in torch.arange(samples).split(max(1, GROUP_VALUES // x.numel())):
            probes = [unit(constraints.project(torch.randn_like(x))) for _ in group]
            answers = fooled(*(s.delta + scaled(probe, spread) for probe in probes)) * 2.0 - 1
            weighted += sum(map(scaled, probes, answers))
            plain, votes = plain + sum(probes), votes + answers.sum(0)
        mean = votes / samples
        normal = weighted - scaled(plain, mean * (mean.abs() < 1))
        normal = unit(normal.sign() if norm == "linf" else normal)

        jump, landed, target = radius / (s.found.steps / cost + 1).sqrt(), torch.zeros_like(s.done), s.delta
        for _ in range(JUMPS):
            trial = legal(s.delta + scaled(normal, jump))
            works = fooled(trial)[0] & ~landed
            target, landed, jump = pick(works, trial, target), landed | works, jump / 2

        def nearer(share: Tensor) -> Tensor:
            level = per_image(share * size(target, "linf"), target)
            return legal(target.clamp(-level, level) if norm == "linf" else scaled(target, share))

        s.delta = nearer(bisect(lambda share: fooled(nearer(share))[0], 0 * radius, 0 * radius + 1, HALVINGS))
        s.keep(s.delta, size(s.delta, norm), radius > 0)
        s.found.steps = s.found.steps + cost - 1  # the engine counts one
        s.done = s.found.steps + cost >= self.queries
