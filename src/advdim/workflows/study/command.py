"""`advdim.run_study`, its dry run and the demo."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from advdim.errors import InputError
from advdim.report.build import write_report
from advdim.runs.folder import claimed
from advdim.runs.run import WORK, Run
from advdim.startup import loading_libraries
from advdim.workflows.arguments import from_memory, name_of_images
from advdim.workflows.place import photo_paths, run_folder
from advdim.workflows.study.settings import Objects, StudySettings, study_settings, with_names

PATTERNS = "synthetic-patterns-"  # begins the name of the folder of the demo's images
DEMO_PER_CLASS = 240  # leaves 48 test images, and the interval of an MSE90 needs 36 that are right
DEMO: dict[str, Any] = {"resolutions": [64, 96, 128], "epochs": 3, "synthetic": True}


def run_study(source: Any, **options: Any) -> Run:
    """Train and attack networks at each resolution. `source` is the images, or a TOML file of settings.

    Beside names, `backbones` may hold functions of the number of classes, and `regimes` may hold defenses.
    """
    options, objects = with_names(options)
    settings = study_settings(name_of_images(source), options)
    folder = _folder_of(source, settings)

    with loading_libraries():
        from advdim.data.ladder import build_ladder
        from advdim.jobs.cluster import pool_for
        from advdim.workflows.record import record_of
        from advdim.workflows.study import work as study
        from advdim.workflows.study.plan import Plan

    with from_memory(source, settings) as given:
        settings, device, collection, resolutions, code = study.checked(settings, given, objects)
        own = {key: _an_object(getattr(settings, key), objects) for key in ("backbones", "regimes")}
        record = record_of(settings, device, images=source, **own)
        with (
            claimed(folder, "study", photo_paths(collection)) as claim,
            pool_for(settings, device, claim.work, []) as pool,
        ):
            ladder = build_ladder(
                collection, resolutions, claim.work / "ladder", fit=settings.fit, seed=settings.seed
            )
            plan = Plan(settings, ladder, claim.work, device, code)
            return claim.publish(write_report(record.added_to(study.study_into(claim.draft, plan, pool))))


def _folder_of(source: Any, settings: StudySettings) -> Path:
    return run_folder("study", settings.out, re.sub(r"(?i)\.toml$", "", name_of_images(source)))


def _an_object(names: list[str], objects: Objects) -> Any:
    return next((objects[name] for name in names if name in objects), None)


def plan_study(source: Any, **options: Any) -> pd.DataFrame:
    """The jobs that `run_study` would run, with an estimate of their seconds. Nothing is written."""
    options, objects = with_names(options)
    settings = study_settings(name_of_images(source), options)
    work = _folder_of(source, settings) / WORK
    if settings.download and not any(Path(settings.images).glob("*/images")):
        raise InputError("A dry run downloads nothing, and cannot count photos that are not there yet.")
    settings = settings.model_copy(update={"download": False})

    with loading_libraries():
        from advdim.data.ladder import foreseen_ladder
        from advdim.workflows.study import work as study
        from advdim.workflows.study.estimate import estimate
        from advdim.workflows.study.plan import Plan

    with from_memory(source, settings) as given:
        settings, device, collection, resolutions, code = study.checked(settings, given, objects)
    ladder = foreseen_ladder(collection, resolutions, work / "ladder", fit=settings.fit, seed=settings.seed)
    return estimate(study.all_jobs(plan := Plan(settings, ladder, work, device, code)), plan)


def run_demo(out: str | None = None, **options: Any) -> Run:
    """A study of synthetic patterns that the package renders itself."""
    folder = run_folder("study", out or "runs/demo")
    return run_study(_demo_images(), **{"out": folder} | DEMO | options)


def restore_demo_images(images: Any) -> Any:
    """A demo's images lie in the cache, which may have been emptied since, or be another machine's."""
    gone = isinstance(images, str) and Path(images).name.startswith(PATTERNS) and not Path(images).exists()
    return _demo_images() if gone else images


def _demo_images() -> Path:
    from advdim import storage
    from advdim.data import synthetic

    images = storage.cache_folder() / f"{PATTERNS}{storage.digest_of(Path(synthetic.__file__))[:8]}"
    synthetic.render_set(images, per_class=DEMO_PER_CLASS, seed=0)
    return images
