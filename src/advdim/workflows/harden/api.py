"""`advdim.harden`."""

import logging
from copy import deepcopy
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
from advdim.training.consistency import Noise
from advdim.training.examples import Examples
from advdim.training.finetune import BATCH
from advdim.training.hardening import Hardening, default_epochs, train_robustly
from advdim.training.threat import Threat
from advdim.training.trade import STAGES, VALIDATED, most_robust_within, none_within, rising, validate
from advdim.training.trainable import Trainable, check_trainable, trainable_copy
from advdim.workflows.harden.settings import Training

HELD_OUT = 0.1  # of the images, to choose the model on
ASKED = 256  # images, beside one of each class, that show whether a model says more than one
FEWEST = 3  # one to choose by, and the two that batch normalization needs

logger = logging.getLogger(__name__)


def harden(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    *,
    eps: float | str | None = None,
    norm: str | None = None,
    sigma: float | None = None,
    max_drop: float | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    mirror: bool = False,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> nn.Module:
    """A copy of `model`, in eval mode, that is fine-tuned to withstand changes of size `eps`.

    Args:
        model: A module from pixels in [0,1] to logits. It stays as it is. Frozen parameters are trained too.
        images, labels: As for `attack`. Judge the result on other images, with `robust_accuracy`. The
            validation and test splits of a `load_images` result are left alone.
        eps: The budget in `norm`, which must be given: "l2" or "linf".
        sigma: In place of `eps`: train for `certify` with this noise.
        max_drop: Train at a quarter, a half and all of `eps`, and return the most robust model that loses no
            more clean accuracy than this. A tenth of the images are held out to tell.
        epochs: 10, or up to 40 on few images.
        learning_rate: AdamW's peak. By default it follows from the model's layers.
        mirror: Also train on mirror images. Leave it off where that changes the class, as with digits.
        device: Where to train. By default, where the model is.
    """
    given = {"eps": eps, "norm": norm, "sigma": sigma, "max_drop": max_drop, "epochs": epochs}
    settings = validated(Training, given | {"learning_rate": learning_rate, "mirror": mirror, "seed": seed})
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

    rows = _training_rows(images.splits if isinstance(images, Images) else [None] * len(pixels), seed)
    held = 0 if settings.max_drop is None else min(VALIDATED, max(1, round(HELD_OUT * len(rows))))
    train, validation = examples(rows[held:]), examples(rows[:held])
    plan = plan_of(settings, len(train))
    with trainable_copy(model, train) as copy:
        checked_classes("labels", labels, len(pixels), copy.classes)
        if settings.max_drop is None:
            logger.info("Hardened: %s", train_robustly(copy, train, plan))
        else:
            _train_within(settings.max_drop, copy, train, validation, plan)
        _refuse_one_class(copy, train)
    return copy.module


def _train_within(max_drop: float, copy: Trainable, train: Examples, held: Examples, plan: Hardening) -> None:
    assert isinstance(plan.threat, Threat)
    original, stages, states = validate(copy, held, plan.threat), [], []
    for stage in rising(plan, STAGES):
        train_robustly(copy, train, stage)
        stages.append(validate(copy, held, plan.threat))
        states.append(deepcopy(copy.module.state_dict()))
    kept = most_robust_within(max_drop, original, stages)
    if kept is None:
        raise InputError(f"With this eps, {none_within(max_drop, original, stages)}. Lower it.")
    copy.module.load_state_dict(states[kept])


@torch.no_grad()
def _refuse_one_class(copy: Trainable, train: Examples) -> None:
    """Such a model withstands every attack, and this function has no page to say why."""
    first_of_each = np.unique(train.labels, return_index=True)[1]
    rows = np.union1d(first_of_each, np.arange(min(ASKED, len(train))))
    parts = (replace(train, layout=copy.layout).batch(np.array(some)) for some in batched(rows, BATCH))
    said = torch.cat([copy.logits(images).argmax(1) for images, _ in parts]).unique()
    if len(said) == 1 < len(first_of_each):
        raise InputError(
            f"The hardened model gives class {int(said)} to every image. Lower eps or learning_rate, or "
            "train for more epochs."
        )


def plan_of(settings: Training, examples: int) -> Hardening:
    threat = Noise(settings.sigma) if settings.sigma else Threat(settings.norm, settings.budget)
    epochs = settings.epochs or default_epochs(examples)
    return Hardening(threat, epochs, settings.learning_rate, settings.mirror, settings.seed)


def _training_rows(splits: list[str | None], seed: int) -> np.ndarray:
    """In a seeded order."""
    held = ("validation", "test") if len(set(splits)) > 1 else ()
    order = np.random.default_rng(seed).permutation(len(splits))
    rows = order[[splits[row] not in held for row in order]]
    if len(rows) < FEWEST:
        raise InputError(f"Hardening needs at least {FEWEST} training images, got {len(rows)}.")
    return rows
