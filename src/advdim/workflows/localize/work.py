"""Localization and separation as jobs, for `advdim localize` and for a study's report."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from advdim import devices
from advdim.analysis import localization, volumes
from advdim.analysis.localization import Localization
from advdim.analysis.separation import nearest_neighbors
from advdim.data.augmentation import quota
from advdim.data.collection import Collection, Photo
from advdim.data.ladder import Ladder, build_ladder
from advdim.data.pixels import EIGHT_BIT, as_levels
from advdim.errors import InputError
from advdim.jobs.execution import execute
from advdim.jobs.job import ROWS, Job, job_folder
from advdim.jobs.results import gather, stacked
from advdim.runs.run import Run, write_rows, write_run
from advdim.workflows import dataset
from advdim.workflows.localize.settings import LocalizeSettings

RESOLUTIONS = [32, 48, 64, 96]


def _row_job(work: Path, name: str, key: object, cost: float, make: Callable[[], pd.DataFrame]) -> Job:
    def run(folder: Path) -> dict[str, Any]:
        write_rows(folder / ROWS, make())
        return {}

    return Job(name, job_folder(work, "localize", name, key), run, cost=cost)


def _rows_by_class(ladder: Ladder) -> dict[str | None, np.ndarray]:
    """Each photo counts once, however many copies there are."""
    by_class: dict[str | None, list[Photo]] = {}
    for photo in {photo.digest: photo for photo in ladder.collection.photos}.values():
        by_class.setdefault(photo.label, []).append(photo)
    return {
        label: ladder.rows_of(photos)
        for label, photos in sorted(by_class.items(), key=lambda item: item[0] or "")
    }


def _record(found: Localization, **about: Any) -> pd.DataFrame:
    measured = {
        "method": found.method,
        "dimension": found.dimension,
        "samples": found.samples,
        "rate": found.rate,
    }
    return pd.DataFrame([about | measured | {"log_volume": found.log_volume, "coverage": found.coverage}])


def conformal_jobs(work: Path, ladder: Ladder, coverage: float, seed: int) -> list[Job]:
    """Sets too small for the coverage are passed over."""
    classes = _rows_by_class(ladder)
    sets = [("class", label, rows) for label, rows in classes.items() if label is not None]
    # A fit on more photos is tighter, so the whole set gets as many as a typical class, to compare fairly.
    everything = np.random.default_rng(seed).permutation(np.concatenate(list(classes.values())))
    typical = int(np.median([len(rows) for rows in classes.values()]))
    sets.append(
        ("whole", "", everything[:typical] if typical >= volumes.least_samples(coverage) else everything)
    )

    def estimate(resolution: int, kind: str, label: str, rows: np.ndarray) -> pd.DataFrame:
        def in_levels(some: np.ndarray) -> np.ndarray:
            return as_levels(ladder.rungs[resolution][some], ladder.collection.levels)

        found = localization.conformal(in_levels, rows, coverage, seed)
        return _record(found, resolution=resolution, kind=kind, label=label, originals=len(rows))

    return [
        _row_job(
            work,
            f"Localize: {label or 'all images'}, {r} px",
            (ladder.key, kind, len(rows), coverage, seed),
            len(rows) * (r / 200) ** 2,
            partial(estimate, r, kind, label, rows),
        )
        for r in ladder.rungs
        for kind, label, rows in sets
        if len(rows) >= volumes.least_samples(coverage)
    ]


class Boxed(NamedTuple):
    """The images of one box."""

    kind: str
    label: str
    draw: int
    variants: np.ndarray  # (N, 2): a row of the ladder, and the number of its variant
    held_out: np.ndarray


def _boxed_sets(ladder: Ladder, settings: LocalizeSettings) -> list[Boxed]:
    """Each class, and then subsamples of them all."""
    classes = []
    for label, rows in _rows_by_class(ladder).items():
        fitting, held_out = localization.held_out_split(rows, settings.seed)
        classes.append(Boxed("class", label or "", 0, quota(fitting, settings.samples), held_out))
    sets = [one for one in classes if one.label]
    pool = np.concatenate([one.variants for one in classes])
    held_out = np.concatenate([one.held_out for one in classes])
    draws = settings.subsamples
    if len(pool) <= settings.whole_samples:  # every subsample would be the whole
        draws = 1 if draws or not sets else 0
    for draw in range(draws):
        chosen = np.random.default_rng([settings.seed, draw]).permutation(len(pool))[: settings.whole_samples]
        sets.append(Boxed("whole", "", draw, pool[np.sort(chosen)], held_out))
    return sets


def box_jobs(work: Path, ladder: Ladder, settings: LocalizeSettings, device: torch.device) -> list[Job]:
    seed, sets = settings.seed, _boxed_sets(ladder, settings)

    def estimate(resolution: int, one: Boxed) -> pd.DataFrame:
        read, originals = ladder.rungs[resolution].__getitem__, len(set(one.variants[:, 0]))
        found = localization.augmented_box(read, one.variants, one.held_out, device, seed)
        return _record(
            found, resolution=resolution, kind=one.kind, label=one.label, draw=one.draw, originals=originals
        )

    def control(resolution: int, samples: int) -> pd.DataFrame:
        n = ladder.dimension(resolution)
        about = {"resolution": resolution, "kind": "noise", "label": "", "method": "pca-box"}
        rate = localization.uniform_box_rate(samples, n, device, seed)
        return pd.DataFrame([about | {"dimension": n, "samples": samples, "rate": rate}])

    jobs = []
    for r in ladder.rungs:
        cost = (r / 32) ** 4  # of a sample, in a covariance
        for one in sets:
            name = f"Localize: {one.label or f'all images, subsample {one.draw + 1}'}, {r} px"
            key = (ladder.key, one.kind, settings.samples, len(one.variants), seed)
            jobs.append(_row_job(work, name, key, len(one.variants) * cost, partial(estimate, r, one)))
        for samples in sorted({len(one.variants) for one in sets}):
            name = f"Localize: {samples} samples of noise, {r} px"
            jobs.append(_row_job(work, name, seed, samples * cost, partial(control, r, samples)))
    return jobs


def separation_jobs(work: Path, ladder: Ladder, queries: Sequence[Photo], device: torch.device) -> list[Job]:
    photos = ladder.collection.photos
    rows, place = ladder.rows_of(photos), {photo.name: index for index, photo in enumerate(photos)}

    def measure(resolution: int) -> pd.DataFrame:
        asked = np.array([place[photo.name] for photo in queries])
        table = nearest_neighbors(
            lambda at: ladder.rungs[resolution][rows[at]], ladder.labels_of(photos), asked, device
        )
        about = {
            "file": [p.name for p in queries],
            "label": [p.label for p in queries],
            "resolution": resolution,
            "dimension": ladder.dimension(resolution),
        }
        return pd.concat(
            [pd.DataFrame(about), table.assign(neighbor=[photos[i].name for i in table["neighbor"]])], axis=1
        )

    key, cost = (ladder.key, [photo.name for photo in queries]), len(photos) * len(queries) / 2e7
    return [
        _row_job(work, f"Separation: {r} px", key, cost * r**2, partial(measure, r)) for r in ladder.rungs
    ]


def checked(settings: LocalizeSettings, given: Collection | None) -> tuple[Collection, list[int]]:
    """The photos and the rungs, once every estimate is known to be possible."""
    resolutions, device = settings.resolutions or RESOLUTIONS, devices.resolve(settings.device)
    n, boxed = 3 * resolutions[-1] ** 2, settings.method == "pca-box"
    if boxed:
        volumes.check_memory(n, device)
    collection, resolutions = dataset.selected(settings, resolutions, given, least_classes=0)
    if boxed and (collection.bands, collection.levels) != (3, EIGHT_BIT):
        raise InputError(
            "pca-box follows the paper's augmentation of 8-bit photos. Use the method conformal."
        )
    for label, count in Counter({p.digest: p.label for p in collection.photos}.values()).items():
        what = "The collection" if label is None else f"The class {label!r}"
        if boxed:
            localization.check_originals(count, min(settings.samples, settings.whole_samples), n, what)
        elif count < (least := volumes.least_samples(settings.coverage)):
            raise InputError(
                f"{what} has {count} distinct photos; a coverage of {settings.coverage:g} needs {least}. "
                "Lower --coverage."
            )
    return collection, resolutions


def localize_into(
    folder: Path, work: Path, settings: LocalizeSettings, collection: Collection, resolutions: list[int]
) -> Run:
    device, boxed = devices.resolve(settings.device), settings.method == "pca-box"
    ladder = build_ladder(
        collection, resolutions, work / "ladder", fit=settings.fit + " bicubic" * boxed, seed=settings.seed
    )
    jobs = {
        "localization": box_jobs(work, ladder, settings, device)
        if boxed
        else conformal_jobs(work, ladder, settings.coverage, settings.seed)
    }
    if len(collection.classes) > 1:
        jobs["separation"] = separation_jobs(work, ladder, ladder.collection.photos, device)
    failures = execute([job for group in jobs.values() for job in group], strict=True)
    about = dataset.describe(settings.images, ladder) | {"labelled": bool(collection.classes)}
    del about["counts"]  # the split plays no part here
    summary = {
        "settings": settings.model_dump(),
        "device": devices.describe(device),
        "data": about,
        "failures": failures,
    }
    return write_run(
        folder,
        "localize",
        summary,
        {name: stacked([gather([job]) for job in group]) for name, group in jobs.items()},
    )
