"""The dimensionality paper's attack: projected gradient descent that stops when the model is fooled."""

from dataclasses import dataclass

import torch

from advdim.attacks.constraints import Constraints
from advdim.attacks.engine import keep_best
from advdim.attacks.goal import linearize, margin, soft_margin
from advdim.attacks.rowwise import TINY, State, pick, scaled, size
from advdim.errors import InputError
from advdim.models.contract import Logits


@dataclass(frozen=True)
class PGD:
    """Unit-gradient steps on cross-entropy from the clean image. The defaults are the paper's.

    `bisect=True` departs from it by trimming the last step's overshoot.
    """

    step: float = 0.01
    steps: int = 5000
    radius: float = 1000.0
    bisect: bool = False

    def __post_init__(self) -> None:
        if not (self.step > 0 and self.steps > 0 and self.radius > 0):
            raise InputError(f"PGD needs a positive step, number of steps and radius, got {self}.")


@dataclass(frozen=True)
class Descent:
    """`best` holds the last iterate even where it fails, which adversarial training learns from."""

    settings: PGD
    constraints: Constraints
    training: bool = False  # the last iterate is used whether or not it works, so it is not looked at
    # Step this multiple of the way to the linearized boundary, and at most `settings.step`.
    newton: float = 0.0

    def start(self, problem: State) -> State:
        x = problem["x"]
        return self.constraints.room(x) | {"delta": torch.zeros_like(x)}

    def step(self, model: Logits, state: State) -> State:
        delta, settings = state["delta"], self.settings
        logits, gradient_of = linearize(model, self.constraints.point(state["x"], delta))
        gap = margin(logits, state)
        fooled = gap < -state["safety"]
        # Parallel to cross-entropy's gradient, but it does not underflow on a confident model.
        gradient = gradient_of(lambda z: soft_margin(z, state, torch.ones_like(state["sign"])))
        gradient = self.constraints.project(gradient)
        slope = size(gradient)
        length = (
            (self.newton * gap / slope.clamp_min(TINY)).clamp(max=settings.step)
            if self.newton
            else settings.step
        )
        moved = delta - scaled(gradient, length / slope.clamp_min(TINY))
        moved = scaled(moved, (settings.radius / size(moved).clamp_min(TINY)).clamp(max=1))
        moved = moved.clamp_(state["low"], state["high"])
        spent = state["steps"] >= settings.steps - self.training
        return keep_best(state, delta, size(delta), fooled) | {
            "best": pick(fooled, delta, moved),
            "delta": moved,
            "done": fooled | spent | (slope == 0),
        }
