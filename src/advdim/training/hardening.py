"""Adversarial fine-tuning at a fixed budget, with a short attack that grows longer if it stops working."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advdim.training.examples import Examples, mirrored, shifted
from advdim.training.finetune import BATCH
from advdim.training.loop import Schedule, Stage, optimize
from advdim.training.normalization import MOMENTUM, momentum, norms_of
from advdim.training.threat import Threat
from advdim.training.trainable import Trainable

ATTACK_STEPS = (2, 3, 5, 10)  # of the training attack: at first, and after each collapse
CHECK_STEPS = ATTACK_STEPS[-1]  # of the attack that watches it, and that scores epochs
RAMP = 0.3  # of the steps, over which the budget grows. At once, it turns many a model into a constant
SURPLUS = 1.1  # of the budget: a short attack falls about that far short of the worst case
WATCHED, SCORED = 32, 256  # training images for each check; the most validation images for each score
COLLAPSE = 0.2  # the share of images that only the longer attack fools. In sound training it is under 0.1
EPOCHS, STEPS, MOST_EPOCHS = 10, 500, 40  # at least this many of each, up to that many epochs
HEAVIEST = 30  # times the commonest class's weight: one such image then makes up half of a batch's loss
RATE = 1e-3  # with batch normalization
SHALLOW_RATE, SHALLOW = 5e-3, 4  # without it: for up to this many layers


@dataclass(frozen=True)
class Hardening:
    threat: Threat
    epochs: int | None = None
    rate: float | None = None
    mirror: bool = False
    seed: int = 0


def default_epochs(examples: int) -> int:
    return max(EPOCHS, min(MOST_EPOCHS, math.ceil(STEPS / max(1, examples // BATCH))))


def default_rate(network: nn.Module) -> float:
    """Without batch normalization, the steps of all layers add up in the output. This gives a LeNet 3e-3
    and a 12-block transformer 3e-5, the rates at which each is usually trained.
    """
    layers = sum(parameter.ndim > 1 for parameter in network.parameters())
    return RATE if norms_of(network) else SHALLOW_RATE * (SHALLOW / max(layers, SHALLOW)) ** 2


def class_weights(labels: np.ndarray, classes: int) -> np.ndarray:
    """Those that give each class the same say. Without them, the cheapest robustness gives up a rare one."""
    counts = np.bincount(labels, minlength=classes)
    weights = np.minimum(counts.max() / counts.clip(min=1), HEAVIEST)
    return weights / weights[labels].mean()


def train_robustly(
    copy: Trainable,
    train: Examples,
    validation: Examples,
    plan: Hardening,
    progress_file: Path | None = None,
) -> dict[str, Any]:
    """Train `copy` in place, and keep the epoch with the best robust accuracy on `validation`."""
    model, network = copy.logits, copy.network
    train, validation = (replace(part, layout=copy.layout) for part in (train, validation))
    batch, rate = min(BATCH, len(train)), plan.rate or default_rate(network)
    schedule = Schedule(len(train), batch, plan.epochs or default_epochs(len(train)), plan.seed)
    weights = torch.tensor(
        class_weights(train.labels, copy.classes), dtype=torch.float32, device=train.device
    )

    def attack_at(stage: Stage) -> tuple[Threat, int]:
        threat = replace(plan.threat, eps=SURPLUS * plan.threat.eps * min(1, stage.done / RAMP))
        return threat, ATTACK_STEPS[stage.setbacks]

    def loss(rows: np.ndarray, stage: Stage) -> Tensor:
        (images, labels), (threat, steps) = train.batch(rows), attack_at(stage)
        images = shifted(mirrored(images) if plan.mirror else images)
        network.eval()
        images = threat.attacked(model, images, labels, steps)
        network.train()
        return nn.functional.cross_entropy(model(images), labels, weights, reduction="none").mean()

    @torch.no_grad()
    def sound(stage: Stage) -> bool:
        """In catastrophic overfitting, a model learns to defeat the short attack alone."""
        threat, steps = attack_at(stage)
        if steps == CHECK_STEPS:
            return True
        images, labels = train.batch(torch.randperm(len(train))[:WATCHED].numpy())
        short, long = (
            (model(threat.attacked(model, images, labels, count)).argmax(1) == labels).float().mean()
            for count in (steps, CHECK_STEPS)
        )
        return bool(short - long <= COLLAPSE)

    @torch.no_grad()
    def score() -> tuple[float, ...]:
        totals = torch.zeros(2, device=train.device)
        for images, labels in validation.batches(BATCH):
            logits = model(plan.threat.attacked(model, images, labels, CHECK_STEPS))
            losses = nn.functional.cross_entropy(logits, labels, reduction="none")
            totals += (weights[labels] * torch.stack([logits.argmax(1) == labels, -losses])).sum(1)
        if not totals.isfinite().all():
            raise ArithmeticError("Training diverged. Lower learning_rate.")
        return tuple((totals / weights[validation.labels.tolist()].sum()).tolist())

    groups = [{"params": [p for p in network.parameters() if p.requires_grad], "lr": rate}]
    with momentum(norms_of(network), MOMENTUM):
        notes = optimize(network, groups, schedule, loss, score, progress_file, sound)
    steps = attack_at(Stage(1, len(notes["repeated_epochs"])))[1]
    return notes | {"learning_rate": rate, "attack_steps": steps}
