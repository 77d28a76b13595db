"""`advdim.harden`."""

import logging
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from advdim import devices
from advdim.attacks.inputs import checked_classes, model_inputs
from advdim.data.images import Images
from advdim.errors import InputError
from advdim.loading import load_images
from advdim.models.contract import device_of
from advdim.settings.declaring import validated
from advdim.training.examples import Examples
from advdim.training.finetune import BATCH
from advdim.training.hardening import SCORED, Hardening, train_robustly
from advdim.training.threat import Threat
from advdim.training.trainable import Trainable, check_trainable, trainable_copy
from advdim.workflows.harden.settings import Training

HELD_OUT = 0.1  # of the images, to choose the epoch on
FEWEST = 3  # one to choose by, and the two that batch normalization needs

logger = logging.getLogger(__name__)


def harden(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    eps: float | str,
    norm: str | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    mirror: bool = False,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> nn.Module:
    """A copy of `model`, in eval mode, that is fine-tuned to withstand changes of size `eps`.

    Args:
        model: A module from pixels in [0,1] to logits. It stays as it is. Frozen parameters are trained too.
        images, labels: As for `attack`. A tenth, up to 256, are held out to choose the epoch. Judge the
            result on other images, with `robust_accuracy`. The validation and test splits of a
            `load_images` result are left alone.
        eps: The budget in `norm`, which must be given: "l2" or "linf".
        epochs: 10, or up to 40 on few images.
        learning_rate: AdamW's peak. By default it follows from the model's layers.
        mirror: Also train on mirror images. Leave it off where that changes the class, as with digits.
        device: Where to train. By default, where the model is.
    """
    given = {"eps": eps, "norm": norm, "epochs": epochs, "learning_rate": learning_rate}
    plan = plan_of(validated(Training, given | {"mirror": mirror, "seed": seed}))
    check_trainable(model)
    if isinstance(images, str | Path):
        images = load_images(images, model=model, split="all")
    images = images.for_training() if isinstance(images, Images) else images
    pixels, labels = model_inputs(model, images, labels)
    if labels is None:
        raise InputError("Hardening needs the class of each image. Pass labels.")
    labels = checked_classes("labels", labels, len(pixels), None)
    where = devices.resolve(device or device_of(model))

    def examples(rows: np.ndarray) -> Examples:
        def read(at: np.ndarray) -> np.ndarray:
            part = pixels[rows[at]].detach().cpu()
            return (part if part.dtype == torch.uint8 else part.float()).numpy()

        return Examples(read, labels.numpy()[rows], where)

    splits: list[str | None] = images.splits if isinstance(images, Images) else [None] * len(pixels)
    train, validation = map(examples, _parts(splits, seed))
    with trainable_copy(model, train) as copy:
        checked_classes("labels", labels, len(pixels), copy.classes)
        logger.info("Hardened: %s", train_robustly(copy, train, validation, plan))
        _refuse_one_class(copy, train)
    return copy.module


@torch.no_grad()
def _refuse_one_class(copy: Trainable, train: Examples) -> None:
    """Such a model withstands every attack, and this function has no page to say why."""
    first_of_each = np.unique(train.labels, return_index=True)[1]
    rows = np.union1d(first_of_each, np.arange(min(SCORED, len(train))))
    parts = (replace(train, layout=copy.layout).batch(np.array(some)) for some in batched(rows, BATCH))
    said = torch.cat([copy.logits(images).argmax(1) for images, _ in parts]).unique()
    if len(said) == 1 < len(first_of_each):
        raise InputError(
            f"The hardened model gives class {int(said)} to every image. Lower eps or learning_rate, or "
            "train for more epochs."
        )


def plan_of(settings: Training) -> Hardening:
    threat = Threat(settings.norm, settings.eps)
    return Hardening(threat, settings.epochs, settings.learning_rate, settings.mirror, settings.seed)


def _parts(splits: list[str | None], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows for training and for validation."""
    held = ("validation", "test") if len(set(splits)) > 1 else ()
    order = np.random.default_rng(seed).permutation(len(splits))
    rows = order[[splits[row] not in held for row in order]]
    if len(rows) < FEWEST:
        raise InputError(f"Hardening needs at least {FEWEST} training images, got {len(rows)}.")
    count = min(SCORED, max(1, round(HELD_OUT * len(rows))))
    return rows[count:], rows[:count]
