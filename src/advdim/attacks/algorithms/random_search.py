"""Random search inside a ball, by scores alone: Square's proposals, several in each step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.algorithms.bounded import Bounded, Inside
from advdim.attacks.algorithms.square import HEIGHT, squares
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.rowwise import per_image, pick
from advdim.models.contract import Logits

SINGLE_PIXELS = 100.0  # a progress at which a square is one pixel, as the sparse norms need


@dataclass(frozen=True)
class RandomSearch(Bounded):
    """A step tries a square at each of `passes` places. The next one also tries all that helped, together.

    `at.momentum` holds the sum of those squares, and `found.margin` the margin at `at.delta`.
    """

    def update(self, model: Logits, constraints: Constraints, s: Inside) -> None:
        count, at = len(s.radius), s.at
        rows = torch.arange(count, device=s.radius.device)
        each = rows.repeat(self.passes)
        problem, trial, radius = s.problem.take(each), at.take(each), s.radius[each]

        moves = constraints.project(self.moves(problem.x, s.progress[each], radius))
        moves[:count] = at.momentum
        self.ball.step(trial, moves, -torch.ones_like(radius), radius)
        point = constraints.point(problem.x, trial.delta)
        logits = model(point)

        # An example that wins by a tie has no lower margin than a miss that loses by one.
        margins = problem.margin_to(logits, s.rival[each]).nan_to_num(torch.inf)
        cost = torch.where(problem.fooled(logits), margins - problem.safety, margins)
        best = cost.view(self.passes, count).argmin(0) * count + rows
        current = s.found.margin[each]
        helped = ((margins < current) & current.isfinite()).index_fill(0, torch.cat([rows, best]), False)
        at.momentum = (moves * per_image(helped, moves)).view(self.passes, *at.delta.shape).sum(0)
        accepted = margins[best] <= s.found.margin + self.luck
        at.delta = pick(accepted, trial.delta[best], at.delta)
        self.record(s, point[best] - s.problem.x, logits[best], margins[best], accepted)

    def moves(self, x: Tensor, progress: Tensor, radius: Tensor) -> Tensor:
        if self.ball.norm == "linf":
            return squares(x, progress) * per_image(2 * radius, x)
        if self.ball.norm == "l2":
            return squares(x, progress) * per_image(HEIGHT * radius / x[0].numel() ** 0.5, x)
        height = torch.ones_like(radius) if self.ball.norm == "l0" else radius.clamp(max=1) * (1 - progress)
        return squares(x, progress + SINGLE_PIXELS) * per_image(height, x)
