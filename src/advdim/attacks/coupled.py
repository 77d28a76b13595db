"""The search's step inside a subspace that clipping would leave: a small quadratic program."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints import LEAK
from advdim.attacks.geometry import Geometry, Move, limited
from advdim.attacks.rowwise import TINY, State, dot, per_image, pick, scaled, size, take

ROUGH, EXACT = 4, 400  # iterations for a step of the search, and for one that may become the answer
PUSH_LIMIT = 50  # times the free step; it keeps the program feasible where the box leaves little room


@dataclass(frozen=True)
class Coupled(Geometry):
    """Find the point nearest to the shrunk perturbation that lies in the subspace, in the box and on the
    linearized boundary. The box's multipliers live in `memory`, so each step starts from the last one's.
    """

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
            "budget": torch.where(move.forget > 0, ROUGH, EXACT),
        }
        new, multipliers = self._solve(program, state["memory"])
        return {
            "delta": new,
            "memory": multipliers,
            "bend": 1 - (along / radius.clamp_min(TINY)).clamp(0, 1) ** 2,
        }

    def _primal(self, program: State, multipliers: Tensor) -> Tensor:
        point = program["anchor"]
        if multipliers.any():
            point = point - self.constraints.project(multipliers)
        push = (dot(program["normal"], point) - program["level"]).minimum(program["limit"])
        return point - scaled(program["normal"], push)

    def _solve(self, program: State, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        """Projected ascent on the dual, with Barzilai-Borwein step lengths. Solved rows drop out."""
        answer, kept = self._primal(program, multipliers), multipliers.clone()
        if not self.constraints.box:
            return answer, kept
        work = program | {
            "row": torch.arange(len(answer), device=answer.device),
            "point": answer.clone(),
            "multipliers": multipliers,
            "rate": torch.ones_like(program["level"]),
        }
        for iteration in range(EXACT):
            point, old, rate = work["point"], work["multipliers"], per_image(work["rate"], answer)
            residual = size(point - (point + old).clamp(work["low"], work["high"]))
            going = (residual > LEAK / 4 * size(point)) & (iteration < work["budget"])
            if not going.any():
                break
            pushed = point + old / rate
            new = (pushed - pushed.clamp(work["low"], work["high"])) * rate
            work |= {"change": new - old, "multipliers": new}
            if not going.all():
                work = take(work, going)
            point = self._primal(work, work["multipliers"])
            response = work["point"] - point
            curve = dot(work["change"], response).clamp_min(TINY)
            long, short = (
                dot(work["change"], work["change"]) / curve,
                curve / dot(response, response).clamp_min(TINY),
            )
            ceiling = 100 * self.constraints.subspace.dimension / self.constraints.subspace.k  # type: ignore[union-attr]
            work |= {"point": point, "rate": pick(short > long / 2, long, short).clamp(1, ceiling)}
            answer[work["row"]], kept[work["row"]] = point, work["multipliers"]
        return answer, kept
