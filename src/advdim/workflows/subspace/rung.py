"""A model at one resolution, and the jobs that test a subspace on it.

Labels play no part here: each image is attacked away from the model's own prediction.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from advdim.attacks.algorithms.registry import resolve_method
from advdim.attacks.attacker import Attacker
from advdim.attacks.constraints import subspaces
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.inputs import as_float
from advdim.attacks.rowwise import TINY, scaled, size
from advdim.data.collection import Photo
from advdim.jobs import attacking
from advdim.jobs.job import ROWS, Job, job_folder
from advdim.jobs.rows import AttackSet
from advdim.jobs.shards import shards_of
from advdim.jobs.workbench import Workbench
from advdim.models.loading import load_model
from advdim.runs.run import write_rows
from advdim.workflows.subspace import families
from advdim.workflows.subspace.families import Experiment
from advdim.workflows.subspace.settings import SubspaceSettings
from advdim.workflows.target.reuse import fingerprint
from advdim.workflows.target.target import Target

BATCH = 64  # photos on the device at once
DENSE = ("random", "dct", "eigen", "basis")  # not every method can keep these inside [0,1]
BLIND = 1e-6  # a subspace that holds less of the gradient has no boundary to walk to


class Rung:
    def __init__(self, settings: SubspaceSettings, target: Target, resolution: int, bench: Workbench) -> None:
        self.settings, self.photos, self.bench = settings, target.photos, bench
        self.subject = subject = replace(target.subject(resolution), outputs={})
        method = attacking.method_of(settings)
        self.recipe = AttackSet(method, settings.effort, prediction_change=False, seed=settings.seed)
        self.surrogate = load_model(settings.surrogate) if settings.surrogate else None
        probe = target.attacker(resolution).probe
        source = fingerprint(Attacker(self.surrogate, probe, attacks=1)) if self.surrogate else subject.key
        self.spare = subject.read(target.spare).photos
        fitted_on = [(source, photo.digest) for photo in self.spare]
        shape = (probe.shape[1], *target.sizes[resolution])
        self.experiments = families.experiments(settings, shape, cache(self._fitting_gradients), fitted_on)
        if not settings.unbounded and any(experiment.family in DENSE for experiment in self.experiments):
            resolve_method(method, Constraints(subspace=subspaces.dct(shape, 1)))

    def attacker(self) -> Attacker:
        return self.bench.attacker(self.subject, len(self.photos))

    def images(self, photos: Sequence[Photo]) -> Tensor:
        return as_float(torch.from_numpy(self.subject.read(photos).pixels), self.subject.device)

    def batches(self, photos: Sequence[Photo]) -> Iterator[tuple[list[str], Tensor, Tensor]]:
        """The names, the images and the predictions of the readable ones."""
        for shard in shards_of(self.bench, self.subject, photos, BATCH):
            if (read := shard.read()).photos:
                images = as_float(torch.from_numpy(read.pixels), self.subject.device)
                yield read.files, images, self.attacker().logits(images).argmax(1)

    def _fitting_gradients(self) -> Tensor:
        images = self.images(self.spare)
        attacker = Attacker(self.surrogate, images[:1], attacks=1) if self.surrogate else self.attacker()
        return attacker.margin_gradients(images)[1]

    def jobs(self, work: Path, experiment: Experiment, targets: list[int]) -> tuple[list[Job], Job]:
        """The attacks inside one subspace, and the job that measures its alignment."""
        box, subject, photos = not self.settings.unbounded, self.subject, self.photos
        identity = (experiment.family, experiment.k, experiment.draw, experiment.key, box)
        purpose = f"{experiment.family}, k = {experiment.k}, draw {experiment.draw + 1}"

        def inside() -> Constraints:
            return Constraints(subspace=experiment.make(), box=box)

        recipe = replace(self.recipe, targets=tuple(targets))
        attacks = attacking.attack_jobs(
            self.bench, work, subject, photos, recipe, purpose=purpose, variant=identity, constraints=inside
        )
        name = f"Alignment: {purpose}, {subject.resolution} px"
        folder = job_folder(work, "align", subject.key, identity, [(p.name, p.digest) for p in photos])
        return attacks, subject.job(name, folder, partial(self._align, experiment), 2 * len(photos))

    def _align(self, experiment: Experiment, folder: Path) -> dict[str, Any]:
        """Besides the alignment: how much the gradient changes on the way to the linearized boundary."""
        attacker, subspace, parts = self.attacker(), experiment.make(), []
        project = subspace.to(self.subject.device).project if subspace else lambda vectors: vectors
        for files, images, own in self.batches(self.photos):
            margins, gradients = attacker.margin_gradients(images, own)
            inside, slope = project(gradients), size(gradients)
            slope_inside = size(inside).clamp_min(TINY)
            length = (margins / slope_inside).where(size(inside) > BLIND * slope, 0.0)
            _, later = attacker.margin_gradients(images - scaled(inside, length / slope_inside), own)
            columns = {
                "linear_distance": margins / slope,
                "slope": slope,
                "alignment": (size(inside) / slope.clamp_min(TINY)).clamp(max=1),
                "probe_length": length,
                "gradient_change": size(later - gradients),
            }
            numbers = {name: values.cpu().double().numpy() for name, values in columns.items()}
            parts.append(pd.DataFrame({"file": files, **numbers}))
        write_rows(folder / ROWS, pd.concat(parts))
        return {}
