"""A few passes over a model that tell what kind it is, before any attack."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from advdim.attacks.constraints.stairs import Stairs
from advdim.attacks.diagnostics import masking, outputs
from advdim.attacks.diagnostics.interception import Trace
from advdim.attacks.diagnostics.outputs import DIFFERENT, apart, scale_of
from advdim.attacks.diagnostics.randomness import (
    MOST_DRAWS,
    RANDOM,
    averaged,
    draws_needed,
    margin_deviation,
    one_by_one,
)
from advdim.attacks.diagnostics.repairs import Gradient, Gradients, hidden_8_bits, stairs_in
from advdim.attacks.engine.queue import Engine
from advdim.attacks.rowwise import dot, size
from advdim.devices import out_of_memory
from advdim.errors import InputError, first_line
from advdim.limits import check_classes
from advdim.models.contract import Logits, Model

NUDGE = 0.01  # of the photo toward noise: off the walls of the box, and off the kinks of flat backgrounds
SUM_ERROR = 1.25e-9  # of float32 in a dot product, for each root of its length
STRAIGHT = 1e-3  # the change in a gradient, up to which the model is linear
UNSEEN_ACTIVATIONS = 100  # times the image, for a model whose own cannot be counted


@dataclass(frozen=True)
class Diagnosis:
    wrap: Callable[[Model], Logits]  # from the model, or a copy of it, to logits
    surrogate: Logits | None  # the same logits with a repaired gradient, or averaged over draws
    probe: Tensor  # a photo and noise
    logits: Tensor  # theirs
    squashed: bool  # the model returns probabilities
    deviation: float  # of a random model's margin from draw to draw; otherwise 0
    draws: int  # over which its `surrogate` averages
    batch_dependent: bool
    jitter: float  # how far float32 rounding moves a logit from one batch size to another
    gradient: Gradient
    masked: bool  # even the repaired gradient misses jumps, or drowns in ripples
    ranked: bool  # a median or a sort is on its path
    affine: bool
    stairs: Stairs | None
    activations: int  # bytes that the backward pass keeps for one image
    depthwise: bool

    @property
    def classes(self) -> int:
        return self.logits.shape[1]

    @property
    def random(self) -> bool:
        return self.deviation > 0

    @property
    def blind(self) -> bool:
        """Whether no gradient shows the way, so that nothing tells when a search has come near the least."""
        return self.masked or self.gradient in (Gradient.MISLEADING, Gradient.MISSING)

    @property
    def ordinary(self) -> bool:
        """Whether the model's own gradient serves, so that a faster copy may stand in for it."""
        return self.gradient is Gradient.OWN and not (self.random or self.batch_dependent or self.masked)

    @property
    def findings(self) -> tuple[str, ...]:
        """Keys of `findings.FINDINGS`, for the reader."""
        seen = {
            "probabilities": self.squashed,
            "random": self.random,
            "batch": self.batch_dependent,
            self.gradient.value: self.gradient is not Gradient.OWN,
            "rounding": self.stairs is not None,
            "ranked": self.ranked,
            "masked": self.masked,
        }
        return tuple(name for name, found in seen.items() if found)


def diagnose(
    model: Model, photo: Tensor, engine_for: Callable[[int], Engine], *, multi_label: bool = False
) -> tuple[Diagnosis, Engine]:
    """`engine_for` sizes the batches from the bytes of one image's activations."""
    noise = torch.rand_like(photo)
    probe = torch.cat([photo.lerp(noise / 2 + 0.25, NUDGE), noise])
    trace, activations = traced(model, probe[:1])
    wrap, squashed = (outputs.wrapper_for_labels if multi_label else outputs.wrapper_for)(model, trace, noise)
    reference, engine = wrap(model), engine_for(activations)
    logits = one_by_one(reference, probe)
    check_classes(logits.shape[1])

    wobble = float(apart(engine.map(reference, probe), logits).nan_to_num(0)[0])
    unsteady = wobble > DIFFERENT or bool(apart(one_by_one(reference, probe), logits).max() > RANDOM)
    deviation = margin_deviation(reference, probe, logits) if unsteady else 0.0
    jitter = 0.0 if unsteady else wobble * float(scale_of(logits)[0])
    if batch_dependent := unsteady and not deviation:
        engine = Engine((1,))

    gradients = Gradients(reference, engine, probe, logits, random=deviation > 0)
    steady = gradients.steady(reference)
    own = gradients.of(steady)
    stairs = stairs_in(model, noise, smooth=bool(own.any())) if trace.rounding else None
    surrogate, gradient = gradients.repaired(own, trace, stairs)
    if gradient in (Gradient.BLOCKED, Gradient.BYPASSED) and not stairs:
        stairs = hidden_8_bits(partial(one_by_one, steady), probe)

    masked = False
    if gradient not in (Gradient.MISLEADING, Gradient.MISSING):
        stepped = bool(trace.stepped or stairs or gradient in (Gradient.BYPASSED, Gradient.TWIN))
        slopes = gradients.steady(surrogate or reference)
        masked = masking.masked(steady, slopes, engine, probe[:1], stepped=stepped)
    plain = gradient is Gradient.OWN and not (unsteady or stairs or trace.ranked or masked)
    if affine := plain and _straight(gradients, own):  # a long sum loses digits even where its total is small
        jitter = max(jitter, SUM_ERROR * float(size(own * probe).max()) * (32 + photo.numel() ** 0.5))

    draws = MOST_DRAWS if deviation else 1
    if deviation and not masked and gradient is not Gradient.MISSING:
        draws = draws_needed(surrogate or reference, probe[:1], logits[:1], deviation)

    return Diagnosis(
        wrap=wrap,
        surrogate=averaged(surrogate or reference, draws) if deviation else surrogate,
        probe=probe,
        logits=logits,
        squashed=squashed,
        deviation=deviation,
        draws=draws,
        batch_dependent=batch_dependent,
        jitter=jitter,
        gradient=gradient,
        masked=masked,
        ranked=trace.ranked,
        affine=affine,
        stairs=stairs,
        activations=activations,
        depthwise=trace.depthwise,
    ), engine


def _straight(gradients: Gradients, own: Tensor) -> bool:
    """Whether the gradient is the same at the photo and at noise, and predicts the change between them."""
    logits, slack = gradients.logits, STRAIGHT * size(own)[0]
    change = (logits.nan_to_num(0, 0, 0) @ gradients.contrast).diff()
    miss = (dot(own[:1], gradients.probe.diff(dim=0)) - change).abs() - RANDOM * scale_of(logits).max()
    return bool((size(own.diff(dim=0)) < slack) & (miss < slack))


def traced(model: Model, image: Tensor) -> tuple[Trace, int]:
    """A trace, and the bytes that the backward pass keeps for one image."""
    kept: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None and tensor.shape[:1] != (0,) and tensor.grad_fn.name() != "TBackward0":
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()  # the tensor itself would hold its own graph, which no collector then frees

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            return Trace(model, image.clone().requires_grad_() * 1), sum(kept.values())
    except Exception as error:  # it may only object to the gradient, as NumPy does
        if isinstance(error, InputError) or out_of_memory(error):
            raise
        try:
            return Trace(model, image.clone()), UNSEEN_ACTIVATIONS * image.nbytes
        except Exception as error:  # the user's model may raise anything
            if isinstance(error, InputError) or out_of_memory(error):
                raise
            shape = "x".join(map(str, image.shape[1:]))
            raise InputError(f"The model fails on an image of shape {shape}: {first_line(error)}") from error
