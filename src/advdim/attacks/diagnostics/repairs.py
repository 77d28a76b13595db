"""A gradient for a model whose own is missing or wrong."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import torch
from torch import Tensor

from advdim.attacks.constraints.stairs import Stairs
from advdim.attacks.diagnostics import differences, interception
from advdim.attacks.diagnostics.interception import Trace
from advdim.attacks.diagnostics.outputs import DIFFERENT, apart, scale_of
from advdim.attacks.engine.queue import Engine
from advdim.attacks.goal import linearize
from advdim.attacks.rowwise import TOP_LEVEL
from advdim.devices import out_of_memory
from advdim.models.contract import Logits, Model

MASKED = 1e3  # a logit this many times those in play has lost its digits
ASIDE = 0.02  # toward noise. A right gradient is refuted where the probe lies on a kink, but not there too
MOST_LEVELS = 2048  # finer stairs are a slope


class Gradient(StrEnum):
    """The state of a model's gradient. Each value but the first names a finding."""

    OWN = "own"
    BLOCKED = "blocked"
    BYPASSED = "bypassed"
    TWIN = "twin"
    WRONG = "wrong_gradient"
    MISLEADING = "misleading"  # wrong, and beyond repair
    MISSING = "no_gradient"


@dataclass(frozen=True)
class Gradients:
    model: Logits
    engine: Engine
    probe: Tensor  # a photo and noise
    logits: Tensor
    random: bool

    @cached_property
    def contrast(self) -> Tensor:
        """Weights in which every class has a part, on the scale of a gap between two."""
        live = self.logits[0].abs() < MASKED * scale_of(self.logits)[0]
        weights = torch.arange(len(live), device=live.device).cos() * live
        return torch.nn.functional.normalize(
            (weights - weights.sum() / live.sum().clamp_min(1)) * live, dim=0
        )

    def of(self, model: Logits) -> Tensor:
        """The gradient of the contrast at the probe; zero if the model refuses to give one."""
        try:
            return self.engine.map(
                lambda x: linearize(model, x)[1](self.contrast.expand(len(x), -1)), self.probe
            )
        except (RuntimeError, IndexError, TypeError) as error:
            if out_of_memory(error):
                raise
            return torch.zeros_like(self.probe)

    def repaired(self, own: Tensor, trace: Trace, stairs: Stairs | None) -> tuple[Logits | None, Gradient]:
        """The model with a better gradient than its `own`, if it needs one, and what was the matter."""
        model, probe = self.model, self.probe
        if trace.blocked and self.of(through := interception.straight_through(model)).any():
            return through, Gradient.OWN if own.any() else Gradient.BLOCKED
        if not own.any():
            working = next((s for s in _bypasses(model, probe, stairs) if self.of(s).any()), None)
            return working, Gradient.BYPASSED if working else Gradient.MISSING
        if self.has_twin():
            return _on_own_outputs(model), Gradient.TWIN
        elsewhere = replace(self, probe=probe.lerp(torch.rand_like(probe), ASIDE))
        if not (self.refuted(model) and elsewhere.refuted(model)):
            return None, Gradient.OWN
        if not self.refuted(whole := interception.reattached(model)):
            return whole, Gradient.WRONG
        if probe[0].numel() <= differences.MOST_VALUES:
            return differences.estimated(model, self.engine, random=self.random), Gradient.WRONG
        return None, Gradient.MISLEADING

    def steady(self, model: Logits) -> Logits:
        """Without its randomness, so that every check can run on it."""
        return differences.frozen(model) if self.random else model

    def has_twin(self) -> bool:
        """Whether asking for a gradient changes the outputs, and repeating a pass does not."""
        model = self.steady(self.model)
        with_gradient = self.engine.map(lambda x: linearize(model, x)[0], self.probe)
        without, again = (self.engine.map(model, self.probe) for _ in range(2))
        return bool(apart(with_gradient, without)[0] > DIFFERENT >= apart(again, without)[0])

    def refuted(self, model: Logits) -> bool:
        """Whether finite differences disagree with the model's gradient at the photo."""
        copies = self.probe[:1].repeat(differences.DIRECTIONS, 1, 1, 1)  # each with the draw of its direction
        gradients = replace(self, probe=copies).of(self.steady(model))
        return differences.refute(self.steady(model), self.engine, copies, self.contrast, gradients)


def _bypasses(model: Logits, probe: Tensor, stairs: Stairs | None) -> list[Logits]:
    try:
        return [interception.reattached(model), interception.bypassed(model, probe, stairs)]
    except (RuntimeError, ValueError):
        return [interception.reattached(model)]


def _on_own_outputs(model: Logits) -> Logits:
    """For a model that computes its gradient on a twin: the real outputs, with that gradient."""

    def logits(images: Tensor) -> Tensor:
        twin = model(images)
        with torch.no_grad():
            real = model(images)
        return real + (twin - twin.detach())

    return logits


def stairs_in(model: Model, noise: Tensor, *, smooth: bool) -> Stairs | None:
    """The levels of the model's rounding, if what it rounds is a multiple of the image itself.

    A threshold in a `smooth` model, one with a gradient, only chooses between branches.
    """
    kind, rounded = Trace(model, noise.clone()).rounding or ("", noise)
    if kind not in ("round", "floor", "trunc", "threshold") or (smooth and kind == "threshold"):
        return None
    x, seen = noise.flatten().cpu().double(), rounded.flatten().cpu().double()
    levels = float(((x - x.mean()) * seen).mean() / x.var(correction=0))
    shift = float(seen.mean() - levels * x.mean())
    if not 0.5 < levels < MOST_LEVELS or (seen - levels * x - shift).abs().max() > DIFFERENT:
        return None
    if kind == "threshold":  # one edge, where what is compared passes zero
        return Stairs(1.0, round(1 + shift / levels, 5)) if 0 < -shift < levels else None
    return Stairs(round(levels, 3), round(shift + 0.5 * (kind == "round"), 3))


def hidden_8_bits(model: Logits, probe: Tensor) -> Stairs | None:
    """A rounding to 8 bits that ran out of our sight: the logits are then the same across a level."""
    grid = (probe * TOP_LEVEL).round().clamp(1, TOP_LEVEL - 1)
    for offset in (0.0, 0.5):
        low, high = (model((grid + within - offset) / TOP_LEVEL) for within in (0.1, 0.9))
        if low.equal(high):
            return Stairs(TOP_LEVEL, offset)
    return None
