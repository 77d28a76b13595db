"""Fine-tuning against noise, or against a short attack that grows longer if it stops working."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advdim.training.consistency import Noise
from advdim.training.examples import Examples, mirrored, shifted
from advdim.training.finetune import BATCH
from advdim.training.loop import Schedule, Stage, optimize
from advdim.training.normalization import MOMENTUM, momentum, norms_of
from advdim.training.threat import Threat
from advdim.training.trainable import Trainable

ATTACK_STEPS = (2, 3, 5, 10)  # of the training attack: at first, and after each collapse
CHECK_STEPS = ATTACK_STEPS[-1]  # of the attack that watches it, and that judges on validation images
RAMP = 0.3  # of the steps, over which the budget grows. At once, it turns many a model into a constant
SURPLUS = {"linf": 1.1, "l2": 1.25}  # of the budget: a short attack falls that far short of the worst case
WATCHED = 32  # training images for each check
COLLAPSE = 0.2  # the share of images that only the longer attack fools. In sound training it is under 0.1
EPOCHS, STEPS, MOST_EPOCHS = 10, 500, 40  # at least this many of each, up to that many epochs
HEAVIEST = 30  # times the commonest class's weight: one such image then makes up half of a batch's loss
RATE = 1e-3  # with batch normalization
SHALLOW_RATE, SHALLOW = 5e-3, 4  # without it: for up to this many layers


@dataclass(frozen=True)
class Hardening:
    threat: Threat | Noise
    epochs: int | None = None
    rate: float | None = None
    mirror: bool = False
    seed: int = 0
    begin: float = 0.0  # the share of the budget that the model has been trained for already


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
    copy: Trainable, train: Examples, plan: Hardening, progress_file: Path | None = None
) -> dict[str, Any]:
    """Train `copy` in place. The rate ends at zero, so the last epoch is the one to keep."""
    model, network, threat = copy.logits, copy.network, plan.threat
    train = replace(train, layout=copy.layout)
    batch, rate = min(BATCH, len(train)), plan.rate or default_rate(network)
    schedule = Schedule(len(train), batch, plan.epochs or default_epochs(len(train)), plan.seed)
    weights = torch.from_numpy(class_weights(train.labels, copy.classes)).float().to(train.device)

    def grown(stage: Stage) -> float:
        return plan.begin + (1 - plan.begin) * min(1, stage.done / RAMP)

    def attacked(images: Tensor, labels: Tensor, stage: Stage, steps: int) -> Tensor:
        assert isinstance(threat, Threat)
        network.eval()
        radius = SURPLUS[threat.norm] * grown(stage) * threat.eps
        return replace(threat, eps=radius).attacked(model, images, labels, steps)

    def loss(rows: np.ndarray, stage: Stage) -> Tensor:
        images, labels = train.batch(rows)
        images = shifted(mirrored(images) if plan.mirror else images)
        if isinstance(threat, Threat):
            images = attacked(images, labels, stage, ATTACK_STEPS[stage.setbacks])
        network.train()
        if isinstance(threat, Noise):
            return (weights[labels] * threat.losses(model, images, labels, grown(stage))).mean()
        return nn.functional.cross_entropy(model(images), labels, weights, reduction="none").mean()

    @torch.no_grad()
    def sound(stage: Stage) -> bool:
        """In catastrophic overfitting, a model learns to defeat the short attack alone."""
        steps = ATTACK_STEPS[stage.setbacks]
        if steps == CHECK_STEPS:
            return True
        images, labels = train.batch(torch.randperm(len(train))[:WATCHED].numpy())
        short, long = (
            (model(attacked(images, labels, stage, count)).argmax(1) == labels).float().mean()
            for count in (steps, CHECK_STEPS)
        )
        return bool(short - long <= COLLAPSE)

    groups = [{"params": [p for p in network.parameters() if p.requires_grad], "lr": rate}]
    watch = sound if isinstance(threat, Threat) else None
    with momentum(norms_of(network), MOMENTUM):
        notes = optimize(network, groups, schedule, loss, None, progress_file, watch)
    if watch:
        notes["attack_steps"] = ATTACK_STEPS[len(notes["repeated_epochs"])]
    return notes | {"learning_rate": rate}
