"""A few passes over a model that tell what kind it is, before any attack."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks import interception
from advdim.attacks.goal import linearize
from advdim.attacks.interception import Trace
from advdim.attacks.rowwise import dot, size
from advdim.devices import out_of_memory
from advdim.errors import InputError, first_line
from advdim.limits import check_classes
from advdim.models.contract import Logits, Model


@dataclass(frozen=True)
class Diagnosis:
    wrap: Callable[[Model], Logits]  # from the model, or a copy of it, to logits
    surrogate: Logits | None  # the same logits with a repaired gradient
    findings: tuple[str, ...]
    classes: int
    jitter: float  # how far float32 rounding moves a logit from one batch size to another
    affine: bool
    stairs: tuple[float, float] | None  # the model sees floor(x * stairs[0] + stairs[1])
    bytes_per_image: int

    @property
    def ordinary(self) -> bool:
        """Whether the model's own gradient serves, so that a faster copy may stand in for it."""
        return set(self.findings) <= {"probabilities", "rounding"}


def diagnose(model: Model, images: Tensor) -> Diagnosis:
    probe = torch.cat([images[:1], torch.rand_like(images[:1])])
    trace, kept = _traced(model, images[:1])
    wrap = _wrapper(model, trace, probe)
    findings = ["probabilities"] * (wrap is not interception.plain)
    logits_of = wrap(model)

    def each(function: Logits, batch: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([function(image[None]) for image in batch])

    logits, gradient = _slope(logits_of, probe)
    alone = each(logits_of, probe)
    if not alone[0].isfinite().any() or alone[0].isnan().any():
        raise InputError("The model returns NaN for a clean image. It must take pixels in [0,1].")
    check_classes(alone.shape[1])
    # Logits on noise can be a million times those on a photo, so each image is held to its own scale.
    scales = alone.nan_to_num(0, 0, 0).abs().amax(1).clamp_min(1e-3)

    def apart(other: Tensor) -> Tensor:
        return (other - alone[: len(other)]).nan_to_num(0, 0, 0).abs().amax(1) / scales[: len(other)]

    wobble = 0.0 if logits is None else float(apart(logits)[0])
    jitter = wobble * float(scales[0])
    if apart(each(logits_of, probe)).max() > 1e-4 or wobble > 1e-3:
        # A model may be random only now and then, so look longer before blaming the batch.
        again = max(float(apart(each(logits_of, probe)).max()) for _ in range(8))
        findings.append("random" if again > 1e-4 else "batch")
        jitter = 0.0

    surrogate, dead = None, not gradient.any()
    if trace.blocked:
        surrogate = interception.straight_through(logits_of)
        if _slope(surrogate, probe)[1].any():
            findings += ["blocked"] * dead
            dead = False
    if dead:
        surrogate = _bypass(logits_of, probe)
        findings.append("bypassed" if surrogate else "no_gradient")
    stairs = _stairs(model, probe) if trace.rounding else None
    if dead and surrogate and not stairs:
        grid = (probe * 255).round().clamp(1, 254)
        for offset in (0.5, 0.0):
            low, high = (each(logits_of, (grid + shift - offset) / 255) for shift in (0.1, 0.9))
            stairs = (255.0, offset) if low.equal(high) else stairs
    findings += ["rounding"] * bool(stairs) + ["ranked"] * trace.ranked

    gap = _contrast(alone)
    slack = 1e-3 * float(size(gradient)[0])
    affine = (
        set(findings) <= {"probabilities"}
        and float(size(gradient[:1] - gradient[1:])) < slack
        and float((dot(gradient[:1], probe[1:] - probe[:1]) - gap[1] + gap[0]).abs())
        < slack + 1e-5 * float(scales.max())
    )
    if affine:  # a long sum loses digits even where its total is small
        jitter = max(jitter, 1e-8 * float(size(gradient * probe).max()) * (4 + probe[0].numel() ** 0.5 / 8))
    return Diagnosis(wrap, surrogate, tuple(findings), alone.shape[1], jitter, affine, stairs, kept)


def _traced(model: Model, image: Tensor) -> tuple[Trace, int]:
    """A trace, and the bytes that the backward pass keeps for one image."""
    kept: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None and tensor.shape[:1] != (0,) and tensor._base is None:
            kept[id(tensor)] = tensor.nbytes
        return tensor

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            return Trace(model, image.clone().requires_grad_() * 1), sum(kept.values())
    except InputError:
        raise
    except Exception:  # it may only object to the gradient, as NumPy does
        try:
            with torch.no_grad():
                return Trace(model, image.clone()), 100 * image.nbytes
        except InputError:
            raise
        except Exception as error:
            if out_of_memory(error):
                raise
            shape = "x".join(map(str, image.shape[1:]))
            raise InputError(f"The model fails on an image of shape {shape}: {first_line(error)}") from error


def _wrapper(model: Model, trace: Trace, probe: Tensor) -> Callable[[Model], Logits]:
    scores = trace.scores.detach().float().flatten()
    squashed = trace.squashed
    if squashed is not None and squashed.detach().float().flatten().to(scores.device).equal(scores):
        return interception.unsquashed

    def like_probabilities(values: Tensor) -> bool:
        inside = bool(((values >= 0) & (values <= 1)).all())
        return inside and len(values) > 1 and abs(float(values.sum()) - 1) < 1e-3

    if like_probabilities(scores):
        with torch.no_grad():
            if like_probabilities(interception.plain(model)(probe[1:])[0]):
                return interception.logged
    if len(scores) == 1 and 0 <= scores[0] <= 1:
        # One logit may lie in [0,1] by chance. Only a probability stays there far outside the box too.
        wild = [100 * torch.randn_like(probe[:1]) for _ in range(8)]
        with torch.no_grad():
            values = torch.cat(
                [interception.plain(model)(image)[:, 1] for image in wild + [-w for w in wild]]
            )
        if ((values >= 0) & (values <= 1)).all() and values.min() < values.max():
            return interception.logged
    return interception.plain


def _contrast(logits: Tensor) -> Tensor:
    """A difference between classes in which every class has a part, on the scale of a gap between two."""
    finite = logits.nan_to_num(0, 0, 0)
    weights = torch.arange(1, logits.shape[1], device=logits.device).cos()
    return ((finite[:, 1:] - finite[:, :1]) * (weights / weights.norm())).sum(1)


def _slope(model: Logits, probe: Tensor) -> tuple[Tensor | None, Tensor]:
    """Logits, and the gradient of their contrast: zero if the model refuses to give one."""
    for batches in ([probe], probe.split(1)):
        try:
            passes = [linearize(model, batch) for batch in batches]
            gradients = [gradient(_contrast) for _, gradient in passes]
            return torch.cat([logits for logits, _ in passes]), torch.cat(gradients)
        except (RuntimeError, MemoryError, IndexError) as error:
            if not out_of_memory(error):
                break
    return None, torch.zeros_like(probe)


def _bypass(model: Logits, probe: Tensor) -> Logits | None:
    try:
        surrogate = interception.bypassed(model, probe)
    except (RuntimeError, ValueError):
        return None
    return surrogate if _slope(surrogate, probe)[1].any() else None


def _stairs(model: Model, probe: Tensor) -> tuple[float, float] | None:
    """The levels of the model's rounding, if what it rounds is a multiple of the image itself."""
    noise = probe[1:]
    with torch.no_grad():
        rounding = Trace(model, noise.clone()).rounding
    if rounding is None or rounding[0] not in ("round", "floor", "trunc"):
        return None
    x, seen = noise.flatten().cpu().double(), rounding[1].flatten().cpu().double()
    levels = float(((x - x.mean()) * seen).mean() / x.var(correction=0))
    shift = float(seen.mean() - levels * x.mean())
    if not 0.5 < levels < 2048 or (seen - levels * x - shift).abs().max() > 1e-3:
        return None
    return round(levels, 3), round(shift + 0.5 * (rounding[0] == "round"), 3)
