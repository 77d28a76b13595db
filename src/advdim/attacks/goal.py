"""What an attack must achieve, as a margin that is positive until the model is fooled.

A problem is a `State` with the clean images `x`, a class `label`, and a `sign`: +1 to leave that class
and -1 to reach it. Both goals can therefore share one batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from advdim.attacks.rowwise import State
from advdim.models.contract import Logits

Gradient = Callable[[Callable[[Tensor], Tensor]], Tensor]


def split(logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """The logit of `label`, (N,), and all logits with that one at minus infinity, (N, classes)."""
    return logits.gather(1, label[:, None])[:, 0], logits.scatter(1, label[:, None], -torch.inf)


def margin(logits: Tensor, problem: State) -> Tensor:
    own, others = split(logits, problem["label"])
    return problem["sign"] * (own - others.amax(1))


def soft_margin(logits: Tensor, problem: State, temperature: Tensor) -> Tensor:
    """The margin against all rivals at once. At temperature 1 its gradient is parallel to cross-entropy's."""
    own, others = split(logits, problem["label"])
    weights = ((others - others.amax(1, keepdim=True)).detach() / temperature[:, None]).softmax(1)
    return problem["sign"] * (own - (weights * logits).sum(1))


def linearize(model: Logits, point: Tensor) -> tuple[Tensor, Gradient]:
    """The logits at `point`, and a function that gives the input gradient of an objective of them.

    The objective may thus depend on what the forward pass found. A model with no gradient gives zeros.
    """
    point = point.detach().requires_grad_()
    with torch.enable_grad():
        logits = model(point)

    def gradient(objective: Callable[[Tensor], Tensor]) -> Tensor:
        if not logits.requires_grad:
            return torch.zeros_like(point)
        with torch.enable_grad():
            (grad,) = torch.autograd.grad(objective(logits).sum(), point, materialize_grads=True)
        return grad.contiguous().nan_to_num(0.0, 0.0, 0.0)

    return logits.detach(), gradient
