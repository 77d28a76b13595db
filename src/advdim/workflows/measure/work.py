"""`advdim measure`: attack a user's model at each resolution."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from advdim import devices
from advdim.attacks.algorithms.registry import Method
from advdim.attacks.findings import loose
from advdim.data.decoding import read_all
from advdim.data.pixels import as_levels
from advdim.errors import InputError
from advdim.jobs import attacking, denoising, results
from advdim.jobs.execution import Pool, execute
from advdim.jobs.job import Job, Lazy, forget_results
from advdim.models.loading import load_function
from advdim.runs import gate
from advdim.runs.run import Run, plain, write_run
from advdim.settings.common import METHODS
from advdim.training.examples import Examples
from advdim.workflows.measure.settings import MeasureSettings
from advdim.workflows.target.target import Target

DENOISER_IMAGES, DENOISER_SIDE = 256, 256


def measure_into(
    folder: Path,
    work: Path,
    settings: MeasureSettings,
    target: Target,
    oracle: Callable[..., Any] | None,
    method: Method | None,
    pool: Pool,
    baseline: Run | None,
) -> Run:
    if settings.gates_robustness and gate.is_default_attack(settings.model_dump()):
        settings = settings.model_copy(
            update={"eight_bit": True}
        )  # it finds the smaller example now and then
    summary: dict[str, Any] = {"settings": settings.model_dump(), "device": devices.describe(target.device)}
    if settings.defense == "jpeg":
        target = target.defended("jpeg", quality=settings.jpeg_quality)
    elif settings.defense == "denoise":
        weights, summary["denoiser"] = _denoiser(work, settings, target)
        target = target.defended("denoise", denoiser=weights)

    oracle = oracle or (_function(settings.oracle) if settings.oracle else None)
    if not method and settings.method not in METHODS:
        method = _function(settings.method)
    functions = bool(oracle) or callable(method)
    if functions or not target.source:  # a user's code can depend on anything
        forget_results(work)
    targets = attacking.choose_targets(settings.targets, len(target.class_names), settings.seed)
    recipe, bench = attacking.recipe_of(settings, method), attacking.Workbench()
    subjects = [target.subject(r, settings.defense) for r in target.resolutions]
    if settings.step == "tune" and not target.spare:
        raise InputError("Tuning PGD's step needs photos besides those attacked.")
    plans, tunings = [], []
    for subject in subjects:
        tuning = (
            attacking.tuning_job(bench, work, subject, target.spare, settings.seed)
            if settings.step == "tune"
            else None
        )
        common: dict[str, Any] = {"save": settings.save_examples, "variant": functions}
        jobs = attacking.attack_jobs(
            bench,
            work,
            subject,
            target.photos,
            recipe,
            tuning=tuning,
            oracle=oracle,
            **common,
        )
        if targets:
            aimed = recipe.toward(targets, save=settings.save_examples)
            jobs += attacking.attack_jobs(
                bench, work, subject, target.photos, aimed, purpose="Targets", **common
            )
        plans.append(jobs)
        tunings.append(tuning)
    every = [job for jobs in plans for job in jobs]
    default_plans = plans
    if settings.gates_robustness and not gate.is_default_attack(summary["settings"]):
        default = attacking.recipe_of(
            settings.model_copy(update=gate.DEFAULT_ATTACK | {"compare_pgd": False, "eight_bit": True})
        )
        default_plans = [
            attacking.attack_jobs(bench, work, subject, target.photos, default, purpose="Gate")
            for subject in subjects
        ]
    # Each resolution's jobs stay together, so that its network is made ready once.
    ordered = [job for own, others in zip(plans, default_plans, strict=True) for job in (*own, *others)]
    failures = execute([*filter(None, tunings), *ordered], pool, strict=True)

    rows = results.stacked([results.gather(jobs) for jobs in plans])
    rows = results.publish_examples(folder, subjects, every, rows)
    if default_plans is not plans and not failures:
        rows = _with_default(rows, [job for jobs in default_plans for job in jobs])
    skipped = {name: why for job in every if job.done for name, why in job.notes["skipped"].items()}
    networks = [
        attacking.diagnostics(subject, jobs)
        | ({"pgd_step": tuning.notes["step"]} if tuning and tuning.done else {})
        for subject, jobs, tuning in zip(subjects, plans, tunings, strict=True)
    ]
    summary |= {
        "data": target.describe(skipped),
        "targets": targets,
        "networks": networks,
        "failures": failures,
    }
    tables = {
        "samples": rows,
        "gallery": results.stacked([results.gather(jobs, "gallery") for jobs in plans]),
        "photos": pd.DataFrame({"file": photo.name, "digest": photo.digest} for photo in target.photos),
    }
    run = write_run(folder, "measure", summary, tables)
    if not settings.gated:
        return run
    blind = loose(map(attacking.diagnostics, subjects, default_plans))
    return replace(
        run, summary=run.summary | {"gate": plain(gate.judge(run, settings, baseline, loose=blind))}
    )


def _with_default(rows: pd.DataFrame, jobs: list[Job]) -> pd.DataFrame:
    """Add the MSE that the default attack found, which is what a gate judges."""
    keys = ["file", "resolution"]
    found = results.gather(jobs).drop_duplicates(keys).set_index(keys)["mse"]
    default = pd.Series(found.reindex(pd.MultiIndex.from_frame(rows[keys])).to_numpy(), rows.index)
    return rows.assign(mse_default=default.where(rows["target"].isna()))


def _function(name: str) -> Callable[..., Any]:
    loaded = Lazy(lambda: load_function(name))
    assert loaded.value  # a mistake in the file shows before any job
    return lambda *arguments, **options: loaded.value(*arguments, **options)


def _denoiser(work: Path, settings: MeasureSettings, target: Target) -> tuple[Path, dict[str, Any]]:
    photos = (target.spare + target.photos)[:DENOISER_IMAGES]
    preprocessing = target.preprocessing(target.resolutions[-1])
    if min(preprocessing.size) > DENOISER_SIDE:
        preprocessing = replace(preprocessing, size=(DENOISER_SIDE, DENOISER_SIDE))

    def examples(part: slice) -> Examples:
        pixels = as_levels(read_all(photos[part] or photos, preprocessing)[0])
        return Examples(pixels.__getitem__, np.zeros(len(pixels), int), target.device)

    if target.attacker(target.resolutions[-1]).probe.shape[1] == 1 and not settings.denoiser.weights:
        raise InputError("A model for gray images needs the weights of a gray DnCNN: pass --denoiser.")
    cut = max(1, len(photos) // 10)
    job = denoising.denoiser_job(
        work,
        settings.denoiser,
        ([photo.digest for photo in photos], repr(preprocessing)),
        lambda: examples(slice(cut, None)),
        lambda: examples(slice(cut)),
        target.device,
        settings.seed,
    )
    if failure := execute([job], strict=True):
        raise RuntimeError(f"The denoiser failed: {failure[job.name]}")
    return job.folder / denoising.FILE, job.notes
