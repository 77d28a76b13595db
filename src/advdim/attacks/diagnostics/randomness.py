"""How random a model is, and over how many draws a search must average to see through that."""

import math

import torch
from torch import Tensor

from advdim.attacks.diagnostics.outputs import apart, scale_of
from advdim.attacks.goal import Goal, linearize
from advdim.attacks.rowwise import over, size
from advdim.models.contract import Logits

RANDOM = 1e-4  # a change in the logits between equal passes that no rounding explains
LOOKS = 8  # a model may be random only now and then
MOST_DRAWS = 8  # in a step of a search. Momentum averages further
GRADIENT_NOISE = 1.0  # that the mean of those draws may keep, relative to the true gradient's length
MARGIN_NOISE = 0.2  # and in the margin, relative to the spread of the logits


def one_by_one(model: Logits, images: Tensor) -> Tensor:
    return torch.cat([model(image[None]) for image in images])


def margin_deviation(model: Logits, probe: Tensor, logits: Tensor) -> float:
    """Of the photo's margin from one pass to the next, or 0 if rounding explains all changes."""
    looks = torch.stack([one_by_one(model, probe) for _ in range(LOOKS)])
    if not any(apart(look, logits).max() > RANDOM for look in looks):
        return 0.0
    margins = looks[:, 0, logits[0].topk(2).indices].diff().nan_to_num(0, 0, 0)
    return max(float(margins.std()), RANDOM * float(scale_of(logits)[0]))


def draws_needed(model: Logits, photo: Tensor, logits: Tensor, deviation: float) -> int:
    """`logits` are those of the `photo`, and `deviation` that of its margin."""
    goal = Goal(logits.argmax(1), logits.new_ones(1))
    weights = goal.against(goal.rivals(logits))
    gradients = torch.cat([linearize(model, photo)[1](weights) for _ in range(LOOKS)])
    variance = gradients.var(0).sum()
    signal = (size(gradients.mean(0, keepdim=True))[0] ** 2 - variance / LOOKS).clamp_min(0)
    for_gradient = over(variance, signal * GRADIENT_NOISE**2)

    spread = logits[logits.abs() <= scale_of(logits)].std(correction=0)
    for_margin = over(deviation, spread * MARGIN_NOISE) ** 2
    return math.ceil(for_gradient.maximum(for_margin).clamp(1, MOST_DRAWS))


def averaged(model: Logits, draws: int) -> Logits:
    """Separate calls, since some models draw once for a whole batch."""
    return lambda images: torch.stack([model(images) for _ in range(draws)]).mean(0)
