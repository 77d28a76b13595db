"""Fine-tuning with a class-weighted loss, under any regime."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advdim.models.backbones import Probe, head_of
from advdim.models.contract import Classifier
from advdim.training.adversarial import Recipe
from advdim.training.examples import Examples, mirrored
from advdim.training.loop import Schedule, optimize

BATCH = 32
RATE, HEAD_RATE = 3e-4, 3e-3
EPOCHS, STEPS = 4, 120  # from pretrained weights: at least this many of each
FURTHER_EPOCHS = {"adversarial": 3, "jpeg": 2, "denoise": 2}  # from the standard network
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
    model.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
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

    def loss(rows: np.ndarray) -> Tensor:
        images, labels = fetch(rows)
        images = mirrored(images) if images.ndim == 4 else images
        # Batch statistics stay frozen under attack: the examples were made for the network in eval mode.
        trained.train(recipe is None)
        if recipe:
            images, labels = torch.cat([images, recipe.examples(model, images, labels)]), labels.repeat(2)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda" and recipe is None):
            return nn.functional.cross_entropy(forward(images).float(), labels, weight)

    @torch.no_grad()
    def score() -> tuple[float, ...]:
        totals = torch.zeros(3, device=device)
        for images, labels in held_out():
            logits = forward(images)
            merit = recipe.held(model, images, labels).sqrt() if recipe else logits.argmax(1) == labels
            losses = nn.functional.cross_entropy(logits, labels, reduction="none")
            totals += torch.stack([merit.float(), -losses, torch.ones_like(losses)]) @ weight[labels]
        if not totals.isfinite().all():
            raise ArithmeticError("Training diverged. Lower learning_rate.")
        return tuple((totals[:2] / totals[2]).tolist())

    return optimize(trained, groups, Schedule(len(train), batch, epochs, seed), loss, score, progress_file)


def body_scale(network: nn.Module) -> float:
    """Networks with no batch normalization, such as transformers, forget what they knew at our usual rate."""
    return 1.0 if any(isinstance(module, nn.BatchNorm2d) for module in network.modules()) else 0.15


@torch.no_grad()
def _features(model: Classifier, probe: Probe, examples: Examples) -> tuple[Tensor, Tensor]:
    parts = [(probe.encoder(model.before(images)), labels) for images, labels in examples.batches(BATCH)]
    return torch.cat([features for features, _ in parts]), torch.cat([labels for _, labels in parts])
