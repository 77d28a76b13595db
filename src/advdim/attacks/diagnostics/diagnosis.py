"""A few passes over a model that tell what kind it is, before any attack."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints.stairs import Stairs
from advdim.attacks.diagnostics import outputs
from advdim.attacks.diagnostics.interception import Trace
from advdim.attacks.diagnostics.outputs import DIFFERENT, apart, scale_of
from advdim.attacks.diagnostics.repairs import Gradients, hidden_8_bits, stairs_in
from advdim.attacks.engine.queue import Engine
from advdim.attacks.rowwise import dot, size
from advdim.devices import out_of_memory
from advdim.errors import InputError, first_line
from advdim.limits import check_classes
from advdim.models.contract import Logits, Model

NUDGE = 0.01  # of the photo toward noise: off the walls of the box, and off the kinks of flat backgrounds
RANDOM = 1e-4  # a change in the logits between equal passes that no rounding explains
LOOKS = 8  # a model may be random only now and then
SEARCH_DRAWS = 8  # over which a random model's gradient is averaged
SUM_ERROR = 1.25e-9  # of float32 in a dot product, for each root of its length
STRAIGHT = 1e-3  # the change in a gradient, up to which the model is linear
UNSEEN_ACTIVATIONS = 100  # times the image, for a model whose own cannot be counted


@dataclass(frozen=True)
class Diagnosis:
    wrap: Callable[[Model], Logits]  # from the model, or a copy of it, to logits
    surrogate: Logits | None  # the same logits with a repaired gradient
    findings: tuple[str, ...]
    probe: Tensor  # a photo and noise
    logits: Tensor  # theirs
    jitter: float  # how far float32 rounding moves a logit from one batch size to another
    affine: bool
    stairs: Stairs | None
    activations: int  # bytes that the backward pass keeps for one image
    depthwise: bool

    @property
    def classes(self) -> int:
        return self.logits.shape[1]

    @property
    def ordinary(self) -> bool:
        """Whether the model's own gradient serves, so that a faster copy may stand in for it."""
        return set(self.findings) <= {"probabilities", "rounding", "ranked"}


def diagnose(model: Model, photo: Tensor, engine_for: Callable[[int], Engine]) -> tuple[Diagnosis, Engine]:
    """`engine_for` sizes the batches from the bytes of one image's activations."""
    noise = torch.rand_like(photo)
    probe = torch.cat([photo.lerp(noise / 2 + 0.25, NUDGE), noise])
    trace, activations = _traced(model, probe[:1])
    wrap, engine = outputs.wrapper_for(model, trace, noise), engine_for(activations)
    findings, reference = ["probabilities"] * (wrap is not outputs.plain), wrap(model)

    def one_by_one(images: Tensor) -> Tensor:
        return torch.cat([reference(image[None]) for image in images])

    logits = one_by_one(probe)
    check_classes(logits.shape[1])
    wobble = float(apart(engine.map(reference, probe), logits).nan_to_num(0)[0])
    jitter = wobble * float(scale_of(logits)[0])
    if apart(one_by_one(probe), logits).max() > RANDOM or wobble > DIFFERENT:
        random = any(apart(one_by_one(probe), logits).max() > RANDOM for _ in range(LOOKS))
        findings.append("random" if random else "batch")
        jitter, engine = 0.0, engine if random else Engine((1,))

    gradients = Gradients(reference, engine, probe, logits)
    gradient, random = gradients.of(reference), "random" in findings
    stairs = stairs_in(model, noise, smooth=bool(gradient.any())) if trace.rounding else None
    surrogate, finding = gradients.repaired(gradient, trace, stairs, random=random)
    if finding in ("blocked", "bypassed") and not stairs:
        stairs = hidden_8_bits(one_by_one, probe)
    findings += [finding] if finding else []
    findings += ["rounding"] * bool(stairs) + ["ranked"] * trace.ranked
    if random:
        surrogate = _averaged(surrogate or reference)

    slack, gap = STRAIGHT * size(gradient)[0], logits.nan_to_num(0, 0, 0) @ gradients.contrast
    turns = size(gradient.diff(dim=0)) >= slack
    miss = (dot(gradient[:1], probe.diff(dim=0)) - gap.diff()).abs() - RANDOM * scale_of(logits).max()
    affine = set(findings) <= {"probabilities"} and bool(~turns & (miss < slack))
    if affine:  # a long sum loses digits even where its total is small
        jitter = max(jitter, SUM_ERROR * float(size(gradient * probe).max()) * (32 + photo.numel() ** 0.5))
    return Diagnosis(
        wrap, surrogate, tuple(findings), probe, logits, jitter, affine, stairs, activations, trace.depthwise
    ), engine


def _traced(model: Model, image: Tensor) -> tuple[Trace, int]:
    """A trace, and the bytes that the backward pass keeps for one image."""
    kept: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None and tensor.shape[:1] != (0,) and tensor.grad_fn.name() != "TBackward0":
            kept[id(tensor)] = tensor.nbytes
        return tensor

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            return Trace(model, image.clone().requires_grad_() * 1), sum(kept.values())
    except InputError:
        raise
    except Exception:  # it may only object to the gradient, as NumPy does
        try:
            return Trace(model, image.clone()), UNSEEN_ACTIVATIONS * image.nbytes
        except Exception as error:
            if isinstance(error, InputError) or out_of_memory(error):
                raise
            shape = "x".join(map(str, image.shape[1:]))
            raise InputError(f"The model fails on an image of shape {shape}: {first_line(error)}") from error


def _averaged(model: Logits) -> Logits:
    return lambda images: torch.stack([model(images) for _ in range(SEARCH_DRAWS)]).mean(0)
