"""Points to start a search from, other than the clean image."""

from dataclasses import replace

import torch
from torch import Tensor

from advdim.attacks.judging.results import Results
from advdim.attacks.rowwise import scaled, size, unit

POOL = 256  # of the job's own images, among which one of another class is sought
MADE, SIDES = 4, (1, 2, 4, 8)  # where none will do: so many of noise at each of these grains, and the finest
PASSES = 7  # that bring a start back to the boundary
DRAWS = 32  # at most, of a random model at each. A start may stay well past the boundary
BLIND_RMS = 0.1  # of noise, for an image with no example to take its length from


def noise(results: Results, rows: Tensor) -> Tensor:
    """A random start, as far out as the example held."""
    constraints, x, known = results.constraints, results.problem.x[rows], size(results.delta(rows))
    length = known.where(known > 0, BLIND_RMS * x[0].numel() ** 0.5)
    start = scaled(unit(constraints.project(torch.randn_like(x))), length)
    return start if constraints.coupled else start.clamp_(*constraints.room(x))


def toward_other_classes(results: Results, rows: Tensor, *, nearest: bool = True) -> Tensor:
    """Where the line to an image that meets the goal crosses the boundary; noise if there is no such point.

    The image is the `nearest` one, or else any. What is found is offered to the results too.
    """
    everything, line = results.problem, results.blank(rows)
    line.verifier = replace(line.verifier, most_draws=DRAWS)
    problem, every = line.problem, slice(None, None, max(1, len(everything.x) // POOL))
    pool, logits = everything.x[every], everything.logits[every]
    if not problem.met_by(logits).any(1).all():
        channels, *shape = pool.shape[1:]
        grains = [torch.rand(MADE, channels, side, side, device=pool.device) for side in (*SIDES, max(shape))]
        made = torch.cat([torch.nn.functional.interpolate(grain, shape) for grain in grains])
        made = torch.cat([made, made[-MADE:].round()])
        pool = torch.cat([pool, made])
        logits = torch.cat([logits, results.engine.map(results.ready.reference, made)])
    if nearest:
        cost = torch.cdist(problem.x.flatten(1), pool.flatten(1))
    else:
        cost = torch.rand(len(rows), len(pool), device=pool.device)
    cost, chosen = cost.masked_fill(~problem.met_by(logits), torch.inf).min(1)
    able = line.rows[cost.isfinite()]
    toward = results.constraints.project(pool[chosen[able]] - problem.x[able])
    line.offer(able, toward, tolerance=0.0, most=1.0, passes=PASSES)
    results.steps[rows] += PASSES
    results.adopt(rows, line)
    start, lost = line.delta(line.rows), line.missing(line.rows)
    return start.index_copy_(0, lost, noise(results, rows[lost])) if len(lost) else start
