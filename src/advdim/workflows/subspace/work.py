"""`advdim subspace`: attack inside subspaces, and record what the theory needs to predict the outcome.

Labels play no part here: each image is attacked away from the model's own prediction.
"""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from advdim import devices, storage
from advdim.attacks.algorithms.registry import resolve_method
from advdim.attacks.attacker import Attacker
from advdim.attacks.constraints import subspaces
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.inputs import as_float
from advdim.attacks.rowwise import TINY, scaled, size
from advdim.attacks.universal import fit_universal, fooled_by
from advdim.data.collection import Photo
from advdim.errors import InputError
from advdim.jobs import attacking, results
from advdim.jobs.execution import execute
from advdim.jobs.job import Job, job_folder
from advdim.jobs.workbench import Workbench
from advdim.models.loading import load_model
from advdim.runs.run import Run, replace_outputs, write_rows, write_run
from advdim.workflows.subspace import families
from advdim.workflows.subspace.families import Experiment
from advdim.workflows.subspace.settings import SubspaceSettings
from advdim.workflows.target.reuse import fingerprint
from advdim.workflows.target.target import Target

FITTING_IMAGES = 200
UNIVERSAL_IMAGES = 64
UNIVERSAL_RADIUS = 10  # times the median linearized distance, unless a budget is given
BATCH = 64


class Resolution:
    """The jobs of a subspace run at one resolution."""

    def __init__(self, settings: SubspaceSettings, target: Target, resolution: int, bench: Workbench) -> None:
        self.settings, self.target, self.bench = settings, target, bench
        self.subject = replace(target.subject(resolution), outputs={})
        self.shape = (target.attacker(resolution).probe.shape[1], *target.sizes[resolution])
        self.recipe = replace(attacking.recipe_of(settings), prediction_change=False)
        self.surrogate = load_model(settings.surrogate) if settings.surrogate else None
        probe = target.attacker(resolution).probe
        source = (
            fingerprint(Attacker(self.surrogate, probe, attacks=1)) if self.surrogate else self.subject.key
        )
        unreadable = self.subject.read(target.spare)[1]
        self.spare = [photo for photo in target.spare if photo.name not in unreadable]
        self.fitted_on = [(source, photo.digest) for photo in self.spare]
        self.gradients = cache(self._fitting_gradients)
        self.experiments = families.experiments(settings, self.shape, self.gradients, self.fitted_on)
        if not settings.unbounded and any(
            e.family in ("random", "dct", "eigen", "basis") for e in self.experiments
        ):
            resolve_method(
                self.recipe.method, Constraints(settings.norm, subspace=subspaces.dct(self.shape, 1))
            )

    def attacker(self) -> Attacker:
        return self.bench.attacker(self.subject, len(self.target.photos) * (1 + len(self.recipe.targets)))

    def images(self, photos: Sequence[Photo]) -> tuple[Tensor, list[str]]:
        pixels, skipped = self.subject.read(photos)
        names = [photo.name for photo in photos if photo.name not in skipped]
        return as_float(torch.from_numpy(pixels), self.target.device), names

    def _fitting_gradients(self) -> Tensor:
        images, _ = self.images(self.spare)
        return (
            Attacker(self.surrogate, images[:1], attacks=1) if self.surrogate else self.attacker()
        ).margin_gradients(images)[1]

    def jobs(self, work: Path, experiment: Experiment, targets: list[int]) -> tuple[list[Job], Job]:
        """The attacks inside one subspace, and the job that measures its alignment."""
        box, photos = not self.settings.unbounded, self.target.photos
        identity = (experiment.family, experiment.k, experiment.draw, experiment.key, box)
        purpose = f"{experiment.family}, k = {experiment.k}, draw {experiment.draw + 1}"

        def constraints() -> Constraints:
            return Constraints(self.settings.norm, subspace=experiment.make(), box=box)

        attacks = attacking.attack_jobs(
            self.bench,
            work,
            self.subject,
            photos,
            replace(self.recipe, targets=tuple(targets)),
            purpose=purpose,
            variant=identity,
            constraints=constraints,
        )
        folder = job_folder(work, "align", self.subject.key, identity, [(p.name, p.digest) for p in photos])
        subject = (self.subject.model, self.subject.resolution)
        return attacks, Job(
            f"Alignment: {purpose}, {self.subject.resolution} px",
            folder,
            partial(self._align, experiment),
            (),
            2 * len(photos),
            subject,
        )

    def _align(self, experiment: Experiment, folder: Path) -> dict[str, Any]:
        """Besides the alignment: how much the gradient changes on the way to the linearized boundary."""
        attacker, subspace, parts = self.attacker(), experiment.make(), []
        project = subspace.to(self.target.device).project if subspace else lambda vectors: vectors
        for start in range(0, len(self.target.photos), BATCH):
            images, names = self.images(self.target.photos[start : start + BATCH])
            if not names:
                continue
            own = attacker.logits(images).argmax(1)
            margins, gradients = attacker.margin_gradients(images, own)
            inside, slope = project(gradients), size(gradients)
            length = (margins / size(inside).clamp_min(TINY)).where(size(inside) > 1e-6 * slope, 0.0)
            _, later = attacker.margin_gradients(
                images - scaled(inside, length / size(inside).clamp_min(TINY)), own
            )
            columns = {
                "linear_distance": margins / slope,
                "slope": slope,
                "alignment": (size(inside) / slope.clamp_min(TINY)).clamp(max=1),
                "probe_length": length,
                "gradient_change": size(later - gradients),
            }
            parts.append(
                pd.DataFrame(
                    {"file": names}
                    | {name: values.cpu().double().numpy() for name, values in columns.items()}
                )
            )
        write_rows(folder / "rows.parquet", pd.concat(parts))
        return {}

    def universal(self, work: Path) -> Job:
        settings, box, resolution = self.settings, not self.settings.unbounded, self.subject.resolution

        def run(folder: Path) -> dict[str, Any]:
            attacker, (fitting, _) = self.attacker(), self.images(self.spare[:UNIVERSAL_IMAGES])
            margins, gradients = attacker.margin_gradients(fitting)
            typical = float((margins / size(gradients).clamp_min(TINY)).median())
            radius = settings.budget or min(max(UNIVERSAL_RADIUS * typical, 1e-6), fitting[0].numel() ** 0.5)
            change = fit_universal(attacker, fitting, gradients, radius, box=box)
            with devices.seeded(settings.seed, change.device):
                noise = torch.randn_like(change)
            noise *= radius / noise.norm()
            parts = []
            for part, photos in (
                ("fitting", self.spare[:UNIVERSAL_IMAGES]),
                ("held_out", self.target.photos),
            ):
                for start in range(0, len(photos), BATCH):
                    images, names = self.images(photos[start : start + BATCH])
                    if names:
                        fools = partial(
                            fooled_by, attacker, images, attacker.logits(images).argmax(1), box=box
                        )
                        outcomes = {
                            "fooled": fools(change).cpu().numpy(),
                            "fooled_by_noise": fools(noise).cpu().numpy(),
                        }
                        parts.append(pd.DataFrame({"file": names, "part": part} | outcomes))
            write_rows(
                folder / "rows.parquet",
                pd.concat(parts).assign(resolution=resolution, dimension=change.numel(), radius=radius),
            )
            content = io.BytesIO()
            np.save(content, change.cpu().numpy())
            storage.write_bytes(folder / "universal.npy", content.getvalue())
            return {}

        photos = [(p.name, p.digest) for p in self.spare + self.target.photos]
        folder = job_folder(
            work, "universal", self.subject.key, photos, len(self.spare), settings.budget, box, settings.seed
        )
        return Job(
            f"Universal perturbation: {resolution} px",
            folder,
            run,
            (),
            8 * UNIVERSAL_IMAGES,
            (self.subject.model, resolution),
        )


def rungs_of(settings: SubspaceSettings, target: Target) -> list[Resolution]:
    if (
        settings.norm != "l2"
        or settings.step == "tune"
        or settings.compare_pgd
        or settings.eight_bit
        or settings.save_examples
    ):
        raise InputError(
            "A subspace run measures float examples in L2 with one attack. For the rest, see advdim.attack."
        )
    bench = Workbench()
    return [Resolution(settings, target, resolution, bench) for resolution in target.resolutions]


def subspace_into(
    folder: Path, work: Path, settings: SubspaceSettings, target: Target, rungs: list[Resolution]
) -> Run:
    targets = attacking.choose_targets(settings.targets, len(target.class_names), settings.seed)
    plans = [
        [(experiment, *rung.jobs(work, experiment, targets)) for experiment in rung.experiments]
        for rung in rungs
    ]
    universal = {rung.subject.resolution: rung.universal(work) for rung in rungs if rung.spare}
    jobs = [job for plan in plans for _, attacks, alignment in plan for job in (*attacks, alignment)]
    failures = execute([*jobs, *universal.values()], strict=True)

    parts, networks, skipped = [], [], dict[str, str]()
    for rung, plan in zip(rungs, plans, strict=True):
        for experiment, attacks, alignment in plan:
            rows, geometry = results.gather(attacks), results.gather([alignment])
            if len(rows) and len(geometry):
                about = {
                    "family": experiment.family,
                    "k": experiment.k,
                    "draw": experiment.draw,
                    "law": experiment.law,
                }
                parts.append(rows.assign(**about).merge(geometry, on="file"))
                skipped |= {name: why for job in attacks for name, why in job.notes["skipped"].items()}
        networks.append(
            attacking.diagnostics(rung.subject, [job for _, attacks, _ in plan for job in attacks])
        )
    saved = [
        results.publish(job.folder / "universal.npy", folder / f"universal-{r}.npy")
        for r, job in universal.items()
        if job.done
    ]
    replace_outputs(folder, "universal", saved)

    about = target.describe(skipped) | {"fitting_images": len(rungs[0].spare)}
    used = [experiment for rung in rungs for experiment in rung.experiments]
    summary: dict[str, Any] = {
        "settings": families.resolved(settings, used, [int(np.prod(rung.shape)) for rung in rungs]),
        "device": devices.describe(target.device),
        "data": about,
    }
    summary |= {"targets": targets, "networks": networks, "failures": failures}
    tables = {
        "samples": results.stacked(parts),
        "universal": results.stacked([results.gather([job]) for job in universal.values()]),
    }
    return write_run(folder, "subspace", summary, tables)
