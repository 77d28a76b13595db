"""The default attack: a minimum-norm search with no step size to tune. docs/search.md has its equations.

A round runs from progress 0 to 1. Early steps turn the perturbation boldly and weigh all rival classes;
late ones barely turn it and face the nearest rival. Progress is quick where the model acts linearly and
slow where it curves, so each image takes the steps that it needs. Newton steps then end the round just over
the boundary. An untargeted search spends one gradient on each of the next rivals, and gives a further round
to any that may be nearer.
"""

from dataclasses import dataclass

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
from advdim.attacks.goal import Problem, linearize
from advdim.attacks.rowwise import dot, over, per_image, size
from advdim.models.contract import Logits

DUALS = {"l2": "l2", "linf": "l1", "l1": "linf", "l0": "linf"}
TOLERANCE, LINEAR_TOLERANCE = 2e-3, 1e-4  # how far past the boundary a round may end, in clean margins
ENOUGH_TRIES, DOUBTFUL_TRIES, MOST_TRIES = 2, 10, 24  # Newton steps: any example will do; it is far off; stop
STUCK_PROGRESS, STUCK_TRIES = 1 / 8, 8  # what a step counts for if the box left it no way to go
INFEASIBLE_TRY = 1 / 8  # and if it has yet to reach the box
WAIT, LONGEST_WAIT = 15, 2.5  # a round with no example slows by up to this factor, for this many lengths
FIRST_CURVATURE = 0.5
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


@dataclass(frozen=True)
class Search:
    linear: bool = False  # the model is, so that a linearized distance is a true lower bound
    random: bool = False

    def start(
        self, problem: Problem, constraints: Constraints, plan: Efforts, origin: Tensor | None
    ) -> Searching:
        zero, geometry = torch.zeros_like(problem.sign), geometry_for(constraints)
        at = geometry.start(problem.x) if origin is None else geometry.resume(problem.x, origin)
        clocks = {"progress": plan.begin, "age": zero, "curvature": zero + FIRST_CURVATURE, "tries": zero}
        rivals, bias = Rivals.of(problem, plan.rivals), torch.zeros_like(problem.logits)
        return Searching.of(problem, at=at, plan=plan, rivals=rivals, bias=bias, **clocks)

    def update(self, model: Logits, constraints: Constraints, s: Searching) -> None:
        problem, at, found, rivals, geometry = s.problem, s.at, s.found, s.rivals, geometry_for(constraints)
        clean, targeted, norm = problem.clean_margin, problem.sign < 0, constraints.norm
        tolerance = LINEAR_TOLERANCE if self.linear else TOLERANCE

        # Look, and keep what fools the model.
        point = constraints.point(problem.x, at.delta)
        change = point - problem.x if constraints.discrete else at.delta
        radius, blur = size(change, norm), s.plan.blur * (1 - s.progress / schedule.BLUR_UNTIL).clamp_min(0)
        spread = blur * (radius if norm == "l2" else size(change)) / point[0].numel() ** 0.5
        point.addcmul_(torch.randn_like(point[:1]), per_image(spread, point))
        logits, pullback = linearize(model, point.clamp_(0, 1) if constraints.box else point)
        if not self.random:
            s.bias = (problem.logits - logits).nan_to_num(0, 0, 0).where((radius == 0)[:, None], s.bias)
        logits = logits + s.bias
        margin, feasible = problem.margin(logits) + problem.safety, geometry.feasible(at)
        fooled = (margin < 0) & (spread == 0) & (s.progress >= LUCKY * self.random) & feasible
        found.doubtful = found.doubtful | ((s.tries > DOUBTFUL_TRIES) & found.distance.isinf() & ~s.done)
        s.keep(at.delta, radius, fooled)

        # A round ends once it is just over the boundary, or can no longer beat the best.
        close = fooled & ((margin > -tolerance * clean) | (s.tries >= ENOUGH_TRIES))
        beaten = ~fooled & (radius * (1 + tolerance / 2) >= found.distance) & feasible
        ended = rivals.dropped | ((s.progress >= 1) & (close | beaten | (s.tries >= MOST_TRIES)))
        fresh = (s.age == 0) & (radius == 0) & ~ended
        s.age = (s.age + 1) * ~ended

        # The backward pass of a round's last step is spare, so it goes to the next rival.
        rivals.turn_to_next(problem, logits, ended, fooled)
        done = ended & ((rivals.left < 0) | (found.distance.isinf() & (not self.linear)))
        heat = schedule.temperature(s.progress.clamp(max=1), margin, clean, targeted, linear=self.linear)
        rival, alone = rivals.current.clamp_min(0)[:, None], rivals.current >= 0
        mixture = torch.zeros_like(logits).scatter(1, rival, 1.0)
        mixture = mixture.where(alone[:, None], problem.rivals(logits, heat.maximum(problem.safety)))
        gradient = constraints.project(pullback(problem.against(mixture)))
        margin = (problem.split(logits)[0] - logits.gather(1, rival)[:, 0] + problem.safety).where(
            alone, margin
        )

        # Where the model curves, the linearized distance from the clean image runs low, and the way on from
        # the current point runs high.
        slope = size(gradient, DUALS[norm])
        afresh, onward = over(margin - dot(gradient, change), slope), radius + over(margin, slope)
        forecast = afresh if self.linear else afresh.where(ended, (afresh + onward) / 2)
        rivals.learn(forecast, radius, s.curvature, s.progress, found.steps)
        rivals.weigh(forecast, found.distance, s.progress, s.age, ended, linear=self.linear)
        lost = ((slope == 0) & (spread == 0) & ~ended) | ~margin.isfinite()
        s.done = done | lost | (rivals.dropped & (rivals.left <= 0))

        # Step. A rival's round starts from the clean image, where the next look finds it.
        newton, progress = (s.progress >= 1) & ~ended, s.progress.clamp(max=1) * ~ended
        share = torch.where(
            targeted | (rivals.curvature > schedule.CURVED),
            schedule.by_goal(schedule.SHORT_FIRST, targeted),
            1.0,
        )
        beyond = schedule.overshoot(progress, s.curvature, targeted) * (s.age > 2) * geometry.overshoot
        pressing, widening = schedule.newton(s.tries, margin, tolerance * clean)
        decrease = pressing.where(newton, share.where(fresh, 1.0) * margin + beyond * clean)
        decay = schedule.decay(s.plan.decay, progress, s.curvature, targeted, linear=self.linear) * ~newton
        trust = widening.where(newton, schedule.trust(progress, targeted, linear=self.linear))
        decrease, decay, trust = (amount * ~rivals.dropped for amount in (decrease, decay, trust))
        curvature, stuck = geometry.move(
            at, Move(problem.x, gradient, decrease, decay, trust, radius, s.curvature, clean, found.distance)
        )
        going_on = per_image(~ended | rivals.dropped, point).float()
        for values in at.carried():
            values.mul_(going_on)

        noise = getattr(model, "noise", 0.0)
        curvature = ((curvature - noise) / (1 - noise)).clamp_min(0)
        s.curvature = s.curvature.where(
            fresh | ended, curvature.where(found.steps == 1, (s.curvature + curvature) / 2)
        )
        length = s.plan.steps + s.plan.curved_steps * s.curvature * schedule.by_goal(
            schedule.PATIENCE, targeted
        )
        if not self.linear:  # Newton steps cannot make up much, so the round waits for a straggler
            waiting = found.distance.isinf() & (found.steps < LONGEST_WAIT * length) & (blur == 0)
            length = length * (1 + WAIT * waiting * (margin / clean).clamp(0, 1) * progress**2)
        s.progress = (progress + ~fresh / length + STUCK_PROGRESS * stuck).masked_fill(newton, 1.0)
        s.tries = (s.tries + INFEASIBLE_TRY + (1 - INFEASIBLE_TRY) * feasible + STUCK_TRIES * stuck) * newton
