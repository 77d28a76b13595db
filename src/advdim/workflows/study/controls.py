"""`study --explain`: controls that take one ingredient of a higher resolution away at a time.

Their rows carry the control's name as the regime. The first backbone's standard network is the one tested.
"""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from advdim.analysis.linear import fit_linear
from advdim.attacks.constraints import subspaces
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.inputs import as_float
from advdim.jobs import attacking
from advdim.jobs.job import ROWS, Job, job_folder
from advdim.jobs.workbench import Subject
from advdim.models.contract import Model
from advdim.models.defenses import behind
from advdim.runs.run import write_rows
from advdim.workflows.study.plan import Plan

LINEAR_TRAINING_IMAGES = 8000  # its memory grows with their square


def control_jobs(plan: Plan) -> dict[tuple[str, int], list[Job]]:
    """By control and resolution."""
    backbone, (lowest, *higher) = plan.settings.backbones[0], plan.ladder.rungs
    recipe = attacking.recipe_of(plan.settings).bare()
    attack = partial(
        attacking.attack_jobs, plan.bench, plan.work, photos=plan.tested, recipe=recipe, purpose="Control"
    )
    base = plan.training(backbone, lowest, "standard")

    def enlarged(resolution: int, mode: str, rows: np.ndarray) -> np.ndarray:
        small = torch.from_numpy(plan.rung(lowest)(rows))
        return torch.nn.functional.interpolate(small, resolution, mode=mode).contiguous().numpy()

    def shrinking(subject: Subject) -> Subject:
        def load() -> Model:
            return behind(torch.nn.AdaptiveAvgPool2d(lowest), subject.load())

        return replace(subject, load=load)

    def coarse(resolution: int) -> Constraints:
        return Constraints(subspace=subspaces.upsampled(plan.ladder.rungs[resolution].shape, lowest))

    jobs = {("linear", r): [_linear_job(plan, r)] for r in plan.ladder.rungs if plan.later_seed is None}
    for r in higher:
        own = plan.subject(backbone, "freedom", r, plan.training(backbone, r, "standard"))
        jobs["freedom", r] = attack(own, constraints=partial(coarse, r), variant=lowest)
        blurred = partial(enlarged, r, "bilinear")
        training = plan.training(backbone, r, "standard", blurred, source=("upsampled", lowest))
        training = replace(training, name=f"{training.name}, on images from {lowest} px")
        jobs["information", r] = attack(plan.subject(backbone, "information", r, training, blurred))
        jobs["downsampling", r] = attack(shrinking(plan.subject(backbone, "downsampling", r, base)))
    # The null case is exact only at whole multiples, and on the very images that the network was tested on.
    for r in sorted({lowest * max(2, round(r / lowest)) for r in higher}):
        repeated = partial(enlarged, r, "nearest")
        jobs["null", r] = attack(shrinking(plan.subject(backbone, "null", r, base, repeated)))
    return jobs


def _linear_job(plan: Plan, resolution: int) -> Job:
    ladder, pixels = plan.ladder, plan.rung(resolution)

    def run(folder: Path) -> dict[str, Any]:
        train = plan.examples(pixels, "train")
        rows = np.sort(
            np.random.default_rng(plan.settings.seed).permutation(len(train))[:LINEAR_TRAINING_IMAGES]
        )
        fitting = replace(train, read=lambda at: train.read(rows[at]), labels=train.labels[rows])
        model = fit_linear(fitting, plan.examples(pixels, "validation"), len(ladder.collection.classes))
        records, n = [], ladder.dimension(resolution)
        for photo, label in zip(plan.tested, ladder.labels_of(plan.tested), strict=True):
            image = as_float(torch.from_numpy(pixels(ladder.rows_of([photo]))), plan.device)
            prediction = int(model(image).argmax())
            distance = model.distance(image) if prediction == label else 0.0
            records.append(
                {
                    "file": photo.name,
                    "label": label,
                    "prediction": prediction,
                    "distance": distance,
                    "mse": distance**2 / n,
                }
            )
        about = {
            "model": "linear",
            "regime": "linear",
            "resolution": resolution,
            "dimension": n,
            "target": pd.NA,
            "steps": 0,
        }
        write_rows(
            folder / ROWS,
            pd.DataFrame(records).assign(**about).astype({"label": "Int64", "target": "Int64"}),
        )
        return {}

    key = (ladder.key, resolution, plan.settings.seed, [photo.name for photo in plan.tested])
    cost = math.ceil(min(LINEAR_TRAINING_IMAGES, len(ladder.photos("train"))) ** 2 * resolution**2 / 2e7)
    return Job(f"Control: linear, {resolution} px", job_folder(plan.work, "linear", *key), run, cost=cost)
