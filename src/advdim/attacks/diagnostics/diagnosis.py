"""A few passes over a model that tell what kind it is, before any attack."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints.stairs import Stairs
from advdim.attacks.diagnostics import differences, interception, outputs
from advdim.attacks.diagnostics.interception import Trace
from advdim.attacks.diagnostics.outputs import apart, scale_of
from advdim.attacks.engine.queue import Engine
from advdim.attacks.goal import linearize
from advdim.attacks.rowwise import TOP_LEVEL, dot, size
from advdim.devices import out_of_memory
from advdim.errors import InputError, first_line
from advdim.limits import check_classes
from advdim.models.contract import Logits, Model

NUDGE = 0.01  # of the photo toward noise: off the walls of the box, and off the kinks of flat backgrounds
RANDOM, DIFFERENT = 1e-4, 1e-3  # changes in the logits: between equal passes, and more than kernels explain
LOOKS = 8  # a model may be random only now and then
SEARCH_DRAWS = 8  # over which a random model's gradient is averaged
MASKED = 1e3  # a logit this many times those in play has lost its digits
STRAIGHT = 1e-3  # the change in a gradient, up to which the model is linear
UNSEEN_ACTIVATIONS = 100  # times the image, for a model whose own cannot be counted
MOST_LEVELS = 2048  # finer stairs are a slope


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

    # A contrast in which every class has a part, on the scale of a gap between two.
    weights = torch.arange(logits.shape[1], device=probe.device).cos() * (
        live := logits[0].abs() < MASKED * scale_of(logits)[0]
    )
    weights = torch.nn.functional.normalize((weights - weights.sum() / live.sum().clamp_min(1)) * live, dim=0)

    def slope(candidate: Logits) -> Tensor:
        try:
            return engine.map(lambda x: linearize(candidate, x)[1](weights.expand(len(x), -1)), probe)
        except (RuntimeError, IndexError, TypeError):  # it refuses to give one
            return torch.zeros_like(probe)

    gradient, random = slope(reference), "random" in findings
    surrogate, finding, stairs = None, None, _stairs(model, noise) if trace.rounding else None
    if trace.blocked and slope(through := interception.straight_through(reference)).any():
        surrogate, finding = through, None if gradient.any() else "blocked"
    elif not gradient.any():
        surrogate = next((s for s in _bypasses(reference, probe, stairs) if slope(s).any()), None)
        finding = "bypassed" if surrogate else "no_gradient"
    elif not random and apart(engine.map(lambda x: linearize(reference, x)[0], probe), logits)[0] > DIFFERENT:
        surrogate, finding = _on_own_outputs(reference), "twin"
    elif not random and (fits := differences.refutation(reference, engine, probe[0], weights, gradient[0])):
        surrogate, finding = interception.reattached(reference), "wrong_gradient"
        if not fits(slope(surrogate)[0]):
            small = photo.numel() <= differences.MOST_VALUES
            surrogate, finding = (
                (differences.estimated(reference, engine), finding) if small else (None, "misleading")
            )
    if finding in ("blocked", "bypassed") and not stairs:
        stairs = _eight_bit(one_by_one, probe)
    if trace.rounding and trace.rounding[0] == "threshold" and gradient.any():
        stairs = None  # it chooses between smooth branches
    findings += [finding] if finding else []
    findings += ["rounding"] * bool(stairs) + ["ranked"] * trace.ranked
    if random:
        surrogate = _averaged(surrogate or reference)

    slack, gap = STRAIGHT * size(gradient)[0], logits.nan_to_num(0, 0, 0) @ weights
    affine = set(findings) <= {"probabilities"} and bool(
        (size(gradient.diff(dim=0)) < slack)
        & (
            (dot(gradient[:1], probe.diff(dim=0)) - gap.diff()).abs()
            < slack + RANDOM * scale_of(logits).max()
        )
    )
    if affine:  # a long sum loses digits even where its total is small
        jitter = max(jitter, 1e-8 * float(size(gradient * probe).max()) * (4 + photo.numel() ** 0.5 / 8))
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


def _averaged(model: Logits) -> Logits:
    return lambda images: torch.stack([model(images) for _ in range(SEARCH_DRAWS)]).mean(0)


def _stairs(model: Model, noise: Tensor) -> Stairs | None:
    """The levels of the model's rounding, if what it rounds is a multiple of the image itself."""
    kind, rounded = Trace(model, noise.clone()).rounding or ("", noise)
    if kind not in ("round", "floor", "trunc", "threshold"):
        return None
    x, seen = noise.flatten().cpu().double(), rounded.flatten().cpu().double()
    levels = float(((x - x.mean()) * seen).mean() / x.var(correction=0))
    shift = float(seen.mean() - levels * x.mean())
    if not 0.5 < levels < MOST_LEVELS or (seen - levels * x - shift).abs().max() > DIFFERENT:
        return None
    if kind == "threshold":  # one edge, where what is compared passes zero
        return Stairs(1.0, round(1 + shift / levels, 5)) if 0 < -shift < levels else None
    return Stairs(round(levels, 3), round(shift + 0.5 * (kind == "round"), 3))


def _eight_bit(model: Logits, probe: Tensor) -> Stairs | None:
    """A rounding to 8 bits that ran out of our sight: the logits are then the same across a level."""
    grid = (probe * TOP_LEVEL).round().clamp(1, TOP_LEVEL - 1)
    for offset in (0.0, 0.5):
        low, high = (model((grid + within - offset) / TOP_LEVEL) for within in (0.1, 0.9))
        if low.equal(high):
            return Stairs(TOP_LEVEL, offset)
    return None
