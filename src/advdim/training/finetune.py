"""Fine-tuning with a class-weighted loss, under any regime."""

import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advdim import devices
from advdim.models.backbones import Probe, head_of
from advdim.models.contract import Classifier
from advdim.models.recurrent import differentiable
from advdim.training.adversarial import Recipe
from advdim.training.examples import Examples, laid_out, mirrored, shifted
from advdim.training.loop import Schedule, Stage, optimize
from advdim.training.normalization import MOMENTUM, momentum, norms_of, refresh_statistics

BATCH = 32
# The rate decides how much of the pretrained first layers' sensitivity to faint texture survives, and so how
# robust the network is. It is the same at every resolution, or it would bend the scaling exponent.
RATE, HEAD_RATE = 6e-4, 3e-3
EPOCHS, STEPS = 8, 240  # from pretrained weights: at least this many of each
FURTHER_EPOCHS = {"adversarial": 3, "jpeg": 2, "denoise": 2}  # from the standard network
SMOOTHING = 0.1  # of the labels; with the shifts, it keeps so many epochs from memorizing the photos
STATISTICS_BATCHES = 12  # for batch normalization's statistics, before an epoch is scored
PROBE_STEPS = 600  # on cached features, where a step costs next to nothing


def default_epochs(regime: str, examples: int) -> int:
    per_epoch = max(1, examples // BATCH)
    epochs = FURTHER_EPOCHS.get(regime, EPOCHS)
    return max(epochs, min(4 * epochs, math.ceil(STEPS * epochs / EPOCHS / per_epoch)))


def finetune(
    model: Classifier,
    train: Examples,
    validation: Examples,
    *,
    epochs: int,
    further: bool,
    recipe: Recipe | None,
    rate: float | None,
    seed: int,
    progress_file: Path,
) -> dict[str, Any]:
    """Train `model.network` in place. `further` says that it already knows the task.

    The epoch kept has the best balanced validation accuracy; under a `recipe`, the best robustness.
    """
    device, network = train.device, model.network
    assert isinstance(network, nn.Module) and model.classes
    layout = laid_out(model, train)
    train, validation = (replace(part, layout=layout) for part in (train, validation))
    model.before.requires_grad_(False)
    counts = np.bincount(train.labels, minlength=len(model.classes))
    weight = torch.tensor(len(train) / len(counts) / counts.clip(1), dtype=torch.float32, device=device)
    batch = min(BATCH, len(train))
    scale = (rate or RATE) / RATE * (0.5 if further else 1.0)

    trained: nn.Module = network
    forward: Any = model
    fetch, held_out = train.batch, lambda: validation.batches(BATCH)
    if isinstance(network, Probe):
        trained, groups = network.head, [{"params": list(network.head.parameters()), "lr": 1e-3 * scale}]
        if recipe is None:
            features, labels = _features(model, network, train)
            cached = _features(model, network, validation)
            forward, fetch, held_out = (
                trained,
                lambda rows: (features[rows], labels[rows]),
                lambda: iter([cached]),
            )
            epochs = max(epochs, math.ceil(PROBE_STEPS / max(1, len(train) // batch)))
    else:
        head = head_of(network)
        body = [p for p in network.parameters() if all(p is not q for q in head)]
        body_rate = RATE * body_scale(network)
        groups = [{"params": body, "lr": body_rate * scale}, {"params": head, "lr": HEAD_RATE * scale}]

    schedule, norms = Schedule(len(train), batch, epochs, seed), norms_of(trained)
    attacked = differentiable(model)
    in_bfloat16 = recipe is None and devices.has_bfloat16(device)

    def loss(rows: np.ndarray, _stage: Stage) -> Tensor:
        images, labels = fetch(rows)
        images = shifted(mirrored(images)) if images.ndim == 4 else images
        if recipe:
            trained.eval()
            images, labels = torch.cat([images, recipe.examples(attacked, images, labels)]), labels.repeat(2)
        trained.train()
        with torch.autocast(device.type, torch.bfloat16) if in_bfloat16 else nullcontext():
            logits = forward(images).float()
        return weighted_loss(logits, labels, weight, SMOOTHING)

    @torch.no_grad()
    def score() -> tuple[float, ...]:
        if recipe is None:  # under one, they must stay those of clean and attacked images together
            order = np.random.default_rng(seed).permutation(len(train))
            parts = order[: batch * min(schedule.per_epoch, STATISTICS_BATCHES)].reshape(-1, batch)
            refresh_statistics(norms, forward, (fetch(rows)[0] for rows in parts))
        totals = torch.zeros(3, device=device)
        for images, labels in held_out():
            logits = forward(images)
            merit = recipe.held(attacked, images, labels).sqrt() if recipe else logits.argmax(1) == labels
            losses = nn.functional.cross_entropy(logits, labels, reduction="none")
            totals += torch.stack([merit.float(), -losses, torch.ones_like(losses)]) @ weight[labels]
        if not totals.isfinite().all():
            raise ArithmeticError("Training diverged. Lower learning_rate.")
        return tuple((totals[:2] / totals[2]).tolist())

    with momentum(norms, MOMENTUM):
        return optimize(trained, groups, schedule, loss, score, progress_file)


def weighted_loss(logits: Tensor, labels: Tensor, weight: Tensor, smoothing: float) -> Tensor:
    """Each image counts by its own class's weight. PyTorch's `weight` would also scale the smoothed share
    of every other class, which pulls all images toward the rarest one.
    """
    losses = nn.functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    return losses @ weight[labels] / weight[labels].sum()


def body_scale(network: nn.Module) -> float:
    """Networks with no batch normalization, such as transformers, forget what they knew at our usual rate."""
    return 1.0 if norms_of(network) else 0.1


@torch.no_grad()
def _features(model: Classifier, probe: Probe, examples: Examples) -> tuple[Tensor, Tensor]:
    parts = [(probe.encoder(model.before(images)), labels) for images, labels in examples.batches(BATCH)]
    return torch.cat([features for features, _ in parts]), torch.cat([labels for _, labels in parts])
