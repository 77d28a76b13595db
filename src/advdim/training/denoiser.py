"""Training a DnCNN to remove Gaussian noise."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advdim import devices
from advdim.models.denoiser import DnCNN
from advdim.training.examples import Examples
from advdim.training.loop import Schedule, Stage, optimize

PATCH, BATCH = 40, 16
SCORED = 32  # images


@dataclass(frozen=True)
class DenoiserPlan:
    depth: int
    width: int
    steps: int
    noise: float  # deviation, in levels of 255


def train_denoiser(train: Examples, plan: DenoiserPlan, seed: int, progress_file: Path) -> DnCNN:
    device = train.device
    with devices.seeded(seed, device):
        model = DnCNN.untrained(plan.depth, plan.width).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def loss(rows: np.ndarray, _stage: Stage) -> Tensor:
        images, _ = train.batch(rows % len(train))
        side = min(PATCH, images.shape[-1])
        top, left = torch.randint(images.shape[-1] - side + 1, (2,)).tolist()
        clean = images[..., top : top + side, left : left + side].contiguous(
            memory_format=torch.channels_last
        )
        noise = torch.randn_like(clean) * plan.noise / 255
        return (model.train().noise(clean + noise) - noise).square().mean() / (plan.noise / 255) ** 2

    groups = [{"params": list(model.parameters()), "lr": 3e-3}]
    optimize(model, groups, Schedule(plan.steps * BATCH, BATCH, 1, seed), loss, lambda: (0.0,), progress_file)
    return model


@torch.no_grad()
def psnr_gain(model: DnCNN, examples: Examples, noise: float) -> dict[str, Any]:
    """Mean PSNR in dB, of noisy images before and after denoising."""
    device, values = examples.device, []
    with devices.seeded(0, device):
        for row in np.linspace(0, len(examples) - 1, min(SCORED, len(examples))).astype(int):
            clean, _ = examples.batch(np.array([row]))
            noisy = (clean + torch.randn_like(clean) * noise / 255).clamp(0, 1)
            values.append(
                [-10 * float((image - clean).square().mean().log10()) for image in (noisy, model(noisy))]
            )
    before, after = np.mean(values, 0).tolist()
    return {"noise": noise, "psnr_noisy": before, "psnr_denoised": after, "gain": after - before}
