"""Points already past the boundary, for attacks that walk back toward the image."""

import torch
from torch import Tensor

from advdim.attacks.goal import margin
from advdim.attacks.ledger import Ledger

POOL, HALVINGS = 48, 10
QUERIES = HALVINGS + 1  # for each image; the last verifies


def from_other_classes(ledger: Ledger, rows: Tensor, spare: Tensor) -> None:
    """Offer the point where the line to the nearest image that meets the goal crosses the boundary.

    The images tried are the batch's own, the `spare` ones, noise and flat colors.
    """
    problem, constraints, judge = ledger.part(rows), ledger.constraints, ledger.judge
    x, everything = problem["x"], ledger.problem["x"]
    shape = x.shape[1:]
    noise = [
        torch.nn.functional.interpolate(torch.rand(4, shape[0], side, side, device=x.device), shape[1:])
        for side in (1, 2, 4, 8, max(shape[1:]))
    ]
    pool = torch.cat([everything[:: max(1, len(everything) // POOL)], spare, *noise, noise[-1].round()])
    meets = torch.stack([margin(z.expand(len(x), -1), problem) < 0 for z in judge.logits(pool)], 1)
    nearest, index = torch.cdist(x.flatten(1), pool.flatten(1)).masked_fill(~meets, torch.inf).min(1)
    found = nearest.isfinite()
    if found.any():
        rows = rows[found]
        toward = constraints.project(pool[index[found]] - x[found])
        ledger.offer(rows, judge.along_ray(ledger.part(rows), toward, constraints, 0.0, 1.0, HALVINGS))
