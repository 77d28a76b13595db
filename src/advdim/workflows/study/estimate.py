"""`--dry-run`: the jobs of a study, with the time, memory and disk that each may take."""

from collections.abc import Sequence
from functools import cache

import pandas as pd
import torch
from torch import nn

from advdim import devices
from advdim.jobs.denoising import denoiser_plan
from advdim.jobs.job import Job
from advdim.models import backbones
from advdim.models.contract import Classifier
from advdim.models.denoiser import DnCNN
from advdim.models.own_code import own_backbone
from advdim.training.finetune import BATCH
from advdim.workflows.study.plan import Plan
from advdim.workflows.study.prices import Price, price_of
from advdim.workflows.study.work import networks_of

REFERENCE = ("mobilenet", 64)  # what the cost of a job with no network is counted in
# On a GPU, a training batch is too small to hide its launches. An attack plans its kernels, and its last
# steps hold few images.
LEAST_TRAINING_SECONDS, JOB_SECONDS = 2e-4, 10.0
BASE_MEMORY = 2 * 2**30  # for PyTorch, and a shard of images
TRAINED_COPIES = 5  # of the weights: themselves, their gradients, AdamW's two moments and the best epoch


def planned_device(name: str) -> tuple[torch.device, torch.device]:
    """The device that the study is planned for, and the one at hand, since a login node has no GPU."""
    if name.partition(":")[0] == "cuda" and not torch.cuda.is_available():
        return torch.device("cuda"), torch.device("cpu")
    return (devices.resolve(name),) * 2


def _untrained(plan: Plan, label: str, resolution: int) -> tuple[nn.Module, int]:
    """The backbone that the rows call `label`, and the bands that it takes. Nothing is downloaded."""
    classes, bands = plan.ladder.collection.classes, plan.ladder.collection.bands
    for name in plan.code.keys() & plan.settings.backbones:
        if plan.label(name) == label:
            return own_backbone(plan.code[name], classes, resolution, bands), bands
    if label == backbones.SMALL:
        return backbones.SmallNetwork(bands, len(classes)), bands
    network = backbones.create_timm(backbones.BACKBONES.get(label, label), pretrained=False)
    return Classifier(network, backbones.preprocessing(network)), 3  # more bands hardly change the price


def estimate(jobs: Sequence[Job], plan: Plan, at_hand: torch.device) -> pd.DataFrame:
    """Each job's usual number of gradients, at the price of one. `seconds` are on the planned device."""
    networks, timed = networks_of(plan), at_hand == plan.device
    trainings = {job.key for job in jobs if job.key.startswith("train-")}
    denoised = {job.key for n in networks if n.subject.regime == "denoise" for job in n.jobs}
    unbuilt = {r: len(plan.ladder.rows) * rung.row_bytes for r, rung in plan.ladder.rungs.items()}

    @cache
    def price(backbone: str, resolution: int) -> Price:
        model, bands = _untrained(plan, backbone, resolution)
        return price_of(model, (bands, resolution, resolution), at_hand, timed=timed)

    @cache
    def of_denoiser(resolution: int) -> Price:
        sizes = denoiser_plan(plan.settings.denoiser, plan.device)
        return price_of(
            DnCNN.untrained(sizes.depth, sizes.width), (3, resolution, resolution), at_hand, timed=timed
        )

    def row(job: Job) -> dict[str, object]:
        backbone, resolution = job.subject or REFERENCE
        each, trains = price(backbone, resolution), job.key in trainings
        each = each.behind(of_denoiser(resolution)) if job.key in denoised else each
        on_gpu = job.cost * max(each.gpu_seconds, LEAST_TRAINING_SECONDS * trains)
        on_gpu += JOB_SECONDS if job.subject else 0
        seconds = on_gpu if plan.device.type == "cuda" else job.cost * each.seconds
        # Adversarial training doubles the batch. An attack fits its batches into what is free.
        memory = 2 * BATCH * each.activations + TRAINED_COPIES * each.weights if trains else each.weights
        # A checkpoint leaves a frozen encoder out. The first job on a rung stands for the rung's file.
        saved = 0 if backbone in backbones.FROZEN else each.weights
        disk = saved + unbuilt.pop(resolution, 0) if trains else 0
        done = job.done  # which reads its files
        return {
            "job": job.name,
            "backbone": backbone if job.subject else None,
            "done": done,
            "seconds": 0.0 if done else seconds,
            "gpu_seconds": 0.0 if done else on_gpu,
            "memory": BASE_MEMORY + memory,
            "disk": disk,
        }

    return pd.DataFrame(map(row, jobs))
