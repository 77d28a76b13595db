"""`advdim.run_study`, its dry run and the demo."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from advdim.errors import InputError
from advdim.progress import say
from advdim.report.build import write_report
from advdim.runs.folder import claimed
from advdim.runs.run import WORK, Run
from advdim.startup import loading_libraries
from advdim.workflows.arguments import from_memory, name_of_images
from advdim.workflows.place import photo_paths, run_folder
from advdim.workflows.study.settings import Objects, StudySettings, study_settings, with_names

PATTERNS = "synthetic-patterns-"  # begins the name of the folder of the demo's images
DEMO_PER_CLASS = 200  # leaves 60 test images, and the interval of an MSE90 needs 36 that are right
DEMO: dict[str, Any] = {
    "backbones": ["smallnet"],
    "resolutions": [16, 32, 64],
    "epochs": 12,
    "targets": "all",
    "eight_bit": True,
    "synthetic": True,
}


def run_study(source: Any, **options: Any) -> Run:
    """Train and attack networks at each resolution. `source` is the images, or a TOML file of settings.

    Beside names, `backbones` may hold functions of the number of classes, and `regimes` may hold defenses.
    """
    options, objects = with_names(options)
    settings = study_settings(name_of_images(source), options)
    folder = _folder_of(source, settings)

    with loading_libraries():
        from advdim import devices
        from advdim.data.ladder import build_ladder
        from advdim.jobs.cluster import pool_for
        from advdim.jobs.tally import tallied
        from advdim.workflows.record import record_of
        from advdim.workflows.study import work as study
        from advdim.workflows.study.plan import Plan

    device = devices.resolve(settings.device)
    with from_memory(source, settings) as given:
        settings, collection, resolutions, code = study.checked(settings, given, objects, device)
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
            for warning in study.too_small(plan):
                say(warning)
            with tallied(study.all_jobs(plan)) as tally:
                run = study.study_into(claim.draft, plan, pool, tally)
            return claim.publish(write_report(record.added_to(run)))


def _folder_of(source: Any, settings: StudySettings) -> Path:
    return run_folder("study", settings.out, re.sub(r"(?i)\.toml$", "", name_of_images(source)))


def _an_object(names: list[str], objects: Objects) -> Any:
    return next((objects[name] for name in names if name in objects), None)


def plan_study(source: Any, **options: Any) -> pd.DataFrame:
    """The jobs that `run_study` would run, with estimates of their time, memory and disk. Nothing is written.

    `device="cuda"` plans for a GPU, even on a machine that has none.
    """
    options, objects = with_names(options)
    settings = study_settings(name_of_images(source), options)
    work = _folder_of(source, settings) / WORK
    if settings.download and not any(Path(settings.images).glob("*/images")):
        raise InputError("A dry run downloads nothing, and cannot count photos that are not there yet.")
    settings = settings.model_copy(update={"download": False})

    with loading_libraries():
        from advdim.data.ladder import foreseen_ladder
        from advdim.workflows.study import work as study
        from advdim.workflows.study.estimate import estimate, planned_device
        from advdim.workflows.study.plan import Plan

    device, at_hand = planned_device(settings.device)
    with from_memory(source, settings) as given:
        settings, collection, resolutions, code = study.checked(settings, given, objects, at_hand)
    ladder = foreseen_ladder(collection, resolutions, work / "ladder", fit=settings.fit, seed=settings.seed)
    plan = Plan(settings, ladder, work, device, code)
    for warning in study.too_small(plan):
        say(warning)
    return estimate(study.all_jobs(plan), plan, at_hand)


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
