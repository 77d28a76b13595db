"""`--dry-run`: the jobs of a study, and how long they may take on this machine."""

import time
from collections.abc import Sequence
from functools import cache

import pandas as pd
import torch

from advdim.attacks.goal import linearize
from advdim.models import backbones
from advdim.models.contract import Classifier
from advdim.study.jobs import Job

REFERENCE = ("mobilenet", 64)  # what the cost of a job with no network is counted in


def estimate(jobs: Sequence[Job], device: torch.device) -> pd.DataFrame:
    """Each job's usual number of gradients, at the measured price of one. Nothing is downloaded."""

    @cache
    def price(backbone: str, resolution: int) -> float:
        network = backbones.create_timm(backbones.BACKBONES.get(backbone, backbone), pretrained=False)
        model = Classifier(network, backbones.preprocessing(network)).eval().requires_grad_(False).to(device)
        fixed = network.pretrained_cfg.get("fixed_input_size")
        batch = 64 if device.type == "cuda" else 2 if fixed else max(2, min(32, 2**18 // resolution**2))
        images, seconds = torch.rand(batch, 3, resolution, resolution, device=device), []
        for _ in range(2):
            start = time.perf_counter()
            float(linearize(model, images)[1](lambda z: z[:, 0]).sum())
            seconds.append(time.perf_counter() - start)
        return min(seconds) / batch

    return pd.DataFrame(
        {
            "job": job.name,
            "done": job.done,
            "seconds": 0.0 if job.done else job.cost * price(*(job.subject or REFERENCE)),
        }
        for job in jobs
    )
