"""At what size of change the single calls of a random model go wrong.

An example only says where most calls do. Whoever deploys the model gets one call, so accuracy is made of
these. docs/challenge.md gives the argument.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from advdim import storage
from advdim.attacks.attacker import Attacker
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.goal import Problem
from advdim.attacks.rowwise import per_image, size
from advdim.bounds.budget import WRONG

CALLS = 16  # at each stop. Their noise averages out over the images
STOPS = (0.0, 0.5, 0.9, 1.0, 1.2, 3.0)  # in lengths of the example; close where the answers turn
GROUPS = 32  # of images, each called apart: some models draw once for a batch, which would leave 16 draws
SEED_DIGITS = 7  # of an image's hexadecimal digest; they fit any generator's seed


def at_budgets(attacker: Attacker, problem: Problem, points: Tensor, budgets: Tensor, seed: int) -> Tensor:
    """(N, CALLS), rising: the least of the `budgets` at whose worst point each call is wrong.

    `points` are (N, budgets, C, H, W). It is 0 for a call that is wrong on the clean image, and inf for one
    that is always right. No call is taken to hold any budget on an image that is mostly wrong already.
    """
    margins = _margins(attacker, problem, lambda rows: [problem.x[rows], *points[rows].unbind(1)], seed)
    wrong = margins <= 0
    wrong[problem.fooled(problem.logits), :, 1:] = True
    return torch.cat([budgets.new_zeros(1), budgets]).where(wrong, torch.inf).amin(2)


def reaches(
    attacker: Attacker, problem: Problem, examples: Tensor, constraints: Constraints, seed: int
) -> Tensor:
    """(N, CALLS), rising: the multiple of its example's size up to which each call of an image is right.

    It is `WRONG` for a call that is wrong on the clean image. Without an example, which `examples` shows by
    holding the clean image, all that is known is that most calls hold. Half are then taken to reach nowhere.
    """

    def stops(rows: Tensor) -> Iterable[Tensor]:
        return (_along(problem.x[rows], examples[rows], stop, constraints) for stop in STOPS)

    margins = _margins(attacker, problem, stops, seed)
    most_calls = (torch.arange(CALLS, device=examples.device) >= CALLS / 2).float()
    has_example = size(examples - problem.x, "linf") > 0
    reach = _first_crossing(margins).where(has_example[:, None], most_calls)
    return reach.where(margins[:, :, 0] > 0, WRONG)


def _along(x: Tensor, examples: Tensor, multiple: float, constraints: Constraints) -> Tensor:
    """The images on the way to their `examples`, no further from `x` than this `multiple` of them."""
    delta = examples - x
    if constraints.norm == "l0":  # a shorter change has fewer values, and not smaller ones
        ranks = delta.abs().flatten(1).argsort(descending=True).argsort().view_as(delta)
        delta = delta.where(ranks + 1 <= per_image(multiple * size(delta, "l0"), delta), 0.0)
        multiple = max(multiple, 1)
    points = x + multiple * delta
    return points.clamp(0, 1) if constraints.box else points


def _margins(
    attacker: Attacker, problem: Problem, stops: Callable[[Tensor], Iterable[Tensor]], seed: int
) -> Tensor:
    """(N, CALLS, stops), sorted at each stop, and positive where a call is right.

    Every stop gets the same draws, so that luck is not taken for a loss. Other images get others.
    """
    call = partial(attacker.engine.map, attacker.reference)

    def of_group(rows: Tensor) -> Tensor:
        part, found = problem.take(rows), []
        digest = storage.digest_of_bytes(part.x[0].cpu().numpy().tobytes())
        for points in stops(rows):
            with attacker.holding(seed ^ int(digest[:SEED_DIGITS], 16)):
                found.append(torch.stack([_signed_margin(part, call(points)) for _ in range(CALLS)], 1))
        return torch.stack(found, 2)

    groups = torch.arange(len(problem.x), device=problem.x.device).chunk(GROUPS)
    return torch.cat(list(map(of_group, groups))).sort(1).values


def _signed_margin(problem: Problem, logits: Tensor) -> Tensor:
    """A tie goes as `argmax` has it, and NaN is no right answer."""
    margin = problem.margin(logits)
    right = ~problem.fooled(logits) & ~margin.isnan()
    margin = margin.nan_to_num()
    return torch.where(right, margin.clamp_min(torch.finfo(margin.dtype).tiny), margin.clamp_max(0))


def _first_crossing(margins: Tensor) -> Tensor:
    """Where a line through the stops first reaches 0. Past the last stop, no call is taken to hold."""
    stops = margins.new_tensor(STOPS)
    before, after = margins[:, :, :-1], margins[:, :, 1:]
    crossings = stops[:-1] + stops.diff() * before / (before - after)
    return crossings.where((before > 0) & (after <= 0), STOPS[-1]).amin(2)
