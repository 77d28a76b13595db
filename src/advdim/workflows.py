"""Each command as a function: check the input, do the work in a run folder, and write the report.

Their options are those of the command line, with underscores.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from advdim.errors import InputError
from advdim.report.build import write_report
from advdim.report.comparison import compare_runs
from advdim.study import settings as schema
from advdim.study.arguments import from_memory, name_of_images, named
from advdim.study.folder import check_free, claimed, folder_for
from advdim.study.gate import open_baseline
from advdim.study.jobs import forget_results
from advdim.study.run import WORK, Run, open_run, write_run
from advdim.study.verdict import withdraw

# PyTorch is imported inside the functions that need it, so that rebuilding a report does not wait for it.
if TYPE_CHECKING:
    from advdim.data.collection import Collection

logger = logging.getLogger(__name__)


def _folder(kind: str, out: str | None, *names: str) -> Path:
    folder = folder_for(kind, out, *names)
    check_free(folder, kind)
    logger.info("The %s run goes to %s", kind, folder)
    return folder


def _inputs(collection: "Collection") -> Iterator[Path]:
    return (photo.path for photo in collection.photos)


def measure(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    oracle: str | Callable[..., Any] | None = None,
    **options: Any,
) -> Run:
    """Attack `model`, a name or an object, on `images` at each resolution.

    `images` is a path, a tensor, an array, a list, a Dataset, a DataLoader or the result of `load_images`.
    `labels` are for those that bring none. `transform` may be a function from a PIL image to pixels in [0,1].
    `oracle` is a labelling function from images to classes, which the error-region risk needs.
    `method` may be whatever `advdim.attack` takes.
    """
    if out := options.get("out"):  # first of all, since even the arguments may be bad
        withdraw(Path(out).expanduser())
    function = oracle if callable(oracle) else None
    method = None if isinstance(options.get("method"), str) else options.pop("method", None)
    options |= {"method": schema.OUTSIDE} if method else {}
    model, transform, options = named(model, images, options | {"oracle": None if function else oracle})
    names = [str(options.get(key) or "") for key in ("model", "weights", "images")]
    folder = _folder("measure", out, *names)
    if not out:
        withdraw(folder)
    settings = schema.validated(schema.MeasureSettings, options)
    baseline = open_baseline(settings, folder)

    from advdim.study.cluster import pool_for
    from advdim.study.measure import measure_into
    from advdim.study.preparing import prepared

    with (
        prepared(settings, model, images, labels, transform, spare=48 * (settings.step == "tune")) as target,
        claimed(folder, "measure", _inputs(target.collection)) as claim,
        pool_for(settings, target.device, claim.work, [target.photos[0].path]) as pool,
    ):
        run = measure_into(claim.draft, claim.work, settings, target, function, method, pool, baseline)
        return claim.publish(write_report(run))


def run_study(source: Any, **options: Any) -> Run:
    """Train and attack networks at each resolution. `source` is the images, or a TOML file of settings."""
    settings = schema.study_settings(name_of_images(source), options)
    folder = _folder("study", settings.out, name_of_images(source).removesuffix(".toml"))

    from advdim.data.ladder import build_ladder
    from advdim.study import study
    from advdim.study.cluster import pool_for
    from advdim.study.plan import Plan

    with from_memory(source, settings) as given:
        settings, device, collection, resolutions = study.checked(settings, given)
        with (
            claimed(folder, "study", _inputs(collection)) as claim,
            pool_for(settings, device, claim.work, []) as pool,
        ):
            ladder = build_ladder(
                collection, resolutions, claim.work / "ladder", fit=settings.fit, seed=settings.seed
            )
            plan = Plan(settings, ladder, claim.work, device)
            return claim.publish(write_report(study.study_into(claim.draft, plan, pool)))


def plan_study(source: Any, **options: Any) -> pd.DataFrame:
    """The jobs that `run_study` would run, with an estimate of their seconds. Nothing is written."""
    settings = schema.study_settings(name_of_images(source), options)
    work = _folder("study", settings.out, name_of_images(source).removesuffix(".toml")) / WORK

    from advdim.data.ladder import foreseen_ladder
    from advdim.study import study
    from advdim.study.estimate import estimate
    from advdim.study.plan import Plan

    with from_memory(source, settings) as given:
        settings, device, collection, resolutions = study.checked(settings, given)
    ladder = foreseen_ladder(collection, resolutions, work / "ladder", fit=settings.fit, seed=settings.seed)
    return estimate(study.all_jobs(Plan(settings, ladder, work, device)), device)


def run_demo(out: str | None = None, **options: Any) -> Run:
    """A study of synthetic shapes that the package renders itself."""
    from advdim import storage
    from advdim.data import synthetic

    folder = _folder("study", out or "runs/demo")
    images = storage.cache_folder() / f"synthetic-shapes-{storage.digest_of(Path(synthetic.__file__))[:8]}"
    synthetic.render_set(images, per_class=140, seed=0)
    return run_study(
        images, **{"out": folder, "resolutions": [64, 128, 256], "epochs": 4, "synthetic": True} | options
    )


def run_subspace(model: Any, images: Any, labels: Any = None, **options: Any) -> Run:
    """Attack `model` inside subspaces of several sizes, and hold the results against the theory."""
    model, transform, options = named(model, images, options)
    settings = schema.validated(schema.SubspaceSettings, options)
    folder = _folder("subspace", settings.out, settings.model, settings.weights or "", settings.images)

    from advdim.study import subspace
    from advdim.study.preparing import prepared
    from advdim.study.reuse import source_key

    with prepared(settings, model, images, labels, transform, spare=subspace.FITTING_IMAGES) as target:
        rungs = subspace.rungs_of(settings, target)
        with claimed(folder, "subspace", _inputs(target.collection)) as claim:
            if not target.source or (settings.surrogate and not source_key(settings.surrogate)):
                forget_results(claim.work)
            run = subspace.subspace_into(claim.draft, claim.work, settings, target, rungs)
            return claim.publish(write_report(run))


def run_localize(images: Any, **options: Any) -> Run:
    """Estimate how localized and how separated the classes of `images` are, at each resolution."""
    settings = schema.validated(schema.LocalizeSettings, options | {"images": name_of_images(images)})
    folder = _folder("localize", settings.out, settings.images)

    from advdim.study import localizing

    with from_memory(images, settings) as given:
        collection, resolutions = localizing.checked(settings, given)
        with claimed(folder, "localize", _inputs(collection)) as claim:
            run = localizing.localize_into(claim.draft, claim.work, settings, collection, resolutions)
            return claim.publish(write_report(run))


def build_report(*folders: str | Path, out: str | Path | None = None) -> Run:
    """Rebuild one run's report from its rows, or compare several runs with the first, image by image."""
    runs = [open_run(folder) for folder in folders]
    if len(runs) > 1:
        folder = _folder("comparison", (out and str(out)) or None, *map(str, folders))
        summary, tables = compare_runs(runs)
    elif out and Path(out).resolve() != runs[0].folder.resolve():
        summary, tables = runs[0].summary, runs[0].tables
        folder = _folder(summary["kind"], str(out))
        if (folder / "summary.json").exists():
            raise InputError(f"{folder} already holds a run. Choose another folder with --out.")
    else:
        with claimed(runs[0].folder, runs[0].summary["kind"], finished=True) as claim:
            run = write_report(replace(open_run(claim.folder), folder=claim.draft))
            claim.commit()
            return replace(run, folder=claim.folder)
    with claimed(folder, summary["kind"]) as claim:
        return claim.publish(write_report(write_run(claim.draft, summary["kind"], summary, tables)))
