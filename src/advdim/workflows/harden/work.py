"""`advdim harden`: train copies of the model, judge them on held-out photos, and write the run."""

from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from advdim import devices
from advdim.attacks.constraints.feasible import Constraints
from advdim.jobs import attacking, results
from advdim.jobs.certifying import certify_jobs
from advdim.jobs.execution import execute
from advdim.jobs.job import Job
from advdim.jobs.rows import AttackSet
from advdim.jobs.tally import tallied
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
JUDGED_BY = {"method": AttackSet.method, "effort": AttackSet.effort}

type Judging = dict[str, list[tuple[Subject, list[Job]]]]  # each model's jobs, by the table that they fill


def harden_into(claim: Claim, settings: HardenSettings, target: Target, images: Any) -> Run:
    split = split_photos(target, claim.scratch / "pixels")
    original = replace(target.subject(target.resolutions[0]), regime="original")
    trainer = Trainer(settings, target, split, recipe_of(target, images))
    stages = trainer.jobs(claim.work, original.key)
    budgets = [getattr(plan.threat, "eps", settings.budget) for plan in trainer.plans]
    judging = partial(_judging, claim.work, trainer, original, stages, budgets)
    with tallied(_jobs(judging(len(stages) - 1))) as tally:
        if failures := execute(stages, strict=True, tally=tally):
            raise RuntimeError(f"Training failed: {next(iter(failures.values()))}")
        kept, summary = _choice(settings.max_drop, stages)
        groups = judging(kept)
        summary["failures"] = execute(_jobs(groups), tally=tally)

    summary |= _published(claim.draft, stages, budgets, kept, qualified="gate" not in summary)
    for stage, regime in zip(summary["stages"], _regimes(budgets, kept), strict=True):
        stage["regime"] = regime
    if settings.smoothing:
        summary["smoothing"] = asdict(settings.smoothing)
    else:
        summary["networks"] = [attacking.diagnostics(*one) for own in groups.values() for one in own]
    tables = {
        name: results.stacked([results.gather(jobs) for _, jobs in own]) for name, own in groups.items()
    }

    chosen = {key: stages[-1].notes[key] for key in ("epochs", "learning_rate")}
    chosen |= {"draws": settings.smoothing.draws} if settings.smoothing else {"stages": len(stages)}
    summary |= {
        "settings": settings.model_dump() | JUDGED_BY | chosen | {"limit": settings.limit or TESTED},
        "device": devices.describe(target.device),
        "data": replace(target, photos=split.photos, split=None).describe(split.skipped),
        "split": Counter(photo.split for photo in split.photos),
        "split_given": any(photo.split for photo in target.photos),
        "budget": budgets[kept],
        "training": stages[kept].notes,
        "folder": str(claim.folder),
        "stands_alone": stages[0].notes["file"].endswith(".pt2") or bool(target.model.architecture),
    }
    return write_run(claim.draft, "harden", summary, tables | {"split": results.split_table(split.photos)})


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


def _regimes(budgets: list[float], kept: int) -> list[str]:
    return [
        HARDENED if place == kept else f"{HARDENED} at {show_budget(eps)}"
        for place, eps in enumerate(budgets)
    ]


def _judging(
    work: Path, trainer: Trainer, original: Subject, stages: list[Job], budgets: list[float], kept: int
) -> Judging:
    """The original and the `kept` stage get their least distances. The others are asked about the budgets."""
    settings, bench = trainer.settings, Workbench()
    tested = trainer.split.part("test", settings.limit or TESTED, settings.seed)
    others = [
        replace(original, regime=regime, key=job.key, load=partial(trainer.model_of, job), needs=(job,))
        for regime, job in zip(_regimes(budgets, kept), stages, strict=True)
    ]
    pair = original, others.pop(kept)
    if smoothing := settings.smoothing:
        certify = partial(certify_jobs, bench, work, attack=False)
        return {"certificates": [(one, certify(one, tested, smoothing, settings.seed)) for one in pair]}
    attack = partial(attacking.attack_jobs, bench, work)
    recipe = AttackSet(constraints=Constraints(settings.norm), seed=settings.seed, budgets=tuple(budgets))
    return {
        "samples": [(one, attack(one, tested, recipe)) for one in pair],
        "trade": [(one, attack(one, tested, recipe.at_budgets())) for one in others],
    }


def _jobs(judging: Judging) -> list[Job]:
    return [job for own in judging.values() for _, jobs in own for job in jobs]
