"""The job that provides a run's one denoiser."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from advdim import storage
from advdim.jobs.job import PROGRESS, Job, job_folder
from advdim.models.checkpoint import write_tensors
from advdim.models.denoiser import load_denoiser
from advdim.settings.common import Denoiser
from advdim.training.denoiser import DenoiserPlan, psnr_gain, train_denoiser
from advdim.training.examples import Examples

FILE = "denoiser.safetensors"


def denoiser_plan(settings: Denoiser, device: torch.device) -> DenoiserPlan:
    depth, width, steps = (17, 64, 6000) if device.type == "cuda" else (8, 32, 400)
    return DenoiserPlan(
        settings.depth or depth, settings.width or width, settings.steps or steps, settings.noise
    )


def denoiser_job(
    work: Path,
    settings: Denoiser,
    data_key: object,
    train: Callable[[], Examples],
    held_out: Callable[[], Examples],
    device: torch.device,
    seed: int,
) -> Job:
    plan = denoiser_plan(settings, device)
    given = load_denoiser(settings.weights) if settings.weights else None
    source = storage.digest_of(Path(settings.weights)) if settings.weights else (plan, seed, device.type)

    def provide(folder: Path) -> dict[str, Any]:
        model = given.to(device) if given else train_denoiser(train(), plan, seed, folder / PROGRESS)
        write_tensors(folder / FILE, model.state_dict())
        convolutions = [layer for layer in model.layers if isinstance(layer, torch.nn.Conv2d)]
        shape = {"depth": len(convolutions), "width": convolutions[0].out_channels, "trained_here": not given}
        return shape | psnr_gain(model, held_out(), plan.noise)

    cost = 1 if given else plan.steps * plan.depth * plan.width**2 / 60  # as gradients of a small network
    return Job("Denoiser", job_folder(work, "denoiser", data_key, source, plan.noise), provide, cost=cost)
