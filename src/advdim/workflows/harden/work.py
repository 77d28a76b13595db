"""`advdim harden`: train copies of the model, judge them on held-out photos, and write the run."""

from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from advdim import devices
from advdim.jobs import attacking, results
from advdim.jobs.certifying import certify_jobs
from advdim.jobs.execution import execute
from advdim.jobs.job import Job
from advdim.jobs.workbench import Subject, Workbench
from advdim.models.origin import NETWORKS
from advdim.runs.folder import Claim
from advdim.runs.run import Run, replace_outputs, write_run
from advdim.settings.typed import show_budget
from advdim.training.trade import most_robust_within, none_within
from advdim.workflows.harden.photos import split_photos
from advdim.workflows.harden.settings import HardenSettings
from advdim.workflows.harden.training import HARDENED, Trainer, recipe_of
from advdim.workflows.target.target import Target

TESTED = 500  # photos, unless a limit is given: an interval of at most 4.5 points either way

type Judged = tuple[dict[str, Any], dict[str, pd.DataFrame]]  # a part of the summary, and tables


def harden_into(claim: Claim, settings: HardenSettings, target: Target, images: Any) -> Run:
    split = split_photos(target, claim.scratch / "pixels")
    original = replace(target.subject(target.resolutions[0]), regime="original")
    trainer = Trainer(settings, target, split, recipe_of(target, images))
    stages = trainer.jobs(claim.work, original.key)
    if failures := execute(stages, strict=True):
        raise RuntimeError(f"Training failed: {next(iter(failures.values()))}")

    budgets = [getattr(plan.threat, "eps", settings.budget) for plan in trainer.plans]
    kept, summary = _choice(settings.max_drop, stages)
    summary |= _published(claim.draft, stages, budgets, kept, qualified="gate" not in summary)
    regimes = [f"{HARDENED} at {show_budget(eps)}" for eps in budgets]
    regimes[kept] = HARDENED
    hardened = [
        replace(original, regime=regime, key=job.key, load=partial(trainer.model_of, job), needs=(job,))
        for regime, job in zip(regimes, stages, strict=True)
    ]
    for stage, regime in zip(summary["stages"], regimes, strict=True):
        stage["regime"] = regime
    pair = original, hardened.pop(kept)
    if settings.smoothing:
        judged, tables = _certified(claim.work, trainer, pair)
    else:
        judged, tables = _attacked(claim.work, trainer, pair, hardened, budgets)

    chosen = {key: stages[-1].notes[key] for key in ("epochs", "learning_rate")}
    chosen |= {"draws": settings.smoothing.draws} if settings.smoothing else {"stages": len(stages)}
    summary |= judged | {
        "settings": settings.model_dump() | chosen | {"limit": settings.limit or TESTED},
        "device": devices.describe(target.device),
        "data": replace(target, photos=split.photos, split=None).describe(split.skipped),
        "split": Counter(photo.split for photo in split.photos),
        "split_given": any(photo.split for photo in target.photos),
        "budget": budgets[kept],
        "training": stages[kept].notes,
        "folder": str(claim.folder),
        "stands_alone": stages[0].notes["file"].endswith(".pt2") or bool(target.model.architecture),
    }
    photos = ({"file": p.name, "label": p.label, "split": p.split, "digest": p.digest} for p in split.photos)
    return write_run(claim.draft, "harden", summary, tables | {"split": pd.DataFrame(photos)})


def _choice(max_drop: float | None, stages: list[Job]) -> tuple[int, dict[str, Any]]:
    """The stage to set beside the original. If none may be kept, that is the mildest, and the run fails."""
    if max_drop is None:
        return len(stages) - 1, {}
    scores = stages[0].notes["original"], [job.notes["validation"] for job in stages]
    if (kept := most_robust_within(max_drop, *scores)) is not None:
        return kept, {}
    return 0, {"gate": {"passed": False, "reason": none_within(max_drop, *scores), "conditions": []}}


def _published(
    draft: Path, stages: list[Job], budgets: list[float], kept: int, *, qualified: bool
) -> dict[str, Any]:
    """The model that is kept is called hardened. Each other one has its budget in its name."""
    entries, files = [], []
    for place, (job, eps) in enumerate(zip(stages, budgets, strict=True)):
        file = job.folder / job.notes["file"]
        ending = "" if qualified and place == kept else "-at-" + show_budget(eps).replace("/", "-")
        name = f"{NETWORKS}/{file.stem}{ending}{file.suffix}"
        files.append(results.publish(file, draft / name))
        entries.append(job.notes | {"eps": eps, "file": name})
    replace_outputs(draft, NETWORKS, files)
    return {"stages": entries, "hardened": entries[kept]["file"] if qualified else None}


def _attacked(
    work: Path, trainer: Trainer, pair: tuple[Subject, Subject], others: list[Subject], budgets: list[float]
) -> Judged:
    """The `pair` get their least distances. The `others` are asked about the budgets alone."""
    settings = trainer.settings
    tested = trainer.split.part("test", settings.limit or TESTED, settings.seed)
    recipe = attacking.recipe_of(settings, budgets=budgets)
    jobs_of = partial(attacking.attack_jobs, Workbench(), work)
    whole = [jobs_of(subject, tested, recipe) for subject in pair]
    brief = [jobs_of(subject, tested, recipe.at_budgets()) for subject in others]
    failures = execute([job for jobs in whole + brief for job in jobs])
    networks = list(map(attacking.diagnostics, [*pair, *others], whole + brief))
    tables = {
        name: results.stacked(list(map(results.gather, groups)))
        for name, groups in (("samples", whole), ("trade", brief))
    }
    return {"networks": networks, "failures": failures}, tables


def _certified(work: Path, trainer: Trainer, pair: tuple[Subject, Subject]) -> Judged:
    settings, bench = trainer.settings, Workbench()
    smoothing, seed = settings.smoothing, settings.seed
    assert smoothing
    tested = trainer.split.part("test", settings.limit or TESTED, seed)
    groups = [certify_jobs(bench, work, subject, tested, smoothing, seed, attack=False) for subject in pair]
    failures = execute([job for jobs in groups for job in jobs])
    rows = results.stacked(list(map(results.gather, groups)))
    return {"smoothing": asdict(smoothing), "failures": failures}, {"certificates": rows}
