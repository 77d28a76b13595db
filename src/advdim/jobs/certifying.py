"""Jobs that certify and attack the smoothed model, a shard of images each."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from advdim.attacks.engine.sizes import largest_chunk
from advdim.data.collection import Photo
from advdim.data.decoding import Read
from advdim.jobs.job import ROWS, Job, job_folder
from advdim.jobs.shards import Shard, shards_of
from advdim.jobs.workbench import Subject, Workbench
from advdim.runs.run import write_rows
from advdim.smoothing.api import ABSTAIN, certificates
from advdim.smoothing.settings import Smoothing
from advdim.smoothing.votes import PASSES_OF_AN_ATTACK

CPU_DRAWS, GPU_DRAWS = 10**5, 10**7  # in a shard: minutes of work, which is what a kill may lose
LEAST_SHARD = 4


def certify_jobs(
    bench: Workbench,
    work: Path,
    subject: Subject,
    photos: Sequence[Photo],
    smoothing: Smoothing,
    seed: int,
    *,
    attack: bool = True,
) -> list[Job]:
    """In their rows, `radius` and `distance` are 0 where the smoothed model is wrong."""
    size = max(LEAST_SHARD, (CPU_DRAWS if subject.device.type == "cpu" else GPU_DRAWS) // smoothing.draws)
    size = min(size, largest_chunk(math.prod(subject.shape), subject.device))

    def certify(its_seed: int, read: Read, folder: Path) -> dict[str, Any]:
        ready = bench.attacker(subject, len(photos) * smoothing.draws // PASSES_OF_AN_ATTACK + 1)
        labels, images = subject.labels(read.photos), torch.from_numpy(read.pixels)
        truth = None if labels is None else torch.from_numpy(labels)
        found = certificates(ready, images, truth, smoothing, attack=attack, seed=its_seed).to_frame()
        columns = {
            "file": read.files,
            **subject.columns,
            "label": pd.array([None] * len(found) if labels is None else labels, "Int64"),
            "prediction": found["prediction"].astype("Int64").mask(found["prediction"] == ABSTAIN),
            "radius": found["radius"].astype(float) * found["correct"],
        } | ({"distance": found["distance"].astype(float)} if attack else {})
        write_rows(folder / ROWS, pd.DataFrame(columns))
        return {}

    def job(shard: Shard) -> Job:
        its_seed = seed + shard.start
        folder = job_folder(work, "certify", *shard.key, repr(smoothing), its_seed, attack)
        return shard.job("Certify", folder, partial(certify, its_seed), smoothing.draws)

    return [job(shard) for shard in shards_of(bench, subject, photos, size)]
