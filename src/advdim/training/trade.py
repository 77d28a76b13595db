"""Clean accuracy against robustness: models for rising budgets, and the choice among them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

import numpy as np
import torch

from advdim import devices
from advdim.bounds.budget import collapsed
from advdim.training.examples import Examples
from advdim.training.finetune import BATCH
from advdim.training.hardening import CHECK_STEPS, Hardening
from advdim.training.threat import Threat
from advdim.training.trainable import Trainable

STAGES = 3
EARLY_SHARE = 0.25  # of the epochs, for each stage but the last: three then cost half as much again as one
VALIDATED = 1000  # images at most. They tell a loss of one point from none


class Validation(TypedDict):
    accuracy: float
    robust_accuracy: float  # under PGD, at the last budget
    right: list[int]  # the images of each class that it gets right


def rising(plan: Hardening, count: int) -> list[Hardening]:
    """Each goes on from the model before it, at twice its budget. The last is at the plan's own."""
    threat = plan.threat
    if not isinstance(threat, Threat):
        return [plan]
    assert plan.epochs
    return [
        replace(
            plan,
            threat=replace(threat, eps=threat.eps / 2**left),
            epochs=math.ceil(EARLY_SHARE * plan.epochs) if left else plan.epochs,
            seed=plan.seed + left,
            begin=0.0 if left == count - 1 else 0.5,
        )
        for left in reversed(range(count))
    ]


@torch.no_grad()
def validate(copy: Trainable, examples: Examples, threat: Threat) -> Validation:
    right, robust = [], []
    with devices.seeded(0, examples.device):
        for images, labels in replace(examples, layout=copy.layout).batches(BATCH):
            right.append(copy.logits(images).argmax(1) == labels)
            attacked = threat.attacked(copy.logits, images, labels, CHECK_STEPS)
            robust.append(right[-1] & (copy.logits(attacked).argmax(1) == labels))
    clean, held = (torch.cat(parts).cpu().numpy() for parts in (right, robust))
    by_class = np.bincount(examples.labels[clean], minlength=copy.classes).tolist()
    return {"accuracy": float(clean.mean()), "robust_accuracy": float(held.mean()), "right": by_class}


def most_robust_within(max_drop: float, original: Validation, stages: Sequence[Validation]) -> int | None:
    """The place of the stage to keep. A tie goes to the larger budget."""
    allowed = [
        place
        for place, stage in enumerate(stages)
        if round(original["accuracy"] - stage["accuracy"], 9) <= max_drop  # as typed, not as floats round
        and not collapsed(original["right"], stage["right"]).any()
    ]
    return max(allowed, key=lambda place: (stages[place]["robust_accuracy"], place), default=None)


def none_within(max_drop: float, original: Validation, stages: Sequence[Validation]) -> str:
    least = original["accuracy"] - max(stage["accuracy"] for stage in stages)
    return (
        f"no hardened model keeps every class and loses at most {100 * max_drop:g} points of clean accuracy "
        f"on the validation images (the least loss is {100 * max(0.0, least):.1f})"
    )
