"""The search's step inside a subspace that clipping would leave: a small quadratic program."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints import LEAK
from advdim.attacks.geometry import Geometry, Move, limited
from advdim.attacks.rowwise import TINY, State, dot, per_image, scaled, size, take

ROUGH, EXACT = 8, 600  # iterations for a step of the search, and for one that may become the answer
PUSH_LIMIT = 300  # times the free step; it keeps the program feasible where the box leaves little room


@dataclass(frozen=True)
class Coupled(Geometry):
    """Find the point nearest to the shrunk perturbation that lies in the subspace, in the box and on the
    linearized boundary. The box's multipliers live in `memory`, so each step starts from the last one's.
    """

    iterations: int = ROUGH

    def start(self, x: Tensor) -> State:
        return super().start(x) | {"stuck": x.new_zeros(len(x)), "normal": torch.zeros_like(x)}

    def settled(self, state: State) -> Tensor:
        delta = state["delta"]
        return size(delta - delta.clamp(state["low"], state["high"])) <= LEAK / 2 * size(delta)

    def shrunk(self, delta: Tensor, forget: Tensor) -> Tensor:
        if self.constraints.norm == "l2":
            return scaled(delta, 1 - forget)
        if self.constraints.norm == "linf":
            level = per_image(size(delta, "linf") * (1 - forget), delta)
            return delta.clamp(-level, level)
        level = per_image(size(delta, "l1") * forget / delta[0].numel(), delta)
        return delta - delta.clamp(-level, level)

    def move(self, state: State, move: Move) -> State:
        delta, slope = state["delta"], size(move.gradient).clamp_min(TINY)
        normal, radius = scaled(move.gradient, 1 / slope), size(delta)
        along = -dot(normal, delta)
        toward = limited(move.wanted / slope, radius, move._replace(reach=2 * move.reach))
        anchor = self.shrunk(delta, move.forget)
        program = {
            "anchor": anchor if self.constraints.norm == "l2" else self.constraints.project(anchor),
            "normal": normal,
            "level": -(along + toward),
            "limit": PUSH_LIMIT * (toward.abs() + (move.forget + 0.01) * radius),
            "low": state["low"],
            "high": state["high"],
            "budget": torch.where(move.forget > 0, self.iterations, EXACT),
        }
        new, multipliers = self._solve(program, state["memory"])
        # The box alone turns the perturbation off the gradient, so a steady gradient counts as straight too.
        askew = 1 - (along / radius.clamp_min(TINY)).clamp(0, 1) ** 2
        stuck = dot(normal, new) - program["level"] > 0.9 * toward.abs() + 1e-3 * radius
        return {
            "delta": new,
            "memory": multipliers,
            "stuck": stuck.float(),
            "normal": normal,
            "bend": (4 * (1 - dot(normal, state["normal"]))).clamp(0, 1).minimum(askew),
        }

    def _primal(self, program: State, multipliers: Tensor) -> Tensor:
        point = program["anchor"]
        if multipliers.any():
            point = point - self.constraints.project(multipliers)
        push = (dot(program["normal"], point) - program["level"]).minimum(program["limit"])
        return point - scaled(program["normal"], push)

    def _solve(self, program: State, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        """Accelerated ascent on the dual, with restarts, and steps as long as its curvature allows.

        The point is affine in the multipliers, so an iteration costs one projection. Solved rows drop out.
        """
        answer, kept = self._primal(program, multipliers), multipliers.clone()
        if not self.constraints.box:
            return answer, kept
        zero = torch.zeros_like(program["level"])
        work = program | {
            "row": torch.arange(len(answer), device=answer.device),
            "rate": zero + 1,
            "run": zero,
        }
        work |= {
            "point": answer.clone(),
            "multipliers": multipliers,
            "ahead": multipliers,
            "point_ahead": answer.clone(),
        }
        for iteration in range(EXACT):
            point = work["point"]
            residual = size(point - (point + work["multipliers"]).clamp_(work["low"], work["high"]))
            going = (residual > LEAK / 4 * size(point)) & (iteration < work["budget"])
            if not going.any():
                break
            work = work if going.all() else take(work, going)
            pushed = work["point_ahead"] + scaled(work["ahead"], 1 / work["rate"])
            new = scaled(pushed - pushed.clamp(work["low"], work["high"]), work["rate"])
            point, step, change = self._primal(work, new), new - work["ahead"], new - work["multipliers"]
            curve = dot(step, work["point_ahead"] - point) / dot(step, step).clamp_min(TINY)
            rate = torch.where(curve * work["rate"] > 1, (0.8 / curve).clamp_min(1), 1.05 * work["rate"])
            run = (work["run"] + 1) * (dot(step, change) >= 0)
            work |= {
                "ahead": new + scaled(change, run / (run + 3)),
                "point_ahead": point + scaled(point - work["point"], run / (run + 3)),
                "multipliers": new,
                "point": point,
                "rate": rate.clamp(max=1e4),
                "run": run,
            }
            answer[work["row"]], kept[work["row"]] = point, new
        return answer, kept
