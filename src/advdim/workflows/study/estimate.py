"""`--dry-run`: the jobs of a study, and how long they may take on this machine."""

import time
from collections.abc import Sequence
from functools import cache

import pandas as pd
import torch

from advdim.attacks.goal import linearize
from advdim.jobs.job import Job
from advdim.models import backbones
from advdim.models.contract import Classifier, Logits
from advdim.models.own_code import own_backbone
from advdim.workflows.study.plan import Plan

REFERENCE = ("mobilenet", 64)  # what the cost of a job with no network is counted in


def gradient_seconds(model: Logits, batch: torch.Tensor) -> float:
    times = []
    for _ in range(2 if batch.is_cpu else 4):
        start = time.perf_counter()
        logits, pullback = linearize(model, batch)
        float(pullback(torch.ones_like(logits)).sum())  # reading the sum waits for the device
        times.append(time.perf_counter() - start)
    return min(times)


def estimate(jobs: Sequence[Job], plan: Plan) -> pd.DataFrame:
    """Each job's usual number of gradients, at the measured price of one. Nothing is downloaded."""
    device, own = (
        plan.device,
        {plan.label(name): plan.code[name] for name in plan.code.keys() & plan.settings.backbones},
    )

    @cache
    def price(backbone: str, resolution: int) -> float:
        bands = plan.ladder.collection.bands if backbone in own else 3  # more hardly change the price
        if backbone in own:
            model, fixed = (
                own_backbone(own[backbone], plan.ladder.collection.classes, resolution, bands),
                False,
            )
        else:
            network = backbones.create_timm(backbones.BACKBONES.get(backbone, backbone), pretrained=False)
            model = Classifier(network, backbones.preprocessing(network))
            fixed = network.pretrained_cfg.get("fixed_input_size")
        model.eval().requires_grad_(False).to(device)
        batch = 64 if device.type == "cuda" else 2 if fixed else max(2, min(32, 2**18 // resolution**2))
        return (
            gradient_seconds(model, torch.rand(batch, bands, resolution, resolution, device=device)) / batch
        )

    return pd.DataFrame(
        {
            "job": job.name,
            "done": job.done,
            "seconds": 0.0 if job.done else job.cost * price(*(job.subject or REFERENCE)),
        }
        for job in jobs
    )
