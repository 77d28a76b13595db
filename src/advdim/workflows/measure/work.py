"""`advdim measure`: attack each of a user's models at each resolution."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from advdim import devices
from advdim.analysis.loose import is_loose
from advdim.attacks.algorithms.registry import Method
from advdim.data.pixels import as_unit
from advdim.errors import InputError
from advdim.jobs import attacking, results
from advdim.jobs.execution import Pool, execute
from advdim.jobs.job import Lazy, forget_results
from advdim.jobs.thumbnails import thumbnails
from advdim.jobs.workbench import Workbench
from advdim.models.loading import load_function
from advdim.runs import gate
from advdim.runs.run import Run, plain, write_run
from advdim.settings.common import METHODS
from advdim.workflows.measure.defense import defended
from advdim.workflows.measure.plan import Measurement, jobs_for
from advdim.workflows.measure.settings import MeasureSettings
from advdim.workflows.target.target import Target

NO_USABLE_GRADIENT = {"no_gradient", "misleading", "masked"}  # the findings that --allow-black-box accepts
DIGESTED = 8  # photos: enough to hold some that are not square, where a crop differs from a squash


def measure_into(
    folder: Path,
    work: Path,
    models: list[Target],
    oracle: Callable[..., Any] | None,
    method: Method | None,
    pool: Pool,
    baseline: Run | None,
) -> Run:
    settings = _settings(models[0])  # the models differ only in how they are loaded and fed
    oracle = oracle or (_function(settings.oracle) if settings.oracle else None)
    if oracle and any(model.class_names != models[0].class_names for model in models):
        raise InputError(
            "The labelling function gives one index for a class, and the models' classes differ."
        )
    if not method and settings.method not in METHODS:
        method = _function(settings.method)

    bench, about, plans = Workbench(), {}, dict[str, list[Measurement]]()
    for bare in models:
        model, notes = defended(work, settings, bare)
        targets = attacking.choose_targets(settings.targets, len(model.class_names), settings.seed)
        about[model.name] = model, notes | {"settings": _settings(model).model_dump(), "targets": targets}
        plans[model.name] = [
            jobs_for(bench, work, settings, model, r, targets, oracle, method) for r in model.resolutions
        ]
    networks = [network for own in plans.values() for network in own]
    # A user's code can depend on anything.
    coded = [model.name for model in models if oracle or callable(method) or not model.source]
    if len(coded) == len(models):
        forget_results(work)
    for job in (job for name in coded for network in plans[name] for job in network.jobs):
        job.reset()
    failures = execute([job for network in networks for job in network.jobs], pool, strict=True)

    accounts = {
        name: notes | {"data": model.describe(_skipped(plans[name])) | {"inputs": _inputs(model)}}
        for name, (model, notes) in about.items()
    }
    summary = accounts[models[0].name] | {
        "device": devices.describe(models[0].device),
        "networks": [_diagnostics(network, settings) for network in networks],
        "failures": failures,
    }
    if settings.smoothing:
        summary["smoothing"] = asdict(settings.smoothing)
    if len(models) > 1 or models[0].name != settings.model:
        summary["models"] = accounts
    run = write_run(folder, "measure", summary, _tables(folder, models, networks))
    if not settings.gated:
        return run
    blind = {network.subject.model for network in networks if _is_blind(network, settings)}
    verdict = gate.judge(run, settings, baseline, blind=blind)
    return replace(run, summary=run.summary | {"gate": plain(verdict)})


def _settings(model: Target) -> MeasureSettings:
    """A gate always searches the 8-bit images too, which finds the smaller example now and then."""
    settings = model.settings
    assert isinstance(settings, MeasureSettings)
    norms = gate.judged_norms(settings, settings.norm).values()
    judged = any(gate.is_default_attack(settings.model_dump(), norm) for norm in norms)
    return settings.model_copy(update={"eight_bit": True}) if judged else settings


def _inputs(model: Target) -> dict[int, str]:
    """At each resolution, a digest of the pixels that the model is given for a few of the photos."""
    some = sorted(model.photos, key=lambda photo: photo.digest)[:DIGESTED]
    return {
        r: hashlib.sha256(as_unit(model.read(some, r).pixels).tobytes()).hexdigest()
        for r in model.resolutions
    }


def _skipped(networks: list[Measurement]) -> dict[str, str]:
    return results.skipped_by(job for network in networks for job in network.attacks)


def _is_blind(network: Measurement, settings: MeasureSettings) -> bool:
    """Whether an attack that the gate reads had no usable gradient."""
    jobs = [job for column in gate.judged_norms(settings, settings.norm) for job in network.judged[column]]
    return not NO_USABLE_GRADIENT.isdisjoint(attacking.diagnostics(network.subject, jobs)["findings"])


def _diagnostics(network: Measurement, settings: MeasureSettings) -> dict[str, Any]:
    step = {"pgd_step": network.tuning.notes["step"]} if network.tuning and network.tuning.done else {}
    entry = attacking.diagnostics(network.subject, network.attacks) | step
    default = network.judged.get("distance", network.attacks)
    if default is not network.attacks:
        entry["challenged"] = list(settings.eps or ()) if all(job.done for job in default) else []
    return entry


def _tables(folder: Path, models: list[Target], networks: list[Measurement]) -> dict[str, pd.DataFrame]:
    subjects, attacks = [n.subject for n in networks], [job for n in networks for job in n.attacks]
    digests = {photo.name: photo.digest for model in models for photo in model.photos}
    rows = results.stacked(list(map(_rows, networks)))
    return {
        "samples": results.publish_examples(folder, subjects, attacks, rows),
        "thumbnails": thumbnails(subjects, models[0].photos, rows, _settings(models[0]).norm),
        "gallery": results.stacked([results.gather(network.attacks, "gallery") for network in networks]),
        "certificates": results.stacked([results.gather(network.certificates) for network in networks]),
        "photos": pd.DataFrame(list(digests.items()), columns=["file", "digest"]),
    }


def _rows(network: Measurement) -> pd.DataFrame:
    """With what the default attack found, where it ran beside another."""
    rows = results.gather(network.attacks)
    for column, jobs in network.judged.items():
        if jobs is not network.attacks and len(rows) and len(found := results.gather(jobs)):
            default = rows["file"].map(found.drop_duplicates("file").set_index("file")[column])
            rows[f"{column}_default"] = default.where(rows["target"].isna())
            rows[f"{column}_default_loose"] = rows["target"].isna() & is_loose(found)
    return rows


def _function(name: str) -> Callable[..., Any]:
    loaded = Lazy(lambda: load_function(name))
    assert loaded.value  # a mistake in the file shows before any job
    return lambda *arguments, **options: loaded.value(*arguments, **options)
