"""How far single calls of a random model stay right, on the way from an image to its example.

An example only says where most calls go wrong. Whoever deploys the model gets one call, so accuracy is made
of these. docs/robust-accuracy.md gives the argument.
"""

from functools import partial

import torch
from torch import Tensor

from advdim import storage
from advdim.attacks.attacker import Attacker
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.goal import Problem
from advdim.attacks.rowwise import per_image, scaled, size
from advdim.bounds.budget import WRONG

CALLS = 16  # at each stop. Their noise averages out over the images
STOPS = (0.0, 0.5, 0.9, 1.0, 1.2, 3.0)  # in lengths of the example; close where the answers turn
GROUPS = 32  # of images, each called apart: some models draw once for a batch, which would leave 16 draws
SEED_DIGITS = 7  # of an image's hexadecimal digest; they fit any generator's seed


def along(x: Tensor, examples: Tensor, multiples: Tensor, constraints: Constraints) -> Tensor:
    """The images on the way to their `examples`, no further from `x` than these `multiples` of them."""
    delta = examples - x
    if constraints.norm == "l0":  # a shorter change has fewer values, and not smaller ones
        ranks = delta.abs().flatten(1).argsort(descending=True).argsort().view_as(delta)
        delta = delta.where(ranks + 1 <= per_image(multiples * size(delta, "l0"), delta), 0.0)
        multiples = multiples.clamp_min(1)
    points = x + scaled(delta, multiples)
    return points.clamp(0, 1) if constraints.box else points


def reaches(
    attacker: Attacker, problem: Problem, examples: Tensor, constraints: Constraints, seed: int
) -> Tensor:
    """(N, CALLS), rising: the multiple of its example's size up to which each call of an image is right.

    It is `WRONG` for a call that is wrong on the clean image. Without an example, which `examples` shows by
    holding the clean image, all that is known is that most calls hold. Half are then taken to reach nowhere.
    """
    groups = torch.arange(len(examples), device=examples.device).chunk(GROUPS)
    margins = torch.cat(
        [_margins(attacker, problem.take(rows), examples[rows], constraints, seed) for rows in groups]
    )
    most_calls = (torch.arange(CALLS, device=examples.device) >= CALLS / 2).float()
    has_example = size(examples - problem.x, "linf") > 0
    reach = _first_crossing(margins).where(has_example[:, None], most_calls)
    return reach.where(margins[:, :, 0] > 0, WRONG)


def _margins(
    attacker: Attacker, problem: Problem, examples: Tensor, constraints: Constraints, seed: int
) -> Tensor:
    """(N, CALLS, stops), sorted at each stop, and positive where a call is right.

    Every stop gets the same draws, so that luck is not taken for a loss. Other images get others.
    """
    digest = storage.digest_of_bytes(problem.x[0].cpu().numpy().tobytes())
    call, stops = partial(attacker.engine.map, attacker.reference), []
    for stop in STOPS:
        points = along(problem.x, examples, torch.full_like(problem.sign, stop), constraints)
        with attacker.holding(seed ^ int(digest[:SEED_DIGITS], 16)):
            stops.append(torch.stack([_signed_margin(problem, call(points)) for _ in range(CALLS)], 1))
    return torch.stack(stops, 2).sort(1).values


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
