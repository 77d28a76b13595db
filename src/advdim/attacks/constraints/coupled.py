"""The search's step inside a subspace that clipping would leave: a small quadratic program."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints.feasible import LEAK
from advdim.attacks.constraints.geometry import Geometry, Iterate, Move, squared_sine, trusted
from advdim.attacks.rowwise import dot, over, per_image, pick, scaled, size

PUSH_LIMIT = 300  # times the free step; it keeps the program feasible where the box leaves little room
LEAST_PUSH = 0.01  # of the radius, in that limit
TRUST = 2.0  # relative to L2 in the whole space: along few directions a model is nearer to linear
STUCK, STUCK_SLACK = 0.9, 1e-3  # shares of the step and of the radius that the box may keep from us
STEADY = 4.0  # curvature for each unit of cosine that the gradient loses between steps
BACK_OFF, SPEED_UP, FASTEST = 0.8, 1.05, 1e4  # the dual ascent's step: of 1 / curvature, its growth, its cap


@dataclass
class Dual(Iterate):
    multipliers: Tensor  # of the box, so that each step's program starts from the last one's


@dataclass(frozen=True)
class Coupled(Geometry):
    """Find the point nearest to the decayed perturbation that lies in the subspace, in the box and on the
    linearized boundary. `momentum` holds the last normal.
    """

    iterations: int = 24

    def start(self, x: Tensor) -> Iterate:
        return Dual(torch.zeros_like(x), torch.zeros_like(x), *self.constraints.room(x), torch.zeros_like(x))

    def feasible(self, at: Iterate) -> Tensor:
        return size(at.delta - at.delta.clamp(at.low, at.high)) <= LEAK / 2 * size(at.delta)

    def _decayed(self, delta: Tensor, decay: Tensor) -> Tensor:
        if self.constraints.norm == "l2":
            return scaled(delta, 1 - decay)
        if self.constraints.norm == "linf":
            level = per_image(size(delta, "linf") * (1 - decay), delta)
            return self.constraints.project(delta.clamp(-level, level))
        level = per_image(size(delta, "l1") * decay / delta[0].numel(), delta)
        return self.constraints.project(delta - delta.clamp(-level, level))

    def move(self, at: Iterate, move: Move) -> tuple[Tensor, Tensor | None]:
        assert isinstance(at, Dual)
        slope, radius = size(move.gradient), size(at.delta)
        normal = scaled(move.gradient, over(1, slope))
        inner, anchor = dot(normal, at.delta), self._decayed(at.delta, move.decay)
        toward = trusted(over(move.decrease, slope), radius, TRUST * move.trust, normal[0].numel())
        level, limit = inner - toward, PUSH_LIMIT * (toward.abs() + (move.decay + LEAST_PUSH) * radius)

        def primal(multipliers: Tensor) -> Tensor:
            point = anchor - self.constraints.project(multipliers) if self.constraints.box else anchor
            return point - scaled(normal, (dot(normal, point) - level).minimum(limit))

        at.delta = primal(at.multipliers)
        ahead, point_ahead, rate, run = at.multipliers, at.delta, torch.ones_like(slope), 0 * slope
        # Accelerated ascent on the dual, with restarts, and steps as long as its curvature allows. The point
        # is affine in the multipliers, so an iteration costs one projection.
        for _ in range(self.iterations * self.constraints.box):
            residual = size(at.delta - (at.delta + at.multipliers).clamp_(at.low, at.high))
            going = residual > LEAK / 4 * size(at.delta)
            if going.is_cpu and not going.any():  # only there is looking free
                break
            pushed = point_ahead + scaled(ahead, 1 / rate)
            new = pick(going, scaled(pushed - pushed.clamp(at.low, at.high), rate), at.multipliers)
            point, step, change = primal(new), new - ahead, new - at.multipliers
            curve = over(dot(step, point_ahead - point), dot(step, step))
            rate = torch.where(curve * rate > 1, (BACK_OFF / curve).clamp_min(1), SPEED_UP * rate)
            rate, run = rate.clamp(max=FASTEST), (run + 1) * (dot(step, change) >= 0)
            inertia = run / (run + 3)  # Nesterov's
            ahead, point_ahead = new + scaled(change, inertia), point + scaled(point - at.delta, inertia)
            at.multipliers, at.delta = new, point

        stuck = dot(normal, at.delta) - level > STUCK * toward.abs() + STUCK_SLACK * radius
        # The box alone turns the perturbation off the gradient, so a steady gradient counts as straight too.
        turned, at.momentum = STEADY * (1 - dot(normal, at.momentum)), normal
        return turned.clamp(0, 1).minimum(squared_sine(inner, radius)), stuck
