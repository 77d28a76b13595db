"""`advdim.certify`, and what it returns."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.api import check_callable
from advdim.attacks.attacker import Attacker
from advdim.attacks.inputs import as_float, check_logits, checked_classes, model_inputs
from advdim.attacks.runner import Chunks
from advdim.bounds.budget import Share, share_of
from advdim.data import copies
from advdim.errors import InputError
from advdim.models.contract import Model, device_of
from advdim.settings.typed import as_budget
from advdim.smoothing.attacking import least_change
from advdim.smoothing.sampling import ceiling, ceiling_sentence, certified
from advdim.smoothing.settings import Smoothing
from advdim.smoothing.votes import PASSES_OF_AN_ATTACK, Voting

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

ABSTAIN = -1
SHOWN = (0.0, 1.0, 2.0)  # radii in a summary, in sigmas


@dataclass(frozen=True, repr=False)
class Certificates:
    """What `certify` proved of the smoothed model, which answers with the class of most noisy copies.

    Attributes:
        prediction: (N,) its answer, or -1 where it abstains.
        radius: (N,) no smaller L2 change alters `prediction`; 0 where it abstains.
        correct: (N,) whether it answers, and with the label if there is one.
        draws: (N,) the noisy copies spent on each image.
        distance: (N,) with `attack`, a change of this size makes it wrong; inf if none was found.
        counted: (N,) False for a copy of an earlier image, which is in no figure.
    """

    prediction: Tensor
    radius: Tensor
    correct: Tensor
    draws: Tensor
    distance: Tensor | None
    counted: Tensor
    smoothing: Smoothing
    eps: float | None  # the only radius that was tried, if one was given
    labelled: bool

    @property
    def ceiling(self) -> float:
        """The largest radius that the draws can certify."""
        return ceiling(self.smoothing, self.eps)

    @property
    def abstained(self) -> Tensor:
        return self.prediction == ABSTAIN

    def accuracy(self, eps: float = 0.0) -> Share:
        """The share of all images that are right, and certified up to the L2 radius `eps`."""
        if self.eps and eps > self.eps:
            raise InputError(f"Only radii up to {self.eps:g} were tried. For {eps:g}, certify without eps.")
        holds = (self.correct & (self.radius >= eps))[self.counted]
        return share_of(int(holds.sum()), len(holds))

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        columns = {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}
        return pd.DataFrame({name: part.cpu().numpy() for name, part in columns.items()})

    def plot(self, ax: Any = None) -> "Figure":
        from advdim.plots.accuracy import Curve, accuracy_figure

        radii = (self.radius * self.correct)[self.counted].cpu().numpy()
        curves = [
            Curve(radii, "certified", certified=True, only_at_budgets=bool(self.eps), ceiling=self.ceiling)
        ]
        if self.distance is not None:
            curves.append(Curve(self.distance[self.counted].cpu().numpy(), "attacked"))
        up = "Accuracy of the smoothed model" if self.labelled else "Smoothed predictions that hold"
        return accuracy_figure(curves, "l2", budgets=[self.eps] if self.eps else [], up=up, ax=ax)

    def __repr__(self) -> str:
        sigma, alpha = self.smoothing.sigma, self.smoothing.alpha
        lines = [
            f"Certificates for the model smoothed with noise of sigma {sigma:g}, not for the model itself.",
            f"Each holds with probability {1 - alpha:g}.",
        ]
        if not self.eps:  # with it, an image that is out of reach is given up before it can answer
            abstained = self.abstained[self.counted]
            lines[-1] += f" It abstains on {int(abstained.sum())} of {len(abstained)} images."
        radii = [self.eps] if self.eps else [k * sigma for k in SHOWN]
        lines += [f"Certified at l2 {eps:g}: {self.accuracy(eps)}" for eps in radii if eps < self.ceiling]
        lines.append(ceiling_sentence(self.smoothing, self.eps))
        if not self.labelled:
            lines.append("The images have no labels, so a certified prediction may be wrong.")
        return "\n".join(lines + copies.copies_note(int((~self.counted).sum())))

    def _repr_html_(self) -> str:
        from advdim.plots.notebook import as_html

        return as_html(repr(self), None)


def certify(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    sigma: float = Smoothing.sigma,
    draws: int = Smoothing.draws,
    alpha: float = Smoothing.alpha,
    eps: float | None = None,
    attack: bool = False,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Certificates:
    """Certify an L2 radius around each image for the *smoothed* model. It says nothing of `model` itself.

    Args:
        model, images, labels, device, batch_size: As for `attack`. Train the model under the same noise.
        sigma: The deviation of the Gaussian noise, on pixels in [0,1]; 0.25 by default.
        draws: The most noisy copies for an image. They bound the radius: the default of 10,000 allows
            3.2 sigma, and 100,000 allow 3.8.
        alpha: The chance that an image's certificate is wrong; 0.001 by default.
        eps: If only this L2 radius matters, each image stops once it is certified or out of reach.
        attack: Also search for a change that turns the smoothed model, as an upper bound.
    """
    check_callable(model)
    smoothing, enough = Smoothing(sigma, draws, alpha), None if eps is None else as_budget(eps)
    images, labels = model_inputs(model, images, labels)
    where, count = devices.resolve(device or device_of(model) or images.device), len(images)
    if not count:
        none = images.new_zeros(0, dtype=torch.long)
        distance, labelled = none.float() if attack else None, labels is not None
        return Certificates(
            none, none.float(), none.bool(), none, distance, none.bool(), smoothing, enough, labelled
        )
    attacks = max(1, count * int(draws) // PASSES_OF_AN_ATTACK)
    ready = Attacker(model, as_float(images[:1], where), attacks=attacks, batch_size=batch_size)
    if labels is not None:
        labels = checked_classes("labels", labels, count, ready.diagnosis.classes)
    check_logits(ready.clean_logits(images), range(count))
    return certificates(ready, images, labels, smoothing, enough, attack=attack, seed=seed)


def certificates(
    ready: Attacker,
    images: Tensor,
    labels: Tensor | None,
    smoothing: Smoothing,
    enough: float | None = None,
    *,
    attack: bool,
    seed: int,
) -> Certificates:
    """Of any number of images as the caller holds them, and on their device."""
    voting = Voting(ready, smoothing.sigma)

    def of_chunk(rows: range) -> Certificates:
        x = as_float(images[rows.start : rows.stop], ready.device)
        truth = None if labels is None else labels[rows.start : rows.stop].to(ready.device)
        return _at_once(voting, x, truth, smoothing, enough, attack=attack)

    with ready.holding(seed):
        parts = Chunks(ready).map(of_chunk, len(images))
    joined: dict[str, Any] = {
        name: torch.cat([getattr(part, name).to(images.device) for part in parts])
        for name, values in vars(parts[0]).items()
        if isinstance(values, Tensor)
    }
    joined["counted"] = copies.counted(images, labels)
    return replace(parts[0], **joined)


def _at_once(
    voting: Voting,
    images: Tensor,
    labels: Tensor | None,
    smoothing: Smoothing,
    enough: float | None,
    *,
    attack: bool,
) -> Certificates:
    chosen, radius, draws = certified(voting, images, smoothing, enough)
    truth, prediction = chosen if labels is None else labels, chosen.where(radius > 0, ABSTAIN)
    distance = None
    if attack:
        wrong = (prediction != truth) & (prediction != ABSTAIN)
        distance, rows = torch.zeros_like(radius), (~wrong).nonzero()[:, 0]
        if len(rows):
            distance[rows] = least_change(voting, images[rows], truth[rows], smoothing)
    correct, counted = prediction == truth, torch.ones_like(chosen, dtype=torch.bool)
    labelled = labels is not None
    return Certificates(prediction, radius, correct, draws, distance, counted, smoothing, enough, labelled)
