"""What `attack` returns."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from advdim.attacks.findings import FINDINGS, LOOSE_SENTENCE, Audit, audit_sentence
from advdim.attacks.inputs import checked_norm
from advdim.bounds.budget import LEVELS, robust_share
from advdim.bounds.quantile import Estimate, quantile
from advdim.data.copies import copies_note
from advdim.data.pixels import as_levels
from advdim.data.saving import lossless_suffixes, save_exactly
from advdim.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SHOWN_RATES = (0.1, 0.5, 0.9)  # in a notebook


def as_column(values: Tensor) -> Any:
    """A multi-hot row goes into one cell."""
    return values.cpu().numpy() if values.ndim == 1 else values.tolist()


@dataclass(frozen=True, repr=False)
class AttackResult:
    """What `attack` found for each of N images.

    Attributes:
        adversarial: The examples, or the clean image where none was found.
        distance: (N,) in the attack's norm: 0 if already fooled, and inf if no example was found.
        mse: (N,) the same examples' mean squared change.
        prediction: (N,) for the clean images; multi-hot if the labels are.
        attacked: (N,) True for the images that a success rate counts: those not yet fooled.
        counted: (N,) False for a copy of an earlier image, which is in no figure.
        steps: (N,) gradients taken, or queries made by a black-box attack.
        findings: For each diagnostic that fired, the number of images concerned.
        loose: Whether the model may be far less robust than these distances say.
    """

    adversarial: Tensor
    distance: Tensor
    mse: Tensor
    prediction: Tensor
    attacked: Tensor
    counted: Tensor
    steps: Tensor
    norm: str
    quantized: bool
    findings: dict[str, int]
    audit: Audit | None = None  # of the method auto
    loose: bool = False
    calls: Tensor | None = None  # (N, calls) for a random model: the distance at which each goes wrong
    deepest: Tensor | None = None  # (N, budgets, C, H, W), where such a model was attacked at budgets alone
    levels: int = LEVELS  # of the grid that quantized examples lie on
    norm_named: bool = True  # by the caller, and not left to the default

    @property
    def success(self) -> Tensor:
        """(N,) whether an example was found."""
        return self.distance.isfinite()

    @property
    def queries(self) -> Tensor:
        return self.steps

    def per_call(self) -> np.ndarray:
        """(N, calls): the distance at which each call is fooled. Only a random model has several."""
        return (self.distance[:, None] if self.calls is None else self.calls).cpu().double().numpy()

    def counted_calls(self) -> np.ndarray:
        """`per_call` without the copies, as every accuracy takes it."""
        return self.per_call()[self.counted.cpu().numpy()]

    def mse_at(self, rate: float = 0.9) -> Estimate:
        """The MSE that fools `rate` of the attacked images. Failures stay in the count."""
        return self._quantile(self.mse, rate)

    def distance_at(self, rate: float = 0.9) -> Estimate:
        """The same in the attack's norm. A `rate` of 0.5 gives the median."""
        return self._quantile(self.distance, rate)

    def _quantile(self, values: Tensor, rate: float) -> Estimate:
        return replace(quantile(values[self.attacked & self.counted].cpu().numpy(), rate), loose=self.loose)

    def robust_accuracy(self, budget: float, norm: str | None = None) -> float:
        """The share of all images that are not fooled within `budget`. Name its norm here or in `attack`.

        It has been challenged at the budgets of `attack`'s `eps`. A random model's is what one call gets.
        """
        if budget and (norm or not self.norm_named) and checked_norm(norm, budget) != self.norm:
            raise InputError(f"These distances are in {self.norm}. Attack again with norm={norm!r}.")
        return robust_share(self.counted_calls(), budget).value

    def to_frame(self) -> "pd.DataFrame":
        """A row for each image, in the order given."""
        import pandas as pd

        names = ("prediction", "attacked", "success", "distance", "mse", "steps", "counted")
        columns = {name: as_column(getattr(self, name)) for name in names}
        return pd.DataFrame(columns | {"loose": self.loose}).rename_axis("image")

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """`robust_accuracy` against the budget, with its 95% band."""
        from advdim.plots.accuracy import Curve, accuracy_figure

        return accuracy_figure([Curve(self.counted_calls())], self.norm, up="Images not fooled", ax=ax)

    def save(self, folder: str | Path, *, suffix: str | None = None) -> list[Path]:
        """Write each successful example, named by its index: as PNG, or as TIFF where that would lose."""
        if not self.quantized:
            raise InputError(
                "Rounding to 8 bits undoes these examples. Attack with quantize=True to save them."
            )
        rows = self.success.nonzero()[:, 0].tolist()
        suffix = suffix or lossless_suffixes(self.adversarial.shape[1], self.levels)[0]
        paths = [Path(folder) / f"{row:06d}{suffix}" for row in rows]
        if taken := next((path for path in paths if path.exists()), None):
            raise InputError(f"{taken} exists. Choose an empty folder.")
        for row, path in zip(rows, paths, strict=True):
            image = self.adversarial[row]
            save_exactly(path, as_levels(image.cpu().numpy(), self.levels))
        return paths

    def __repr__(self) -> str:
        attacked = self.attacked & self.counted
        count, fooled = int(attacked.sum()), int((self.success & attacked).sum())
        lines = [f"{fooled} of {count} attacked images fooled ({len(self.mse)} given)"]
        lines.append(f"MSE90 {self.mse_at(0.9)}")
        lines.append(f"{self.norm} distance at 90% {self.distance_at(0.9)}")
        lines += copies_note(int((~self.counted).sum()))
        lines += [audit_sentence(self.audit)] if self.audit else []
        lines += [LOOSE_SENTENCE] if self.loose else []
        return "\n".join(lines + [" ".join(FINDINGS[name]) for name in self.findings])

    def _repr_html_(self) -> str:
        import pandas as pd

        from advdim.plots.notebook import as_html

        sizes = {f"{self.norm} distance": self.distance_at, "MSE": self.mse_at}
        table = pd.DataFrame(
            {"To fool": f"{rate:.0%}"} | {name: str(size(rate)) for name, size in sizes.items()}
            for rate in SHOWN_RATES
        )
        return as_html(repr(self), table)
