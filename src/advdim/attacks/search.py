"""The default attack: a minimum-norm search with no step size to tune.

A round runs from progress 0 to 1. Early steps turn the perturbation boldly and weigh all rival classes;
late ones barely turn it and face the nearest rival. Progress is quick where the model acts linearly and
slow where it bends, so each image takes the steps that it needs. Past 1, Newton steps land just over the
boundary. An untargeted search then spends one gradient on each of the next rivals, and gives a further
round to any that may be nearer.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints import Constraints
from advdim.attacks.coupled import Coupled
from advdim.attacks.engine import keep_best
from advdim.attacks.geometry import Euclidean, Geometry, Grid, Manhattan, Maximum, Move, Sparse
from advdim.attacks.goal import Gradient, linearize, margin, soft_margin, split
from advdim.attacks.rowwise import TINY, State, dot, scaled, size
from advdim.models.contract import Logits

DUALS = {"l2": "l2", "linf": "l1", "l1": "linf", "l0": "linf"}
LANDINGS = 24  # Newton steps after which a round gives up
TOLERANCE = 2e-3
HOPELESS = 1.5  # a rival this far past the limit speaks for the ones behind it too


@dataclass(frozen=True)
class Effort:
    steps: float  # in a round where the model is linear
    bent_steps: float  # further steps where it bends fully
    rivals: int  # classes to look at after the first round
    forget: float = 0.3  # share of the perturbation given up in a first step, where the model bends fully
    exhaustive: bool = False  # for a linear model, where the linearized distance is a true lower bound


EFFORTS = {
    "quick": Effort(1.5, 14, 0),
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

    `fit` comes back as the distance that the first gradient predicted.
    """

    geometry: Geometry
    effort: Effort
    begin: float = 0.0  # progress at the start; 1 only lands on the boundary
    keep_from: float = 0.0  # progress before which a success is ignored, since it may be a lucky draw
    blur: float = 0.0  # take gradients at noisy points, with noise of this share of the perturbation

    def start(self, problem: State) -> State:
        x, label = problem["x"], problem["label"]
        zero = x.new_zeros(len(x))
        state = self.geometry.start(x) | {
            "delta": torch.zeros_like(x),
            "progress": zero + self.begin,
            "bend": zero + 0.5,
            "landings": zero,
            "rival": torch.full_like(label, -1),
            "rivals_left": (problem["sign"] > 0) * min(self.effort.rivals, problem["logits"].shape[1] - 2),
            "seen": torch.zeros_like(problem["logits"], dtype=torch.bool).scatter(1, label[:, None], True),
            "looking": zero > 0,
            "age": zero,
            "doubt": zero,
            "bias": zero + 1,
            "gap": margin(problem["logits"], problem).clamp_min(0) + problem["safety"],
        }
        return state | (self.geometry.resume(state, problem["origin"]) if "origin" in problem else {})

    def step(self, model: Logits, state: State) -> State:
        constraints, delta = self.geometry.constraints, state["delta"]
        logits, gradient_of = self._linearized(model, state)
        excess = margin(logits, state) + state["safety"]
        distance = size(delta, constraints.norm)
        fooled = (excess < 0) & (state["progress"] >= self.keep_from) & self.geometry.settled(state)
        new = keep_best(state, delta, distance, fooled)

        # A landing ends once it is just over the boundary, or can no longer beat the best.
        landing = state["progress"] >= 1
        close = fooled & ((excess > -TOLERANCE * state["gap"]) | (state["landings"] >= 2))
        beaten = ~fooled & (distance * (1 + TOLERANCE / 2) >= new["distance"])
        ended = state["looking"] | (landing & (close | beaten | (state["landings"] >= LANDINGS)))
        done = ended & ((state["rivals_left"] <= 0) | new["distance"].isinf())
        new |= self._next_rival(state, logits, ended)

        progress = state["progress"].clamp(max=1)
        temperature = (0.12 * state["gap"] * (1 - progress) ** 2).maximum(
            excess.minimum(0.3 * state["gap"]) / 2
        )
        temperature = (
            (temperature * torch.where(state["sign"] > 0, 0.4, 1.0)).maximum(state["safety"]).clamp_min(TINY)
        )

        def against_rival(z: Tensor) -> Tensor:
            return split(z, state["label"])[0] - z.gather(1, new["rival"].clamp_min(0)[:, None])[:, 0]

        chosen = new["rival"] >= 0
        gradient = gradient_of(lambda z: against_rival(z).where(chosen, soft_margin(z, state, temperature)))
        gradient = constraints.project(gradient)
        excess = (against_rival(logits) + state["safety"]).where(chosen, excess)
        slope = size(gradient, DUALS[constraints.norm])
        predicted = (excess - dot(gradient, delta)) / slope.clamp_min(
            TINY
        )  # from the clean image, with no box
        # That runs low where the model bends, and the way on from the current point runs high.
        onward = distance + excess / slope.clamp_min(TINY)
        forecast = (
            predicted if self.effort.exhaustive else ((predicted + onward) / 2).where(~ended, predicted)
        )
        new |= self._weigh_rival(state, new, forecast, distance, ended)
        looking = new["looking"]
        nearer = ended & ~looking
        progress, landing = progress.where(~ended, 0.0), landing & ~ended

        first = state["steps"] == 0
        fresh = (first | (state["age"] == 0)) & (distance == 0) & ~ended
        move = self._schedule(state, gradient, excess, progress, landing, fresh)
        moved = self.geometry.move(state, Move(gradient, *(values * ~looking for values in move[1:])))
        # A new rival's round starts again from the clean image.
        moved |= {
            name: scaled(moved[name], ~nearer) for name in ("delta", "memory", "effect") if name in moved
        }

        bend = torch.where(state["steps"] == 1, moved["bend"], (state["bend"] + moved["bend"]) / 2)
        bend = state["bend"].where(fresh | ended, bend)
        length = self.geometry.patience * (self.effort.steps + self.effort.bent_steps * bend)
        flat = (slope == 0) & ~ended
        return (
            new
            | moved
            | {
                "progress": torch.where(landing, 1.0, progress + ~fresh / length),
                "bend": bend,
                "landings": (state["landings"] + 1) * landing,
                "fit": predicted.where(first, state["fit"]),
                "done": done | flat | (looking & (new["rivals_left"] <= 0)),
            }
        )

    def _schedule(
        self, state: State, gradient: Tensor, excess: Tensor, progress: Tensor, landing: Tensor, fresh: Tensor
    ) -> Move:
        gap, bend, tries, aimed = state["gap"], state["bend"], state["landings"], state["sign"] < 0
        # Aiming past the boundary at first wakes units that a smaller change leaves asleep, and leads to
        # better optima on robust networks. A target is far and the way to it curves, so it gets less of that.
        beyond = (1.5 * bend).clamp(max=0.35) * (1 - progress) * (state["age"] > 1) * self.geometry.overshoot
        searching = excess * torch.where(
            fresh & (aimed | (state["doubt"] > 0.1)), 0.4, 1.0
        ) + beyond * gap * torch.where(aimed, 0.5, 1.0)
        over = excess + 2**tries * (0.2 * excess.clamp_min(0) + 3e-4 * gap)
        boldness = self.effort.forget + (0.8 - self.effort.forget) * (1 - bend)
        forget = 0.03 + (boldness - 0.03) * ((1 - progress) / 0.7).clamp(max=1)
        reach = torch.where(landing, 0.05 + 0.02 * tries, 0.25 - 0.2 * progress)
        return Move(gradient, torch.where(landing, over, searching), forget * ~landing, reach)

    def _linearized(self, model: Logits, state: State) -> tuple[Tensor, Gradient]:
        constraints, x, delta = self.geometry.constraints, state["x"], state["delta"]
        if not self.blur:
            return linearize(model, constraints.point(x, delta))
        spread = self.blur * (1 - state["progress"]).clamp_min(0) * size(delta) / math.sqrt(x[0].numel())
        noise = scaled(torch.randn_like(x), spread)
        _, one = linearize(model, constraints.point(x, delta + noise))
        _, other = linearize(model, constraints.point(x, delta - noise))
        return model(constraints.point(x, delta)), lambda objective: (one(objective) + other(objective)) / 2

    def _weigh_rival(
        self, state: State, new: State, predicted: Tensor, distance: Tensor, ended: Tensor
    ) -> State:
        """Drop a rival whose linearized distance shows that it cannot win.

        The more the model bent in the first round, the more the rival gets the benefit of the doubt. That
        benefit fades slowly: on robust networks the nearest class is often a slow starter.
        """
        age = (state["age"] + 1) * ~ended  # of the round
        learning = (new["rival"] < 0) & (state["steps"] > 1) & (state["progress"] < 0.6)
        doubt = torch.lerp(
            state["doubt"], state["bend"].clamp(max=0.3), learning / (state["steps"] - 1).clamp_min(1)
        )
        bias = (predicted / distance.clamp_min(TINY)).clamp(0.01, 1).where(learning, state["bias"])
        limit = new["distance"] * (1 - TOLERANCE / 2)
        rivals_left = new["rivals_left"]
        if not self.effort.exhaustive:
            limit = limit * bias * (1 + doubt * torch.where(age < 2, 2.5, 1.8 - 2 * state["progress"]))
            rivals_left = rivals_left * ~(ended & (predicted > HOPELESS * limit))
        looking = (new["rival"] >= 0) & (predicted > limit) & (ended | (state["progress"] < 0.6))
        return {"age": age, "doubt": doubt, "bias": bias, "looking": looking, "rivals_left": rivals_left}

    @staticmethod
    def _next_rival(state: State, logits: Tensor, ended: Tensor) -> State:
        """Where a round has ended, turn to the unseen class that has closed most of its clean gap."""
        own, others = split(logits, state["label"])
        clean_own, _ = split(state["logits"], state["label"])
        left = (own[:, None] - logits) / (clean_own[:, None] - state["logits"]).clamp_min(TINY)
        seen = state["seen"] | (ended[:, None] & (others >= own[:, None]))
        rival = left.masked_fill(seen, torch.inf).argmin(1)
        return {
            "rival": rival.where(ended, state["rival"]),
            "seen": seen | torch.zeros_like(seen).scatter(1, rival[:, None], ended[:, None]),
            "rivals_left": state["rivals_left"] - ended.long(),
        }
