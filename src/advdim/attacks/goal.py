"""What an attack must achieve, as a margin that is positive until the model is fooled."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.rowwise import Record, per_image
from advdim.models.contract import Logits

Pullback = Callable[[Tensor], Tensor]  # from weights on the logits to the input gradient of their sum


@dataclass
class Goal(Record):
    """Both goals can share one batch."""

    label: Tensor
    sign: Tensor  # +1 to leave that class, -1 to reach it

    def split(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The logit of `label`, (N,), and all logits with that one at minus infinity, (N, classes)."""
        label = self.label[:, None]
        return logits.gather(1, label)[:, 0], logits.scatter(1, label, -torch.inf)

    def margin(self, logits: Tensor) -> Tensor:
        own, others = self.split(logits)
        return self.sign * (own - others.amax(1))

    def against(self, rivals: Tensor) -> Tensor:
        """The weights on the logits that give the margin against a mixture of `rivals`, (N, classes)."""
        return self.sign[:, None] * (-rivals).scatter(1, self.label[:, None], 1.0)

    def rivals(self, logits: Tensor, temperature: Tensor | float = 1e-12) -> Tensor:
        """The other classes' softmax. Cold, it is the best of them; at 1 it gives cross-entropy's slope."""
        others = self.split(logits)[1]
        return ((others - others.amax(1, keepdim=True)).T / temperature).T.softmax(1)


@dataclass
class Problem(Goal):
    x: Tensor  # the clean images
    logits: Tensor  # theirs, from the user's model in float32
    safety: Tensor  # how far past the boundary an attack aims; half of it must remain at verification

    @property
    def clean_margin(self) -> Tensor:
        return self.margin(self.logits).clamp_min(0) + self.safety


def linearize(model: Logits, point: Tensor) -> tuple[Tensor, Pullback]:
    """The logits at `point`, and the way to a gradient there. A model with no gradient gives zeros.

    A model in half precision has a `loss_scale`, which keeps its backward pass from underflowing.
    """
    point, scale = point.detach().requires_grad_(), getattr(model, "loss_scale", 1.0)
    with torch.enable_grad():
        logits = model(point)

    def pullback(weights: Tensor) -> Tensor:
        if not logits.requires_grad:
            return torch.zeros_like(point)
        (gradient,) = torch.autograd.grad(logits, point, scale * weights, materialize_grads=True)
        divisor: Tensor | float = scale
        if scale != 1:  # what is left of a gradient that overflowed would mislead, so all of it goes
            divisor = per_image(torch.where(gradient.sum((1, 2, 3)).isfinite(), scale, torch.inf), point)
        return torch.div(gradient, divisor, out=torch.empty_like(point)).nan_to_num_(0.0, 0.0, 0.0)

    return logits.detach(), pullback
