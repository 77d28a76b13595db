"""From whatever a model returns to logits with the same best class."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from advdim.attacks.diagnostics.interception import SQUASHES, Intercept, Trace
from advdim.errors import InputError
from advdim.models.contract import Logits, Model, as_logits, scores_of

type Wrapper = Callable[[Model], Logits]
DIFFERENT = 1e-3  # a change in the logits that no choice of kernels explains
IN_PLAY = 30  # times the two best logits, which may lie near zero by chance
LEAST_SCALE = 1e-3  # of logits, so that a model which says nothing does not divide by zero
LEAST_PROBABILITY, LEAST_COMPLEMENT = 1e-37, 2.0**-25  # what float32 can tell from 0, and from 1
SUM_SLACK = 1e-3  # of probabilities, which may have been computed in half precision
WILD, WILD_IMAGES = 100.0, 8  # the deviation of images far outside the box


def scale_of(logits: Tensor) -> Tensor:
    """Of the classes in play, (N, 1). Others may be masked by any huge number."""
    finite = logits.nan_to_num(0, 0, 0)
    best = finite.topk(2).values.abs().amax(1, keepdim=True)
    return (finite.abs() * (finite.abs() <= IN_PLAY * best)).amax(1, keepdim=True).clamp_min(LEAST_SCALE)


def apart(logits: Tensor, truth: Tensor) -> Tensor:
    """The largest difference for each image, relative to its logits."""
    relative = (logits - truth).abs() / truth.abs().maximum(scale_of(truth))
    return relative.masked_fill(~truth.isfinite(), 0).amax(1)


def plain(model: Model) -> Logits:
    # The model gets a copy, since it may write into its input.
    return lambda images: as_logits(scores_of(model(images.clone())), len(images)).to(images.device)


def unsquashed(model: Model) -> Logits:
    """The input of the model's last softmax or sigmoid, which never saturates as its output does."""

    def logits(images: Tensor) -> Tensor:
        seen = []

        def hook(name: str, call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
            if name not in SQUASHES:
                return call(*args)
            before, after = args[0].clone(), call(*args)
            seen.append((name, before, after.detach()))
            return after

        with Intercept(hook):
            model(images.clone())
        name, z, p = seen[-1]
        if name == "sigmoid" and z.numel() > len(images):
            # Sigmoids near 1 tie where their inputs do not, and the model's own output decides.
            shown = (p.log() - (1 - p).clamp_min(LEAST_COMPLEMENT).log()).where(z > 0, z.detach())
            z = shown + (z - z.detach()).nan_to_num(0)
        return as_logits(z, len(images))

    return logits


def logged(model: Model) -> Logits:
    """Logits from probabilities whose source we cannot see."""

    def logits(images: Tensor) -> Tensor:
        p = scores_of(model(images.clone())).float().reshape(len(images), -1).to(images.device)
        return (torch.cat([1 - p, p], 1) if p.shape[1] == 1 else p).clamp_min(LEAST_PROBABILITY).log()

    return logits


def _behind_zero(model: Logits) -> Logits:
    """The logits of independent labels, as `goal.MultiLabelProblem` takes them."""

    def logits(images: Tensor) -> Tensor:
        z = model(images)
        return torch.cat([torch.zeros_like(z[:, :1]), z], 1)

    return logits


def wrapper_for(model: Model, trace: Trace, noise: Tensor) -> tuple[Wrapper, bool]:
    """The way to the model's logits, and whether it returns probabilities."""
    if _ends_in_squash(model, trace, noise):
        return unsquashed, True
    scores = trace.scores.detach().float().flatten()
    if _sum_to_one(scores) and _sum_to_one(plain(model)(noise)[0]):
        return logged, True
    if len(scores) == 1 and _inside(scores) and _stays_inside(lambda x: plain(model)(x)[:, 1], noise):
        return logged, True
    return plain, False


def wrapper_for_labels(model: Model, trace: Trace, noise: Tensor) -> tuple[Wrapper, bool]:
    """The same for independent labels, each present above a logit of 0 or a probability of 1/2."""
    scores = trace.scores.detach().float().flatten()
    squash = trace.squashed[0] if trace.squashed and _ends_in_squash(model, trace, noise) else None
    if squash == "sigmoid":
        return lambda model: _behind_zero(unsquashed(model)), True
    if squash or (_sum_to_one(scores) and _sum_to_one(plain(model)(noise)[0])):
        raise InputError("The labels are multi-hot, but the model's softmax chooses one class for an image.")
    if _inside(scores) and _stays_inside(plain(model), noise):
        return lambda model: _behind_zero(lambda x: plain(model)(x).logit(4 * LEAST_COMPLEMENT)), True
    return lambda model: _behind_zero(plain(model)), False


def _ends_in_squash(model: Model, trace: Trace, noise: Tensor) -> bool:
    scores = trace.scores.detach().float().flatten()
    if trace.squashed and trace.squashed[1].detach().float().flatten().to(scores.device).equal(scores):
        # The model may squash its batch in parts, or only in its twin.
        with suppress(IndexError, InputError, RuntimeError):
            unsquashed(model)(noise.repeat(2, 1, 1, 1))
            return True
    return False


def _inside(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _sum_to_one(values: Tensor) -> bool:
    return _inside(values) and len(values) > 1 and abs(float(values.sum()) - 1) < SUM_SLACK


def _stays_inside(scores: Logits, noise: Tensor) -> bool:
    """A logit may lie in [0,1] by chance. Only a probability stays there far outside the box too."""
    wild = [WILD * torch.randn_like(noise) for _ in range(WILD_IMAGES)]
    values = torch.cat([scores(sign * image) for image in wild for sign in (1, -1)])
    return _inside(values) and bool(values.min() < values.max())
