"""The jobs that measure one model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from advdim.attacks.algorithms.registry import Method
from advdim.errors import InputError
from advdim.jobs import attacking
from advdim.jobs.certifying import certify_jobs
from advdim.jobs.job import Job
from advdim.jobs.workbench import Subject, Workbench
from advdim.runs import gate
from advdim.workflows.measure.settings import MeasureSettings
from advdim.workflows.target.target import Target


@dataclass(frozen=True)
class Measurement:
    """All that is done to one model at one resolution."""

    subject: Subject
    tuning: Job | None
    attacks: list[Job]  # with the user's method
    judged: dict[str, list[Job]]  # the default attack, by the column that it fills. It may be `attacks`
    certificates: list[Job]

    @property
    def jobs(self) -> list[Job]:
        """They stay together, so that the network is made ready once."""
        judged = (job for jobs in self.judged.values() for job in jobs)
        return [*filter(None, [self.tuning]), *self.attacks, *judged, *self.certificates]


def jobs_for(
    bench: Workbench,
    work: Path,
    settings: MeasureSettings,
    target: Target,
    resolution: int,
    targets: list[int],
    oracle: Callable[..., Any] | None,
    method: Method | None,
) -> Measurement:
    subject, tuning, budgets = target.subject(resolution, settings.defense), None, tuple(settings.eps or ())
    if settings.step == "tune":
        if not target.spare:
            raise InputError("Tuning PGD's step needs photos besides those attacked.")
        tuning = attacking.tuning_job(bench, work, subject, target.spare, settings.seed)
    given = bench, work, subject, target.photos
    common: dict[str, Any] = {"save": settings.save_examples, "variant": bool(oracle) or callable(method)}
    recipe = attacking.recipe_of(settings, method, budgets=budgets)
    attacks = attacking.attack_jobs(*given, recipe, tuning=tuning, oracle=oracle, **common)
    if targets:
        aimed = recipe.toward(targets, save=settings.save_examples)
        attacks += attacking.attack_jobs(*given, aimed, purpose="Targets", **common)

    def by_default(norm: str) -> list[Job]:
        if gate.is_default_attack(settings.model_dump(), norm):
            return attacks
        default = settings.model_copy(update=gate.DEFAULT_ATTACK | {"norm": norm})
        if settings.effort == "thorough":  # or nothing that the user can ask for would tighten a loose figure
            default = default.model_copy(update={"effort": "thorough"})
        recipe = attacking.recipe_of(default, budgets=budgets if norm == settings.norm else ())
        return attacking.attack_jobs(*given, recipe, purpose=f"Default attack in {norm}")

    norms = gate.judged_norms(settings, settings.norm)
    if budgets and settings.method != "auto":  # only the default attack challenges a robust accuracy
        norms["distance"] = settings.norm
    judged = {column: by_default(norm) for column, norm in norms.items()}
    certificates = certify_jobs(*given, settings.smoothing, settings.seed) if settings.smoothing else []
    return Measurement(subject, tuning, attacks, judged, certificates)
