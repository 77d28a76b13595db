"""Finite differences: to test a model's gradient, and to stand in for one that is wrong."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from advdim.attacks.engine.queue import Engine
from advdim.attacks.rowwise import dot
from advdim.models.contract import Logits

DIRECTIONS = 4  # with random signs, so that a missing part of the gradient shows as well as a false one
STEPS = (1e-4, 4e-4, 1.6e-3)  # for each value: a rough network needs a short one, and a flat one a long one
AGREEMENT = 0.2  # relative; an error of this size costs 2% in distance
MOST_VALUES = 1024  # in an image whose gradient is estimated, at one query for each value


def refutation(
    model: Logits, engine: Engine, image: Tensor, weights: Tensor, gradient: Tensor
) -> Callable[[Tensor], bool] | None:
    """If differences refute `gradient`, that of the logits times `weights`: a test for a better one.

    They count only where two step sizes agree. On a staircase they do not, and there a smooth gradient is
    wrong on purpose.
    """
    directions = torch.randn(DIRECTIONS, *image.shape, device=image.device).sign()

    def agree(slopes: Tensor, truth: Tensor) -> bool:
        return bool((slopes - truth).norm() <= AGREEMENT * truth.norm())

    measured: list[Tensor] = []
    for step in STEPS:
        ahead, behind = engine.map(model, image + step * torch.cat([directions, -directions])).chunk(2)
        measured.append((ahead - behind).nan_to_num(0, 0, 0) @ weights / (2 * step))
        if agree(dot(directions, gradient), measured[-1]):
            return None
    steady = [b for a, b in pairwise(measured) if b.any() and agree(a, b)]
    return (lambda other: agree(dot(directions, other), steady[0])) if steady else None


def estimated(model: Logits, engine: Engine) -> Logits:
    """The same outputs, with a gradient from one difference for each value."""

    class Estimate(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, images: Tensor) -> Tensor:
            context.images, logits = images, model(images)
            context.logits = logits.clone()
            return logits

        @staticmethod
        def backward(context: Any, weights: Tensor) -> Tensor:
            images, rows = context.images, []
            each = torch.eye(images[0].numel(), device=images.device).view(-1, *images.shape[1:])
            for image, logits, weight in zip(images, context.logits, weights, strict=True):
                step = torch.where(image > 0.5, -STEPS[-1], STEPS[-1])  # into the box
                change = (engine.map(model, image + step * each) - logits).nan_to_num(0, 0, 0)
                rows.append((change @ weight).view_as(image) / step)
            return torch.stack(rows)

    return Estimate.apply
