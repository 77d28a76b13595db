"""Attempts on images inside their balls, from their starts to their verified examples."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from advdim.attacks.algorithms.ascent import Ascent
from advdim.attacks.algorithms.bounded import Bounded, Inside
from advdim.attacks.algorithms.random_search import RandomSearch
from advdim.attacks.algorithms.square import stripes
from advdim.attacks.constraints.balls import Ball
from advdim.attacks.constraints.geometry import Iterate
from advdim.attacks.engine.state import Found
from advdim.attacks.engine.stepping import Network
from advdim.attacks.goal import ALL_RIVALS, Problem, linearize
from advdim.attacks.rowwise import over, scaled, size
from advdim.attacks.strategy.standing import Standing

ACROSS = 2.0  # radii: a first step from any point of the ball to any other, as in APGD
# How far past the boundary a copy must see an example, for the model itself to agree nearly always.
DEPTH = {"float32": 0.0, "float16": 0.005, "bfloat16": 0.02}
COMPARED, MOST_ERROR = 16, 0.015  # images; and the error in their margins, as a share of a typical one
LUCK = 3.0  # deviations of a random model's averaged margin, beyond which a success is no lucky draw
LUCKY_GAIN = 2.0  # and by which one miss may seem nearer than another
LENGTHENINGS, NUDGE = 6, 0.003  # tries to turn a near miss into an example, and the least growth after each
TOLERANCE = 0.003  # how far past the boundary that may end
JUST_SHORTER = 0.995  # of the example held

type Origin = Literal["clean", "nearest", "other image", "stripes"]


class Attempt(NamedTuple):
    rank: int  # of its rival: 0 is the one that has come nearest so far. Or `ALL_RIVALS`
    steps: float
    origin: Origin = "clean"
    blur: float = 0.0  # of an ascent, as a share of the norm's `balls.BLUR`
    stride: float = ACROSS
    hope: float = math.inf  # an ascent gives up if its first steps leave more than this share of the margin


# Any rival may win a call. It starts near its end, and noise would undo longer steps.
DEEPENING = Attempt(ALL_RIVALS, 40, stride=0.75)


class Attempts:
    def __init__(self, standing: Standing) -> None:
        self.standing, self.results = standing, standing.results
        self.constraints = replace(self.results.constraints, stairs=None)  # the model rounds for itself
        diagnosis = self.results.ready.diagnosis
        self.deviation = diagnosis.deviation / diagnosis.draws**0.5

    def luck(self) -> Tensor | float:
        """The gain that each image may show by a random model's draws alone. A distance has been verified."""
        if self.standing.figures.least or not self.deviation:
            return 0.0
        return over(LUCKY_GAIN * self.deviation, self.results.problem.clean_margin)

    def ascend(self, rows: Tensor, attempts: Sequence[Attempt], *, exact: bool = False) -> None:
        """Projected gradient ascent. `exact` rules half precision out at a budget, where digits decide."""
        if len(rows := rows[self.standing.resisting()[rows]]):
            exact = self.standing.exact or (exact and not self.standing.figures.least)
            network = self.results.ready.copies.exact if exact else self.fast
            self.run(Ascent, network, rows, attempts)

    def query(self, rows: Tensor, attempts: Sequence[Attempt], proposals: int) -> None:
        """Random search, with so many `proposals` for an image in each step."""
        if len(rows := rows[self.standing.resisting()[rows]]):
            self.run(RandomSearch, self.results.ready.copies.scores, rows, attempts, proposals)

    def run(
        self,
        kind: type[Bounded],
        network: Network,
        rows: Tensor,
        attempts: Sequence[Attempt],
        passes: int = 1,
    ) -> None:
        """All `attempts` of all `rows` go through the engine as one queue."""
        standing = self.standing
        if not (attempts := [attempt for attempt in attempts if attempt.rank < standing.rivals.shape[1]]):
            return
        radii, queue = standing.radius(), rows.repeat(len(attempts))
        origin = torch.cat([self.origin(attempt.origin, rows, radii[rows]) for attempt in attempts])
        radius = radii[queue]
        ball = Ball.of(self.constraints.norm, radius)
        rule = kind(ball, standing.figures.least, DEPTH[network.precision], LUCK * self.deviation, passes)
        column, found = self.launch(rule, network, rows, attempts, origin, radius)
        forecast = standing.note(queue, column, radius, found)
        if standing.figures.least:
            self.offer_lengthened(queue, found, radius, forecast)
        else:
            self.offer_as_found(queue, found, radius, rule.depth * standing.clean[queue, column])

    def deepen(self, rows: Tensor, origin: Tensor, radius: Tensor) -> Tensor:
        """Where an ascent ends that no success stops."""
        rule = Ascent(Ball.of(self.constraints.norm, radius), least=False, luck=math.inf)
        return self.launch(rule, self.results.ready.copies.exact, rows, [DEEPENING], origin, radius)[1].best

    def launch(
        self,
        rule: Bounded,
        network: Network,
        rows: Tensor,
        attempts: Sequence[Attempt],
        origin: Tensor,
        radius: Tensor,
    ) -> tuple[Tensor, Found]:
        """`origin` and `radius` hold all `rows` for each attempt in turn. Returns each run's rival too."""
        standing, queue = self.standing, rows.repeat(len(attempts))
        order = standing.forecasts[rows].argsort(dim=1, stable=True)
        facing_all = torch.zeros_like(rows)
        column = torch.cat([facing_all if one.rank == ALL_RIVALS else order[:, one.rank] for one in attempts])
        settings = radius.new_tensor([(one.steps, one.blur, one.stride, one.hope) for one in attempts])
        steps, blur, stride, hope = settings.repeat_interleave(len(rows), 0).T
        bias = self.bias(network, rows).repeat(len(attempts), 1)

        def start(problem: Problem, at: Tensor) -> Inside:
            return Inside.of(
                problem,
                at=self.inside(rule.ball, problem.x, origin[at], radius[at]),
                radius=radius[at],
                budgets=standing.budgets.expand(len(at), -1),
                rival=standing.rivals[queue[at], column[at]],
                steps=steps[at].ceil(),
                age=torch.zeros_like(steps[at]),
                blur=blur[at],
                stride=stride[at],
                hope=hope[at] * standing.clean[queue[at], column[at]],
                bias=bias[at],
            )

        found = self.results.run(rule, network, queue, start, self.constraints, rule.passes)
        self.results.steps.index_add_(0, queue, rule.passes * found.steps)
        return column, found

    def offer_lengthened(self, rows: Tensor, found: Found, radius: Tensor, forecast: Tensor) -> None:
        """A miss may be a shorter way to the boundary than the example held, and far shorter than forecast.

        On a robust network, the margin falls off a cliff just past the radius of its training.
        """
        held = self.results.distance
        least = torch.full_like(held, torch.inf).scatter_reduce(0, rows, forecast, "amin")
        nearest = forecast.isfinite() & (forecast == least[rows])
        length = forecast.minimum(JUST_SHORTER * held[rows]).where(nearest, torch.inf)
        ray = scaled(found.best, (length / radius).where(nearest, 1.0))
        line_search = {"passes": LENGTHENINGS, "nudge": NUDGE, "tolerance": TOLERANCE}
        self.results.offer(rows, ray, found.distance.minimum(length), self.constraints, **line_search)

    def offer_as_found(self, rows: Tensor, found: Found, radius: Tensor, error: Tensor) -> None:
        """The model itself may be fooled where its copy all but was.

        A close vote of a random model takes hundreds of draws, so it is taken once, at the deepest point.
        """
        borderline = found.distance.isinf() & (found.margin < error) & (not self.deviation)
        claimed = torch.where(borderline, radius, found.distance)
        self.results.offer(rows, found.best, claimed, self.constraints, passes=1)

    def origin(self, name: Origin, rows: Tensor, radius: Tensor) -> Tensor:
        images = self.results.problem.x
        match name:
            case "clean":
                return torch.zeros_like(images[rows])
            case "other image":
                return self.constraints.project(images[torch.randint_like(rows, len(images))] - images[rows])
            case "stripes":
                return self.constraints.project(stripes(images[rows]))
            case "nearest":
                change = self.standing.nearest(rows)
                if self.constraints.norm != "linf":
                    return change
                shrink = over(radius, size(change, "linf")).clamp(max=1)  # a clip would flatten it
                return scaled(change, shrink)

    def inside(self, ball: Ball, x: Tensor, change: Tensor, radius: Tensor) -> Iterate:
        at = Iterate(change, torch.zeros_like(change), *self.constraints.room(x))
        ball.project(at, radius)
        return at

    def logits(self, network: Network, images: Tensor) -> Tensor:
        return self.results.engine.map(lambda x: linearize(network, x)[0], images)

    def bias(self, network: Network, rows: Tensor) -> Tensor:
        """What to add to the logits of a copy."""
        problem = self.results.problem
        if network.precision == "float32":
            return torch.zeros_like(problem.logits[rows])
        return (problem.logits[rows] - self.logits(network, problem.x[rows])).nan_to_num(0, 0, 0)

    @cached_property
    def fast(self) -> Network:
        """The copy to ascend on. A small ball drowns in half precision, and a small gain in bfloat16."""
        fast, exact = self.results.ready.copies.fast, self.results.ready.copies.exact
        if fast is exact or (self.standing.figures.least and fast.precision == "bfloat16"):
            return exact
        radius = self.standing.radius()
        rows = (radius > 0).nonzero()[:COMPARED, 0]
        part, ball = self.results.problem.take(rows), Ball.of(self.constraints.norm, radius)
        moved = part.x + self.inside(ball, part.x, torch.randn_like(part.x), radius[rows]).delta
        copied, true = self.logits(fast, moved) + self.bias(fast, rows), self.logits(exact, moved)
        error = (part.margin(copied) - part.margin(true)).square().mean().sqrt()
        return fast if error <= MOST_ERROR * part.clean_margin.median() else exact
