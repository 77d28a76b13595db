"""Finite differences: to test a model's gradient, and to stand in for one that is wrong."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.engine.queue import Engine
from advdim.attacks.rowwise import dot
from advdim.models.contract import Logits

DIRECTIONS = 4  # with random signs, so that a missing part of the gradient shows as well as a false one
STEPS = (1e-4, 4e-4, 1.6e-3)  # for each value: a rough network needs a short one, and a flat one a long one
AGREEMENT = 0.2  # relative; an error of this size costs 2% in distance
MOST_VALUES = 1024  # in an image whose gradient is estimated, at one query for each value


def frozen(model: Logits) -> Logits:
    """A random model with its seed fixed: in every call, the same place in a batch gets the same draw."""

    def logits(images: Tensor) -> Tensor:
        with devices.seeded(0, images.device):
            return model(images)

    return logits


def difference(model: Logits, engine: Engine, ahead: Tensor, behind: Tensor) -> Tensor:
    """Of the logits, row by row. The two go through in equal batches, so a `frozen` model's draws cancel."""
    return (engine.map(model, ahead) - engine.map(model, behind)).nan_to_num(0, 0, 0)


def refute(model: Logits, engine: Engine, images: Tensor, weights: Tensor, gradients: Tensor) -> bool:
    """Whether differences at `images` refute `gradients`, those of the logits times `weights`.

    They count only where two step sizes agree. On a staircase they do not, and there a smooth gradient is
    wrong on purpose.
    """
    directions = torch.randn_like(images).sign()

    def agree(slopes: Tensor, truth: Tensor) -> bool:
        return bool((slopes - truth).norm() <= AGREEMENT * truth.norm())

    measured: list[Tensor] = []
    for step in STEPS:
        change = difference(model, engine, images + step * directions, images - step * directions)
        measured.append(change @ weights / (2 * step))
        if agree(dot(directions, gradients), measured[-1]):
            return False
    return any(longer.any() and agree(shorter, longer) for shorter, longer in pairwise(measured))


def estimated(model: Logits, engine: Engine, *, random: bool) -> Logits:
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
                if random:
                    change = difference(frozen(model), engine, image + step * each, image.expand_as(each))
                else:
                    change = (engine.map(model, image + step * each) - logits).nan_to_num(0, 0, 0)
                rows.append((change @ weight).view_as(image) / step)
            return torch.stack(rows)

    return Estimate.apply
