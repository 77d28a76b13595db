"""`advdim.robust_accuracy`, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor

from advdim.attacks.api import check_callable
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.findings import FINDINGS, LOOSE_SENTENCE
from advdim.attacks.inputs import Budget, as_float, checked_budgets, checked_norm, model_inputs
from advdim.attacks.result import AttackResult, as_column
from advdim.attacks.strategy.efforts import EFFORTS
from advdim.attacks.strategy.figures import Figures
from advdim.attacks.strategy.stages import Scope
from advdim.attacks.tensors import run_attack
from advdim.bounds.budget import Share, chances_at, robust_share, within
from advdim.data.copies import copies_note
from advdim.errors import choose
from advdim.models.contract import Model

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class RobustAccuracy(Share):
    """The share of all images that the model gets right and no change within `eps` was found to fool.

    For a random model it is what one call gets. Without labels it is the share of predictions that hold.
    """

    eps: float
    labelled: bool
    _place: int = field(compare=False)  # of `eps` among the budgets of its call
    _images: Tensor = field(compare=False)
    _found: AttackResult = field(compare=False)  # searches stopped early, so its distances are not the least

    @property
    def norm(self) -> str:
        return self._found.norm

    @property
    def robust(self) -> Tensor:
        """(N,) bool. For a random model, whether most calls hold."""
        return ~within(self._found.distance.cpu().double(), self.eps).to(self._images.device)

    @property
    def chance(self) -> Tensor:
        """(N,) the chance that one call holds: 0 or 1, unless the model is random."""
        return torch.from_numpy(chances_at(self._found.per_call(), self.eps)).float().to(self._images.device)

    @cached_property
    def adversarial(self) -> Tensor:
        """Like the images, in float32. The clean image where it is robust, or misclassified to begin with.

        For a random model it is the point within the budget at which the fewest calls were right.
        """
        found = self._found
        if found.deepest is not None:
            return found.deepest[:, self._place]
        if not len(too_large := (self.robust & found.success).nonzero()[:, 0]):
            return found.adversarial
        return found.adversarial.index_copy(0, too_large, as_float(self._images[too_large], too_large.device))

    @property
    def clean(self) -> Share:
        """The accuracy with no change. Without labels there is none, and it is NaN."""
        return robust_share(self._found.counted_calls() if self.labelled else [], 0)

    @property
    def steps(self) -> Tensor:
        """(N,) gradients and queries spent on each image."""
        return self._found.steps

    @property
    def findings(self) -> dict[str, int]:
        return self._found.findings

    def __float__(self) -> float:
        return self.value

    def to_frame(self) -> "pd.DataFrame":
        """A row for each image. `distance` is the size of its example, and NaN where it is robust."""
        import pandas as pd

        found = self._found
        columns = {
            "prediction": found.prediction,
            "correct": found.distance > 0,
            "robust": self.robust,
            "chance": self.chance,
            "distance": found.distance.masked_fill(self.robust, torch.nan),
            "steps": found.steps,
            "counted": found.counted,
        }
        if not self.labelled:
            del columns["correct"]
        cells = {name: as_column(part) for name, part in columns.items()}
        return pd.DataFrame({"eps": self.eps} | cells | {"loose": self.loose})

    def plot(self, ax: Any = None) -> "Figure":
        return RobustAccuracies({self.eps: self}).plot(ax)

    def __repr__(self) -> str:
        return repr(RobustAccuracies({self.eps: self}))

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return RobustAccuracies({self.eps: self})._repr_html_()


class RobustAccuracies(dict[float, RobustAccuracy]):
    """By budget, in ascending order."""

    def to_frame(self) -> "pd.DataFrame":
        """A row for each budget and image."""
        import pandas as pd

        return pd.concat([score.to_frame().rename_axis("image") for score in self.values()]).reset_index()

    def plot(self, ax: Any = None) -> "Figure":
        from advdim.plots.accuracy import Curve, accuracy_figure

        first = next(iter(self.values()))
        curve = Curve(first._found.counted_calls(), only_at_budgets=True)
        up = "Accuracy" if first.labelled else "Predictions that hold"
        return accuracy_figure([curve], first.norm, budgets=list(self), up=up, ax=ax)

    def __repr__(self) -> str:
        first = next(iter(self.values()))
        what = "Robust accuracy" if first.labelled else "Predictions that hold"
        lines = [f"{what} at {s.norm} {eps:.4g}: {Share.__str__(s)}" for eps, s in self.items()]
        count = int(first._found.counted.sum())
        if first.labelled:
            lines.append(f"Clean accuracy on these {count} images: {first.clean}")
        else:
            lines.append(f"These {count} images have no labels, so a prediction that holds may be wrong.")
        lines += copies_note(len(first.robust) - count)
        lines += [LOOSE_SENTENCE] if first.loose else []
        return "\n".join(lines + [" ".join(FINDINGS[name]) for name in first.findings])

    def _repr_html_(self) -> str:
        from advdim.plots.notebook import as_html

        return as_html(repr(self), None)


@overload
def robust_accuracy(  # type: ignore[overload-overlap]
    model: Model, images: Any, labels: Any = None, *, eps: Budget, **options: Any
) -> RobustAccuracy: ...
@overload
def robust_accuracy(
    model: Model, images: Any, labels: Any = None, *, eps: Sequence[Budget], **options: Any
) -> RobustAccuracies: ...
def robust_accuracy(  # type: ignore[misc]
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    eps: Budget | Sequence[Budget],
    norm: str | None = None,
    effort: str = "default",
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> RobustAccuracy | RobustAccuracies:
    """The share of `images` that `model` still gets right under any change of size `eps` that can be found.

    Args:
        model, images, labels, device, batch_size: As for `attack`.
        eps: The budget in `norm`, on pixels in [0,1], such as 8 / 255. A list gives a result for each.
        norm: "l2", "linf", "l1" or "l0". It must be given.
        effort: "quick", "default" or "thorough".
    """
    check_callable(model)
    norm = checked_norm(norm, eps)
    budgets = checked_budgets(eps, norm)
    scope = Scope(choose("effort", effort, EFFORTS), Figures(least=False, budgets=budgets))
    images, labels = model_inputs(model, images, labels)
    found = run_attack(model, images, labels, Constraints(norm), scope, device, batch_size, seed)
    scores, labelled = RobustAccuracies(), labels is not None
    for place, budget in enumerate(budgets):
        share = robust_share(found.counted_calls(), budget)
        scores[budget] = RobustAccuracy(
            share.value, share.low, share.high, budget, labelled, place, images, found, loose=found.loose
        )
    listed = len(budgets) > 1 or isinstance(eps, list | tuple)
    return scores if listed else scores[budgets[0]]
