"""Ascents toward several rival classes, and a table of how near each has come to fooling each image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advdim.attacks.algorithms.ascent import ALL_RIVALS, Ascending, Ascent, unbroken
from advdim.attacks.algorithms.square import Square
from advdim.attacks.constraints.balls import Ball
from advdim.attacks.constraints.geometry import Iterate
from advdim.attacks.engine.results import Results
from advdim.attacks.engine.stepping import Network
from advdim.attacks.goal import Problem, linearize

RIVALS = 9  # the classes with the highest clean scores, as in AutoAttack
# How far past the boundary a copy must see an example, for the model itself to agree nearly always.
DEPTH = {"float32": 0.0, "float16": 0.005, "bfloat16": 0.02}
COMPARED, MOST_ERROR = 16, 0.015  # images; and the error in their margins, as a share of a typical one
MAJORITY = 0.5  # of a random model's draws; asking for more would count a lost coin toss as robust


class Attempt(NamedTuple):
    rank: int  # of its rival: 0 is the one that has come nearest so far
    steps: int
    blur: float = 0.0  # as a share of the norm's `balls.BLUR`
    elsewhere: bool = False  # start toward another image, not at the clean one


class Race:
    def __init__(self, results: Results, budgets: Tensor) -> None:
        problem = results.problem
        self.results, self.budgets = results, budgets
        self.ball = Ball(results.constraints.norm, float(budgets.max()))
        own, others = problem.split(problem.logits)
        scores, classes = others.topk(min(RIVALS, others.shape[1] - 1))
        self.rivals, self.margins = classes, own[:, None] - scores  # (N, rivals)
        if classes.shape[1] > 1:
            self.rivals = torch.cat([torch.full_like(classes[:, :1], ALL_RIVALS), classes], 1)
            self.margins = torch.cat([self.margins[:, :1], self.margins], 1)
        self.clean = self.margins.clone()
        self.fast, self.bias = self._fast_copy()

    def _fast_copy(self) -> tuple[Network, Tensor]:
        """The copy to search on, and what to add to its logits. A small budget drowns in half precision."""
        results, problem = self.results, self.results.problem
        fast, exact = results.ready.copies.fast, results.ready.copies.exact

        def logits(network: Network, images: Tensor) -> Tensor:
            return results.engine.map(lambda x: linearize(network, x)[0], images)

        if fast.precision != "float32":
            bias, some = (problem.logits - logits(fast, problem.x)).nan_to_num(0, 0, 0), slice(COMPARED)
            part = problem.take(results.rows[some])
            at = Iterate(torch.randn_like(part.x), part.x, *results.constraints.room(part.x))
            self.ball.project(at, self.radius(results.rows[some]))
            moved = part.x + at.delta
            error = part.margin(logits(fast, moved) + bias[some]) - part.margin(logits(exact, moved))
            if error.square().mean().sqrt() <= MOST_ERROR * problem.clean_margin.median():
                return fast, bias
        return exact, torch.zeros_like(problem.logits)

    def radius(self, rows: Tensor) -> Tensor:
        return unbroken(self.budgets, self.results.distance[rows])

    def unbroken(self, rows: Tensor) -> Tensor:
        """Those of `rows` that still resist a budget."""
        return rows[self.radius(rows) > 0]

    def margin(self, rows: Tensor) -> Tensor:
        """What the best run has left of each image's margin, at the largest budget that it resists."""
        return self.margins[rows].amin(1).clamp_min(0)

    def run(self, rows: Tensor, attempts: Sequence[Attempt], *, exact: bool = False) -> None:
        """All `attempts` of all `rows` go through the engine as one queue."""
        results, constraints, device = self.results, self.results.constraints, rows.device
        if not len(rows):
            return
        network = results.ready.copies.exact if exact else self.fast
        rule = Ascent(self.ball, DEPTH[network.precision], results.ready.verifier.random)
        order = self.margins[rows].argsort(dim=1, stable=True)
        attempts = [one for one in attempts if one.rank < order.shape[1]]
        settings = torch.tensor(attempts, dtype=torch.float32, device=device).repeat_interleave(len(rows), 0)
        _, steps, blur, elsewhere = settings.T
        queue, column = rows.repeat(len(attempts)), order[:, [one.rank for one in attempts]].T.flatten()
        radius, other = self.radius(queue), torch.randint_like(queue, len(results.rows))

        def start(problem: Problem, at: Tensor) -> Ascending:
            toward = (results.problem.x[other[at]] - problem.x) * elsewhere[at].view(-1, 1, 1, 1)
            return rule.start(
                problem,
                constraints,
                toward,
                radius[at],
                budgets=self.budgets.expand(len(at), -1),
                rival=self.rivals[queue[at], column[at]],
                steps=steps[at],
                blur=blur[at],
                bias=self.bias[queue[at]] * (network.precision != "float32"),
            )

        found = results.run(rule, network, queue, start)
        results.steps.index_add_(0, queue, found.steps)
        results.offer(queue, found.best, found.distance, passes=1, share=MAJORITY)

        # A smaller budget starts a new table. An example that the model itself rejects was very near.
        now = self.radius(queue)
        self.margins[queue[now < radius]] = self.clean[queue[now < radius]]
        margin = found.margin.where(unbroken(self.budgets, found.distance) >= now, 0.0)
        self.margins.view(-1).scatter_reduce_(0, queue * order.shape[1] + column, margin, "amin")

    def query(self, rows: Tensor, queries: int) -> Tensor:
        """Random search in place of ascents, at each budget in turn. Returns the margins at the first."""
        radius = self.radius(rows)
        margins = Square(queries).search(self.results, rows, radius)
        now = self.radius(rows)
        self.margins[rows[now < radius]] = self.clean[rows[now < radius]]
        self.margins[rows, 0] = self.margins[rows, 0].fmin(margins.where(now == radius, torch.inf))
        if len(again := rows[(now < radius) & (now > 0)]):
            self.query(again, queries)
        return margins
