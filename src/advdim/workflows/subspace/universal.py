"""The job that fits one perturbation for all images, and tries it on others."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from advdim import devices, storage
from advdim.attacks.rowwise import TINY, size
from advdim.attacks.universal import fit_universal, fooled_by
from advdim.jobs.job import ROWS, Job, job_folder
from advdim.runs.run import write_rows
from advdim.workflows.subspace.rung import Rung

FILE = "universal.npy"
IMAGES, PASSES = 64, 8  # that it is fitted on, and about the gradients of each
RADIUS = 10  # times the median linearized distance, unless a budget is given
LEAST_RADIUS = 1e-6  # under this, float32 would lose the change


def universal_job(work: Path, rung: Rung) -> Job:
    settings, subject = rung.settings, rung.subject
    photos = [(photo.name, photo.digest) for photo in rung.spare + rung.photos]
    how = (len(rung.spare), settings.budget, not settings.unbounded, settings.seed)
    folder = job_folder(work, "universal", subject.key, photos, *how)
    name = f"Universal perturbation: {subject.resolution} px"
    return subject.job(name, folder, partial(_fit_and_try, rung), PASSES * IMAGES)


def _fit_and_try(rung: Rung, folder: Path) -> dict[str, Any]:
    settings, box = rung.settings, not rung.settings.unbounded
    attacker, fitting = rung.attacker(), rung.images(rung.spare[:IMAGES])
    margins, gradients = attacker.margin_gradients(fitting)
    typical = float((margins / size(gradients).clamp_min(TINY)).median())
    radius = settings.budget or min(max(RADIUS * typical, LEAST_RADIUS), fitting[0].numel() ** 0.5)
    change = fit_universal(attacker, fitting, gradients, radius, box=box)
    with devices.seeded(settings.seed, change.device):
        noise = torch.randn_like(change)
    changes, parts = {"fooled": change, "fooled_by_noise": noise * (radius / noise.norm())}, []
    for part, photos in (("fitting", rung.spare[:IMAGES]), ("held_out", rung.photos)):
        for files, images, own in rung.batches(photos):
            fooled = {
                name: fooled_by(attacker, images, own, one, box=box).cpu().numpy()
                for name, one in changes.items()
            }
            parts.append(pd.DataFrame({"file": files, "part": part, **fooled}))
    about = {"resolution": rung.subject.resolution, "dimension": change.numel(), "radius": radius}
    write_rows(folder / ROWS, pd.concat(parts).assign(**about))
    with storage.atomic(folder / FILE) as scratch, scratch.open("wb") as file:
        np.save(file, change.cpu().numpy())
    return {}
