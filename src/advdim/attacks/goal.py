"""What an attack must achieve, as a margin that is positive until the model is fooled."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.rowwise import Record, per_image
from advdim.models.contract import Logits

type Pullback = Callable[[Tensor], Tensor]  # from weights on the logits to the input gradient of their sum
ALL_RIVALS = -1  # in place of one rival class


@dataclass
class Goal(Record):
    """Both goals can share one batch. Logits have the shape (N, classes)."""

    label: Tensor
    sign: Tensor  # +1 to leave that class, -1 to reach it

    @property
    def targeted(self) -> Tensor:
        return self.sign < 0

    def scores(self, logits: Tensor) -> Tensor:
        """The values whose largest is the model's answer."""
        return logits

    def split(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The score of `label`, (N,), and all scores with that one at minus infinity, (N, classes)."""
        scores, label = self.scores(logits), self.label[:, None]
        return scores.gather(1, label)[:, 0], scores.scatter(1, label, -torch.inf)

    def margin(self, logits: Tensor) -> Tensor:
        own, others = self.split(logits)
        return self.sign * (own - others.amax(1))

    def margins(self, logits: Tensor) -> Tensor:
        """The lead of `label` over each class, (N, classes). Over itself it is infinite."""
        own, others = self.split(logits)
        return own[:, None] - others

    def margin_to(self, logits: Tensor, rival: Tensor) -> Tensor:
        """Against each row's `rival`, which may be `ALL_RIVALS`."""
        lead = self.margins(logits).gather(1, rival.clamp_min(0)[:, None])[:, 0]
        return torch.where(rival == ALL_RIVALS, self.margin(logits), lead)

    def fooled(self, logits: Tensor, lead: Tensor | float = 0.0) -> Tensor:
        """The one test of success: the goal is met by more than `lead`, or wins a tie by `argmax`."""
        margin = self.margin(logits)
        says_label = self.scores(logits).argmax(1) == self.label
        wins_tie = (margin == 0) & (says_label == self.targeted)
        return (margin < -lead) | wins_tie

    def met_by(self, logits: Tensor) -> Tensor:
        """(N, M): whether each of M other images, with these `logits`, would meet each row's goal."""
        return (logits.argmax(1) == self.label[:, None]) == self.targeted[:, None]

    def against(self, rivals: Tensor) -> Tensor:
        """The weights on the logits that give the margin against a mixture of `rivals`, (N, classes)."""
        return self.scores(self.sign[:, None] * (-rivals).scatter(1, self.label[:, None], 1.0))

    def rivals(self, logits: Tensor, temperature: Tensor | float = 1e-12) -> Tensor:
        """The other classes' softmax. Cold, it is the best of them."""
        others = self.split(logits)[1]
        return ((others - others.amax(1, keepdim=True)).T / temperature).T.softmax(1)

    def facing(self, logits: Tensor, rival: Tensor, temperature: Tensor | float) -> tuple[Tensor, Tensor]:
        """The margin against each row's `rival`, and the weights on the logits that give its gradient.

        A row with `ALL_RIVALS` faces their softmax at this `temperature`.
        """
        alone, column = rival != ALL_RIVALS, rival.clamp_min(0)[:, None]
        one_hot = torch.zeros_like(logits).scatter_(1, column, 1.0)
        mixture = torch.where(alone[:, None], one_hot, self.rivals(logits, temperature))
        return self.margin_to(logits, rival), self.against(mixture)

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """Weights whose gradient is parallel to that loss's, but does not underflow on a confident model."""
        return self.against(self.rivals(logits, 1.0))


@dataclass
class Problem(Goal):
    x: Tensor  # the clean images
    logits: Tensor  # theirs, from the user's model in float32
    safety: Tensor  # how far past the boundary an attack aims; half of it must remain at verification

    @property
    def clean_margin(self) -> Tensor:
        return self.margin(self.logits).clamp_min(0) + self.safety


@dataclass
class MultiLabelProblem(Problem):
    """Flip any one of several independent labels.

    The logits come with a zero in front. Turned so that a wrong label scores above that zero, they are the
    scores of an ordinary classifier, whose class 0 says that all labels are right.
    """

    turns: Tensor  # like the logits: -1 for a label that is present, and otherwise +1

    def scores(self, logits: Tensor) -> Tensor:
        return logits * self.turns

    def met_by(self, logits: Tensor) -> Tensor:
        return ((logits > 0) != (self.turns[:, None] < 0)).any(2)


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
        with torch.enable_grad():  # as `grad_outputs`, the weights would make PyTorch import SymPy
            total = (logits * (scale * weights)).sum()
        (gradient,) = torch.autograd.grad(total, point, materialize_grads=True)
        divisor: Tensor | float = scale
        if scale != 1:  # what is left of a gradient that overflowed would mislead, so all of it goes
            divisor = per_image(torch.where(gradient.sum((1, 2, 3)).isfinite(), scale, torch.inf), point)
        return torch.div(gradient, divisor, out=torch.empty_like(point)).nan_to_num_(0.0, 0.0, 0.0)

    return logits.detach(), pullback
