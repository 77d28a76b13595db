"""Jobs that certify and attack the smoothed model, a shard of images each."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from advdim.attacks.engine.sizes import largest_chunk
from advdim.data.collection import Photo
from advdim.jobs.job import Job, job_folder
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

    def job(start: int) -> Job:
        shard = photos[start : start + size]

        def run(folder: Path) -> dict[str, Any]:
            pixels, skipped = bench.read(subject, shard, photos[start + size : start + 2 * size])
            if not (kept := [photo for photo in shard if photo.name not in skipped]):
                return {"skipped": skipped}
            ready = bench.attacker(subject, len(photos) * smoothing.draws // PASSES_OF_AN_ATTACK + 1)
            labels, images = subject.labels(kept), torch.from_numpy(pixels)
            truth = None if labels is None else torch.from_numpy(labels)
            found = certificates(ready, images, truth, smoothing, attack=attack, seed=seed + start)
            frame = found.to_frame()
            columns = {
                "file": [photo.name for photo in kept],
                "model": subject.model,
                "regime": subject.regime,
                "resolution": subject.resolution,
                "label": pd.array([None] * len(kept) if labels is None else labels, "Int64"),
                "prediction": frame["prediction"].astype("Int64").mask(frame["prediction"] == ABSTAIN),
                "radius": frame["radius"].astype(float) * frame["correct"],
            } | ({"distance": frame["distance"].astype(float)} if attack else {})
            write_rows(folder / "rows.parquet", pd.DataFrame(columns))
            return {"skipped": skipped}

        identity = [(photo.name, photo.digest, subject.outputs.get(photo.label or "")) for photo in shard]
        return Job(
            f"Certify: {subject.title}, images {start + 1}-{start + len(shard)}",
            job_folder(
                work, "certify", subject.key, subject.title, identity, repr(smoothing), seed + start, attack
            ),
            run,
            subject.needs,
            len(shard) * smoothing.draws,
            (subject.model, subject.resolution),
        )

    return [job(start) for start in range(0, len(photos), size)]
