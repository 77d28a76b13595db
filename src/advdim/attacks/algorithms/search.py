"""The default attack: a minimum-norm search with no step size to tune. docs/search.md has its equations.

A round runs from progress 0 to 1. Early steps turn the perturbation boldly and weigh all rival classes;
late ones barely turn it and face the nearest rival. Progress is quick where the model acts linearly and
slow where it curves, so each image takes the steps that it needs. Newton steps then end the round just over
the boundary. An untargeted search spends one gradient on each of the next rivals, and gives a further round
to any that may be nearer.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advdim.attacks.algorithms import schedule
from advdim.attacks.algorithms.rivals import Rivals
from advdim.attacks.algorithms.schedule import Efforts
from advdim.attacks.constraints.coupled import Coupled
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.constraints.geometry import Euclidean, Geometry, Grid, Iterate, Maximum, Move
from advdim.attacks.constraints.sparse import Manhattan, Sparse
from advdim.attacks.engine.state import State
from advdim.attacks.goal import Problem, Pullback, linearize
from advdim.attacks.rowwise import dot, over, per_image, size
from advdim.models.contract import Logits

DUALS = {"l2": "l2", "linf": "l1", "l1": "linf", "l0": "linf"}
TOLERANCE, LINEAR_TOLERANCE = 2e-3, 1e-4  # how far past the boundary a round may end, in clean margins
ENOUGH_TRIES = 2  # Newton steps after which any example will do
DOUBTFUL_TRIES = 10  # after which the example, if one comes, is probably far off
MOST_TRIES = 24
STUCK_PROGRESS, STUCK_TRIES = 1 / 8, 8  # what a step counts for if the box left it no way to go
INFEASIBLE_TRY = 1 / 8  # and if it has yet to reach the box
WAIT, LONGEST_WAIT = 15, 2.5  # a round with no example slows by up to this factor, for this many lengths
FIRST_CURVATURE = 0.5  # halfway, until a step has measured it
SETTLING_STEPS = 2  # of a round, before which the curvature is too unsure to overshoot by
LUCKY = 0.9  # the progress before which a random model's success may be a lucky draw


def geometry_for(constraints: Constraints) -> Geometry:
    if constraints.coupled:
        return Coupled(constraints)
    l2 = Grid if constraints.discrete else Euclidean
    return {"l2": l2, "linf": Maximum, "l1": Manhattan, "l0": Sparse}[constraints.norm](constraints)


@dataclass
class Searching(State):
    at: Iterate
    plan: Efforts
    rivals: Rivals
    progress: Tensor
    age: Tensor  # of the round, in steps
    curvature: Tensor  # running mean, from 0 where the model is linear to 1
    tries: Tensor  # Newton steps in this round
    bias: Tensor  # (N, classes): the true logits less those of the copy, at the clean image


class Look(NamedTuple):
    """The model at the current point."""

    change: Tensor  # from the clean image, as the model sees it
    radius: Tensor  # its size
    blurred: Tensor  # noise was added, so these logits are no example's
    logits: Tensor
    margin: Tensor  # with the safety margin added
    pullback: Pullback


class Plane(NamedTuple):
    """The boundary toward the current rival, linearized at the current point."""

    margin: Tensor
    gradient: Tensor
    slope: Tensor  # how fast the margin can fall, for each unit of the norm


class Phase(NamedTuple):
    """Where each row stands in its round."""

    first: Tensor  # at the clean image
    ended: Tensor
    newton: Tensor  # in the steps that end a round
    progress: Tensor  # up to 1, and 0 again where the round has ended


@dataclass(frozen=True)
class Search:
    linear: bool = False  # the model is, so that a linearized distance is a true lower bound
    random: bool = False

    @property
    def tolerance(self) -> float:
        return LINEAR_TOLERANCE if self.linear else TOLERANCE

    def start(
        self, problem: Problem, constraints: Constraints, plan: Efforts, origin: Tensor | None
    ) -> Searching:
        zero, geometry = torch.zeros_like(problem.sign), geometry_for(constraints)
        return Searching.of(
            problem,
            at=geometry.start(problem.x) if origin is None else geometry.resume(problem.x, origin),
            plan=plan,
            rivals=Rivals.of(problem, plan.rivals),
            progress=plan.begin,
            age=zero,
            curvature=zero + FIRST_CURVATURE,
            tries=zero,
            bias=torch.zeros_like(problem.logits),
        )

    def update(self, model: Logits, constraints: Constraints, s: Searching) -> None:
        geometry = geometry_for(constraints)
        feasible = geometry.feasible(s.at)
        seen = self.look(model, constraints, s)
        fooled = self.keep_if_fooled(s, seen, feasible)
        phase = self.end_round(s, seen, fooled, feasible)
        plane = self.choose_rival(constraints, s, seen, fooled, phase)
        curvature, stuck = self.step(geometry, s, seen, plane, phase)
        self.learn_curvature(s, curvature, getattr(model, "noise", 0.0), phase)
        self.advance(s, plane, phase, feasible, stuck)

    def look(self, model: Logits, constraints: Constraints, s: Searching) -> Look:
        problem = s.problem
        point = constraints.point(problem.x, s.at.delta)
        change = point - problem.x if constraints.discrete else s.at.delta
        radius = size(change, constraints.norm)

        length = radius if constraints.norm == "l2" else size(change)
        deviation = s.plan.blur * schedule.blur_left(s.progress) * length / point[0].numel() ** 0.5
        point.addcmul_(torch.randn_like(point[:1]), per_image(deviation, point))
        logits, pullback = linearize(model, constraints.off_the_walls_(point))

        if not self.random:
            error = (problem.logits - logits).nan_to_num(0, 0, 0)
            s.bias = torch.where((radius == 0)[:, None], error, s.bias)
        logits = logits + s.bias
        return Look(change, radius, deviation > 0, logits, problem.margin(logits) + problem.safety, pullback)

    def keep_if_fooled(self, s: Searching, seen: Look, feasible: Tensor) -> Tensor:
        fooled = s.problem.fooled(seen.logits, s.problem.safety) & ~seen.blurred & feasible
        if self.random:
            fooled &= s.progress >= LUCKY
        struggling = (s.tries > DOUBTFUL_TRIES) & s.found.distance.isinf() & ~s.done
        s.found.doubtful = s.found.doubtful | struggling
        s.keep(s.at.delta, seen.radius, fooled)
        return fooled

    def end_round(self, s: Searching, seen: Look, fooled: Tensor, feasible: Tensor) -> Phase:
        """A round ends once it is just over the boundary, or can no longer beat the best."""
        just_over = seen.margin > -self.tolerance * s.problem.clean_margin
        arrived = fooled & (just_over | (s.tries >= ENOUGH_TRIES))
        beaten = ~fooled & feasible & (seen.radius * (1 + self.tolerance / 2) >= s.found.distance)
        late = s.progress >= 1
        ended = s.rivals.dropped | (late & (arrived | beaten | (s.tries >= MOST_TRIES)))

        first = (s.age == 0) & (seen.radius == 0) & ~ended
        s.age = (s.age + 1).masked_fill(ended, 0)
        return Phase(first, ended, late & ~ended, s.progress.clamp(max=1).masked_fill(ended, 0))

    def choose_rival(
        self, constraints: Constraints, s: Searching, seen: Look, fooled: Tensor, phase: Phase
    ) -> Plane:
        """The backward pass of a round's last step is spare, so it goes to the next rival."""
        problem, rivals = s.problem, s.rivals
        rivals.turn_to_next(problem, seen.logits, phase.ended, fooled)
        finished = phase.ended & (rivals.left < 0)
        if not self.linear:  # where the nearest class was out of reach, the others are too
            finished |= phase.ended & s.found.distance.isinf()

        temperature = schedule.temperature(problem, s.progress.clamp(max=1), seen.margin, linear=self.linear)
        margin, weights = problem.facing(seen.logits, rivals.current, temperature)
        gradient = constraints.project(seen.pullback(weights))
        plane = Plane(margin + problem.safety, gradient, size(gradient, DUALS[constraints.norm]))

        forecast = self.forecast(seen, plane, phase)
        rivals.learn(forecast, seen.radius, s.curvature, s.progress, s.found.steps)
        rivals.weigh(forecast, s.found.distance, s.progress, s.age, phase.ended, linear=self.linear)
        flat = (plane.slope == 0) & ~seen.blurred & ~phase.ended
        s.done = finished | flat | ~plane.margin.isfinite() | (rivals.dropped & (rivals.left <= 0))
        return plane

    def forecast(self, seen: Look, plane: Plane, phase: Phase) -> Tensor:
        """The distance to the rival. Where the model curves, the two ways to linearize err to either side."""
        from_clean = over(plane.margin - dot(plane.gradient, seen.change), plane.slope)
        if self.linear:
            return from_clean
        from_here = seen.radius + over(plane.margin, plane.slope)
        return torch.where(phase.ended, from_clean, (from_clean + from_here) / 2)

    def step(
        self, geometry: Geometry, s: Searching, seen: Look, plane: Plane, phase: Phase
    ) -> tuple[Tensor, Tensor]:
        """Returns the curvature that the step met, and whether the box left it no way to go."""
        clean, targeted = s.problem.clean_margin, s.problem.targeted
        share = schedule.first_share(s.rivals.curvature, targeted).where(phase.first, 1.0)
        overshoot = geometry.overshoot * schedule.overshoot(phase.progress, s.curvature, targeted)
        decrease = share * plane.margin + overshoot.where(s.age > SETTLING_STEPS, 0.0) * clean
        decay = schedule.decay(s.plan.decay, phase.progress, s.curvature, targeted, linear=self.linear)
        trust = schedule.trust(phase.progress, targeted, linear=self.linear)

        newton_decrease = schedule.newton_decrease(s.tries, plane.margin, self.tolerance * clean)
        decrease = torch.where(phase.newton, newton_decrease, decrease)
        decay = decay.masked_fill(phase.newton, 0)
        trust = torch.where(phase.newton, schedule.newton_trust(s.tries), trust)

        # A dropped rival stays where it is, for the next one's gradient.
        dropped = s.rivals.dropped
        move = Move(
            x=s.problem.x,
            gradient=plane.gradient,
            decrease=decrease.masked_fill(dropped, 0),
            decay=decay.masked_fill(dropped, 0),
            trust=trust.masked_fill(dropped, 0),
            radius=seen.radius,
            curvature=s.curvature,
            clean_margin=clean,
            best=s.found.distance,
        )
        curvature, stuck = geometry.move(s.at, move)
        s.at.reset(phase.ended & ~dropped)  # a rival's round starts from the clean image
        return curvature, torch.zeros_like(dropped) if stuck is None else stuck

    def learn_curvature(self, s: Searching, measured: Tensor, noise: float, phase: Phase) -> None:
        """`noise` is the part of what was `measured` that half precision explains."""
        measured = ((measured - noise) / (1 - noise)).clamp_min(0)
        mean = torch.where(s.found.steps == 1, measured, (s.curvature + measured) / 2)
        s.curvature = torch.where(phase.first | phase.ended, s.curvature, mean)

    def advance(self, s: Searching, plane: Plane, phase: Phase, feasible: Tensor, stuck: Tensor) -> None:
        length = schedule.length(s.plan, s.curvature, s.problem.targeted)
        if not self.linear:  # Newton steps cannot make up much, so the round waits for a straggler
            sharp = s.plan.blur * schedule.blur_left(s.progress) == 0
            straggling = s.found.distance.isinf() & (s.found.steps < LONGEST_WAIT * length) & sharp
            behind = (plane.margin / s.problem.clean_margin).clamp(0, 1).where(straggling, 0.0)
            length = length * (1 + WAIT * behind * phase.progress**2)
        stride = (1 / length).masked_fill(phase.first, 0) + torch.where(stuck, STUCK_PROGRESS, 0.0)
        s.progress = (phase.progress + stride).masked_fill(phase.newton, 1.0)

        tried = torch.where(feasible, 1.0, INFEASIBLE_TRY) + torch.where(stuck, STUCK_TRIES, 0.0)
        s.tries = (s.tries + tried).where(phase.newton, 0.0)
