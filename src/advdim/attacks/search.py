"""The default attack: a minimum-norm search with no step size to tune.

A round runs from progress 0 to 1. Early steps turn the perturbation boldly and weigh all rival classes;
late ones barely turn it and face the nearest rival. Progress is quick where the model acts linearly and
slow where it bends, so each image takes the steps that it needs. Past 1, Newton steps land just over the
boundary. An untargeted search then spends one gradient on each of the next rivals, and gives a further
round to any that may be nearer.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advdim.attacks import rivals
from advdim.attacks.constraints import Constraints
from advdim.attacks.coupled import Coupled
from advdim.attacks.engine import keep_best
from advdim.attacks.geometry import Euclidean, Geometry, Grid, Maximum, Move
from advdim.attacks.goal import Gradient, linearize, margin, soft_margin, split
from advdim.attacks.rowwise import TINY, State, dot, scaled, size
from advdim.attacks.sparse import Manhattan, Sparse
from advdim.models.contract import Logits

DUALS = {"l2": "l2", "linf": "l1", "l1": "linf", "l0": "linf"}
ROUGH_LANDING = 10  # Newton steps; by then they are so long that the example is far from the least
LANDINGS = 24  # Newton steps after which a round gives up; sooner if the box leaves it no room


@dataclass(frozen=True)
class Effort:
    steps: float  # in a round where the model is linear
    bent_steps: float  # further steps where it bends fully
    rivals: int  # classes to look at after the first round
    forget: float = 0.3  # share of the perturbation given up in a first step, where the model bends fully
    tolerance: float = 2e-3  # how far past the boundary a round may end, as a share of the clean margin
    exhaustive: bool = False  # for a linear model, where the linearized distance is a true lower bound


EFFORTS = {
    "quick": Effort(1.5, 14, 1),
    "default": Effort(5, 55, 3),
    "thorough": Effort(30, 220, 6),
}


def geometry_for(constraints: Constraints) -> Geometry:
    if constraints.coupled:
        return Coupled(constraints)
    l2 = Grid if constraints.quantize else Euclidean
    return {"l2": l2, "linf": Maximum, "l1": Manhattan, "l0": Sparse}[constraints.norm](constraints)


@dataclass(frozen=True)
class Search:
    """Problems carry their clean `logits` and the `safety` margin, and may carry an `origin` to start from.

    `fit` comes back as the distance that the first gradient predicted, and `rough` marks a long landing.
    """

    geometry: Geometry
    effort: Effort
    begin: float = 0.0  # progress at the start; 1 only lands on the boundary
    keep_from: float = 0.0  # progress before which a success is ignored, since it may be a lucky draw
    blur: float = 0.0  # take gradients at noisy points, with noise of this share of the perturbation
    false_bend: float = 0.0  # what rounding errors in the gradient alone would show

    def without_rivals(self) -> "Search":
        return replace(self, effort=replace(self.effort, rivals=0))

    def start(self, problem: State) -> State:
        x = problem["x"]
        zero = x.new_zeros(len(x))
        state = self.geometry.start(x) | rivals.start(problem, self.effort.rivals)
        state |= {
            "delta": torch.zeros_like(x),
            "progress": zero + self.begin,
            "bend": zero + 0.5,
            "landings": zero,
            "gap": margin(problem["logits"], problem).clamp_min(0) + problem["safety"],
        }
        return state | (self.geometry.resume(state, problem["origin"]) if "origin" in problem else {})

    def step(self, model: Logits, state: State) -> State:
        norm, delta = self.geometry.constraints.norm, state["delta"]
        logits, gradient_of = self._linearized(model, state)
        excess, distance = margin(logits, state) + state["safety"], size(delta, norm)
        fooled = (excess < 0) & (state["progress"] >= self.keep_from) & self.geometry.settled(state)
        new = keep_best(state, delta, distance, fooled)

        # A landing ends once it is just over the boundary, or can no longer beat the best.
        landing = state["progress"] >= 1
        close = fooled & ((excess > -self.effort.tolerance * state["gap"]) | (state["landings"] >= 2))
        beaten = ~fooled & (distance * (1 + self.effort.tolerance / 2) >= new["distance"])
        ended = state["dropped"] | (landing & (close | beaten | (state["landings"] >= LANDINGS)))

        # The backward pass of a round's last step is spare, so it goes to the next rival.
        new |= rivals.turn_to_next(state, logits, ended, fooled)
        hopeless = new["distance"].isinf() & (not self.effort.exhaustive)
        done = ended & ((new["rivals_left"] < 0) | hopeless)
        gradient, excess = self._aim(state | new, logits, gradient_of, excess)
        slope = size(gradient, DUALS[norm])
        # Where the model bends, the linearized distance from the clean image runs low, and the way on from
        # the current point runs high.
        afresh = (excess - dot(gradient, delta)) / slope.clamp_min(TINY)
        onward = distance + excess / slope.clamp_min(TINY)
        forecast = afresh.where(ended | self.effort.exhaustive, (afresh + onward) / 2)
        new |= rivals.weigh(state | new, forecast, distance, ended, exhaustive=self.effort.exhaustive)

        first = state["steps"] == 0
        fresh = (state["age"] == 0) & (distance == 0) & ~ended
        progress, landing = state["progress"].clamp(max=1) * ~ended, landing & ~ended
        amounts = self._schedule(state, excess, progress, landing, fresh)
        moved = self.geometry.move(state, Move(gradient, *(amount * ~new["dropped"] for amount in amounts)))
        going_on = ~ended | new["dropped"]  # a new round starts again from the clean image
        moved |= {name: scaled(moved[name], going_on) for name in moved.keys() - {"bend"}}

        bend = ((moved["bend"] - self.false_bend) / (1 - self.false_bend)).clamp_min(0)
        bend = bend.where(state["steps"] == 1, (state["bend"] + bend) / 2)
        bend = state["bend"].where(fresh | ended, bend)
        stuck = moved.get("stuck", 0)
        length = self.geometry.patience * (self.effort.steps + self.effort.bent_steps * bend)
        if not self.effort.exhaustive:  # a landing cannot make up much, so the round waits for a straggler
            waiting = new["distance"].isinf() & (state["steps"] < 2.5 * length)
            length = length * (1 + 15 * waiting * (excess / state["gap"]).clamp(0, 1) * progress**2)
        new |= moved | {
            "progress": torch.where(landing, 1.0, progress + ~fresh / length + stuck / 8),
            "bend": bend,
            "landings": (state["landings"] + 1 + LANDINGS / 3 * stuck) * landing,
            "fit": afresh.where(first, state["fit"]),
            "rough": state["rough"] | ((state["landings"] > ROUGH_LANDING) & state["distance"].isinf()),
            "done": done | ((slope == 0) & ~ended) | (new["dropped"] & (new["rivals_left"] <= 0)),
        }
        return new

    def _aim(
        self, state: State, logits: Tensor, gradient_of: Gradient, excess: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradient and the excess margin against the round's rival, or else against all classes."""
        gap, rival = state["gap"], state["rival"]
        # A target must pass every class, and facing them one at a time would zigzag.
        cooling, warm = gap * (1 - state["progress"].clamp(max=1)) ** 2, excess.minimum(0.3 * gap)
        aimed = ((0.12 if self.effort.exhaustive else 0.3) * cooling).maximum(warm / 2)
        temperature = aimed.where(state["sign"] < 0, (0.048 * cooling).maximum(warm / 5))
        temperature = temperature.maximum(state["safety"])

        def against_rival(z: Tensor) -> Tensor:
            return split(z, state["label"])[0] - z.gather(1, rival.clamp_min(0)[:, None])[:, 0]

        gradient = gradient_of(
            lambda z: against_rival(z).where(rival >= 0, soft_margin(z, state, temperature))
        )
        excess = (against_rival(logits) + state["safety"]).where(rival >= 0, excess)
        return self.geometry.constraints.project(gradient), excess

    def _schedule(
        self, state: State, excess: Tensor, progress: Tensor, landing: Tensor, fresh: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A move's `wanted`, `forget` and `reach`."""
        gap, bend, tries, aimed = state["gap"], state["bend"], state["landings"], state["sign"] < 0
        # The way to a target, or to a rival of a bent model, curves: its first step stops short.
        share = torch.where(aimed, 0.6, torch.where(state["doubt"] > 0.1, 0.4, 1.0)).where(fresh, 1.0)
        stride = torch.where(aimed & (not self.effort.exhaustive), 1.5, 1.0)  # and it is long
        # Aiming past the boundary at first wakes units that a smaller change leaves asleep, and leads to
        # better optima on robust networks.
        beyond = (1.5 * bend).clamp(max=0.35) * (1 - progress) * (state["age"] > 1) * self.geometry.overshoot
        searching = share * excess + beyond * gap * torch.where(aimed, 0.5, 1.0)
        over = excess + 2**tries * (0.2 * excess.clamp_min(0) + 0.15 * self.effort.tolerance * gap)
        boldness = 0.8 - (0.8 - (self.effort.forget * stride).clamp(max=0.6)) * bend
        fading = ((1 - progress) / 0.7).clamp(max=1)
        forget = 0.03 + (boldness - 0.03) * fading
        if self.effort.exhaustive:
            # A target's optimum lies where rivals tie, and only tiny steps settle there.
            forget = forget.where(~aimed, 0.001 + boldness * fading**3)
        pressing = 0.05 + 0.02 * tries + 0.01 * (tries - 4).clamp_min(0) ** 2
        reach = torch.where(landing, pressing, stride * (0.25 - 0.2 * progress))
        return torch.where(landing, over, searching), forget * ~landing, reach

    def _linearized(self, model: Logits, state: State) -> tuple[Tensor, Gradient]:
        constraints, x, delta = self.geometry.constraints, state["x"], state["delta"]
        if not self.blur:
            return linearize(model, constraints.point(x, delta))
        spread = self.blur * (1 - state["progress"]).clamp_min(0) * size(delta) / math.sqrt(x[0].numel())
        noise = scaled(torch.randn_like(x), spread)
        _, one = linearize(model, constraints.point(x, delta + noise))
        _, other = linearize(model, constraints.point(x, delta - noise))
        return model(constraints.point(x, delta)), lambda objective: (one(objective) + other(objective)) / 2
