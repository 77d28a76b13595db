"""`advdim measure`: attack a user's model at each resolution."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from advdim import devices
from advdim.analysis.curves import network_table
from advdim.attacks.attacker import Method
from advdim.attacks.findings import loose
from advdim.errors import InputError
from advdim.models.loading import load_function
from advdim.study import attacking, denoising, results
from advdim.study.execution import Pool, execute
from advdim.study.jobs import Lazy
from advdim.study.run import Run, write_run
from advdim.study.settings import METHODS, MeasureSettings
from advdim.study.target import Target
from advdim.training.examples import Examples

DENOISER_IMAGES = 256


def measure_into(
    folder: Path,
    work: Path,
    settings: MeasureSettings,
    target: Target,
    oracle: Callable[..., Any] | None,
    method: Method | None,
    pool: Pool,
) -> Run:
    summary: dict[str, Any] = {"settings": settings.model_dump(), "device": devices.describe(target.device)}
    if settings.defense == "jpeg":
        target = target.defended("jpeg", quality=settings.jpeg_quality)
    elif settings.defense == "denoise":
        weights, summary["denoiser"] = _denoiser(work, settings, target)
        target = target.defended("denoise", denoiser=weights)

    oracle = oracle or (_function(settings.oracle) if settings.oracle else None)
    if not method and settings.method not in METHODS:
        method = _function(settings.method)
    # A function can depend on anything, so its results are never reused.
    variant = uuid.uuid4().hex if oracle or callable(method) else None
    targets = attacking.choose_targets(settings.targets, len(target.class_names), settings.seed)
    recipe, bench = attacking.recipe_of(settings, method), attacking.Workbench()
    subjects = [target.subject(r, settings.defense or "standard") for r in target.resolutions]
    if settings.step == "tune" and not target.spare:
        raise InputError("Tuning PGD's step needs photos besides those attacked.")
    plans, tunings = [], []
    for subject in subjects:
        tuning = (
            attacking.tuning_job(bench, work, subject, target.spare, settings.seed)
            if settings.step == "tune"
            else None
        )
        common: dict[str, Any] = {"save": settings.save_examples, "variant": variant}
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
    failures = execute([*filter(None, tunings), *every], pool, strict=True)

    rows = results.stacked([results.gather(jobs) for jobs in plans])
    rows = results.publish_examples(folder, subjects, every, rows)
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
    if settings.fail_under:
        summary["gate"] = _gate(
            rows, settings.fail_under, bool(failures), settings.method == "auto" and loose(networks)
        )
    gallery = results.stacked([results.gather(jobs, "gallery") for jobs in plans])
    return write_run(folder, "measure", summary, {"samples": rows, "gallery": gallery})


def _function(name: str) -> Callable[..., Any]:
    loaded = Lazy(lambda: load_function(name))
    assert loaded.value  # a mistake in the file shows before any job
    return lambda *arguments, **options: loaded.value(*arguments, **options)


def _gate(rows: Any, least: float, incomplete: bool, blind: bool) -> dict[str, Any]:
    """An attack that fails proves nothing, so only a measured MSE90 can pass."""
    verdict = {"fail_under": least, "passed": False}
    if incomplete:
        return verdict | {"reason": "some jobs failed"}
    for row in network_table(rows).to_dict("records"):
        where = f"at {row['resolution']} px"
        if not np.isfinite(row["mse90"]):
            return verdict | {
                "reason": f"MSE90 could not be measured {where}, which is no proof of robustness"
            }
        if row["mse90"] < least:
            return verdict | {"reason": f"MSE90 is {row['mse90']:.2e} {where}, under {least:.2e}"}
    if blind:
        return verdict | {
            "reason": "the model gives no gradient, so only a black-box method that you choose can pass it"
        }
    return verdict | {"passed": True, "reason": f"MSE90 is at least {least:.2e} at every resolution"}


def _denoiser(work: Path, settings: MeasureSettings, target: Target) -> tuple[Path, dict[str, Any]]:
    photos = (target.spare + target.photos)[:DENOISER_IMAGES]
    resolution = min(target.resolutions[-1], 256)

    def examples(part: slice) -> Examples:
        pixels = target.read(photos[part] or photos, resolution)[0]
        return Examples(pixels.__getitem__, np.zeros(len(pixels), int), target.device)

    if target.model.channels == 1 and not settings.denoiser.weights:
        raise InputError("A model for gray images needs the weights of a gray DnCNN: pass --denoiser.")
    cut = max(1, len(photos) // 10)
    job = denoising.denoiser_job(
        work,
        settings.denoiser,
        ([photo.digest for photo in photos], resolution, settings.fit),
        lambda: examples(slice(cut, None)),
        lambda: examples(slice(cut)),
        target.device,
        settings.seed,
    )
    if failure := execute([job], strict=True):
        raise RuntimeError(f"The denoiser failed: {failure[job.name]}")
    return job.folder / denoising.FILE, job.notes
