"""Attack jobs. A large attack is cut into shards of images, and each is stored as it finishes."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from advdim import storage
from advdim.attacks.algorithms.pgd import PGD
from advdim.attacks.algorithms.registry import NAMED, Method, resolve_method
from advdim.attacks.api import STEP_GRID, best_step
from advdim.attacks.attacker import Attacker
from advdim.attacks.chunks import chunk_size
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.findings import Audit, merged
from advdim.attacks.strategy.figures import Quantile
from advdim.data.collection import Photo
from advdim.data.pixels import as_levels, as_unit
from advdim.errors import InputError
from advdim.jobs.challenging import challenge_rows
from advdim.jobs.job import Job, job_folder
from advdim.jobs.rows import AttackSet, Batch, attack_batch
from advdim.jobs.workbench import Subject, Workbench
from advdim.runs.run import write_rows
from advdim.settings.common import Attacking

MOST_TARGETS = 40  # "all" takes a seeded sample of this many beyond it; the paper's sets have up to 30
GALLERY = 3
CPU_SHARD, GPU_SHARD = 64, 8192  # attacks: up to a minute's work, which is what a kill may lose
CHALLENGED_SHARE = 0.3  # of the shards' cost, that the challenge of their quantiles adds
ROWS = "rows.parquet"
TUNING_IMAGES = 48


def recipe_of(settings: Attacking, outside: Method | None = None, budgets: Sequence[float] = ()) -> AttackSet:
    step = settings.step if isinstance(settings.step, float) else PGD.step
    method = PGD(step=step) if settings.method == "pgd" else outside or NAMED[settings.method]
    if settings.queries:
        method = replace(method, queries=settings.queries)  # type: ignore[type-var]
    constraints = Constraints(settings.norm)
    resolve_method(method, constraints)
    return AttackSet(
        method,
        settings.effort,
        constraints,
        pgd=PGD(step=step) if settings.compare_pgd else None,
        # An outside attack knows nothing of the grid, so its examples are rounded only to be saved.
        eight_bit=(settings.eight_bit and not callable(method)) or settings.save_examples,
        seed=settings.seed,
        budgets=tuple(budgets),
    )


def choose_targets(wanted: str | int | None, classes: int, seed: int) -> list[int]:
    count = 0 if wanted is None else MOST_TARGETS if isinstance(wanted, str) else wanted
    return sorted(np.random.default_rng(seed).permutation(classes)[:count].tolist())


def tuning_job(bench: Workbench, work: Path, subject: Subject, photos: Sequence[Photo], seed: int) -> Job:
    """Choose PGD's step on validation `photos`, as the paper does for untargeted attacks."""
    photos = photos[:TUNING_IMAGES]

    def tune(folder: Path) -> dict[str, Any]:
        pixels, skipped = subject.read(photos)
        labels, outcomes = subject.labels([p for p in photos if p.name not in skipped]), {}
        for step in STEP_GRID:
            recipe = AttackSet(PGD(step=step), prediction_change=False, seed=seed)
            mse = attack_batch(bench.attacker(subject, len(photos)), pixels, labels, recipe).rows["mse"]
            outcomes[step] = torch.tensor(mse[mse > 0].to_numpy())
        return {"step": best_step(outcomes) if len(outcomes[PGD.step]) else PGD.step}

    folder = job_folder(work, "tune", subject.key, [(p.digest, p.label) for p in photos], seed)
    return Job(
        f"Tune PGD: {subject.title}",
        folder,
        tune,
        subject.needs,
        400 * len(photos),
        (subject.model, subject.resolution),
    )


def attack_jobs(
    bench: Workbench,
    work: Path,
    subject: Subject,
    photos: Sequence[Photo],
    recipe: AttackSet,
    *,
    purpose: str = "Attack",
    variant: object = None,
    constraints: Callable[[], Constraints] | None = None,
    tuning: Job | None = None,
    save: bool = False,
    oracle: Callable[..., Any] | None = None,
) -> list[Job]:
    """`variant` must tell apart whatever `constraints` and `oracle` do, since functions have no key."""
    per_image = recipe.untargeted + len(recipe.targets)
    queue = chunk_size(3 * math.prod(subject.size or (subject.resolution,) * 2), subject.device)
    most = min(queue, CPU_SHARD if subject.device.type == "cpu" else GPU_SHARD)
    size, whole = max(1, most // per_image), len(photos) * per_image <= most
    needs = (*subject.needs, *filter(None, [tuning]))
    recipe = replace(recipe, customary=False) if constraints else recipe

    def actual_recipe() -> AttackSet:
        actual = replace(recipe, constraints=constraints()) if constraints else recipe
        if not tuning:
            return actual
        tuned = PGD(step=tuning.notes["step"])
        return replace(actual, pgd=tuned) if recipe.pgd else replace(actual, method=tuned)

    def example(folder: Path, file: str, target: int | None) -> Path:
        return folder / "examples" / example_name(file, subject, target)

    def attack(
        folder: Path, some: Sequence[Photo], pixels: np.ndarray, how: AttackSet, **options: Any
    ) -> Batch:
        return attack_batch(
            bench.attacker(subject, len(photos) * per_image),
            pixels,
            subject.labels(some),
            how,
            names=[photo.name for photo in some],
            save_as=(lambda image, target: example(folder, some[image].name, target)) if save else None,
            oracle=oracle,
            **options,
        )

    def last_job(shards: list[Job]) -> Job:
        """Its rows stand for those of all `shards`."""
        by_name = {photo.name: photo for photo in photos}

        def run(folder: Path) -> dict[str, Any]:
            def again(
                files: Sequence[str], pairs: Tensor, quantiles: tuple[Quantile, ...], audit: Audit | None
            ) -> Batch:
                some, how = [by_name[file] for file in files], replace(actual_recipe(), pgd=None)
                pixels, skipped = subject.read(some)
                if skipped:
                    raise InputError(f"{next(iter(skipped))} could be read at first, and now cannot.")
                return attack(folder, some, pixels, how, pairs=pairs, quantiles=quantiles, audit=audit)

            paths = [shard.folder / ROWS for shard in shards]
            if not (tables := [pd.read_parquet(path) for path in paths if path.exists()]):
                return {"skipped": {}}
            rows = pd.concat(tables, ignore_index=True)
            at_once = chunk_size(int(rows["dimension"].iloc[0]), subject.device)
            rows, notes = challenge_rows(
                rows, shards[0].notes.get("audit"), at_once, again, partial(example, folder)
            )
            write_rows(folder / ROWS, rows)
            return notes | {"skipped": {}, "replaces_rows": True}

        return Job(
            f"{purpose}: {subject.title}, the images that decide its quantiles",
            job_folder(work, "attack", [shard.key for shard in shards]),
            run,
            tuple(shards),
            CHALLENGED_SHARE * sum(shard.cost for shard in shards),
            (subject.model, subject.resolution),
        )

    def job(start: int, first: Job | None) -> Job:
        """The `first` shard is a random sample like any other. The others learn from it what gains."""
        shard = photos[start : start + size]

        def run(folder: Path) -> dict[str, Any]:
            pixels, skipped = bench.read(subject, shard, photos[start + size : start + 2 * size])
            kept = [photo for photo in shard if photo.name not in skipped]
            if not kept:
                return {"skipped": skipped}
            attacker = bench.attacker(subject, len(photos) * per_image)
            outcome = attack(
                folder,
                kept,
                pixels,
                actual_recipe(),
                quantiles=None if whole else (),
                audit=first.notes.get("audit") if first else None,
                keep_examples=GALLERY if start == 0 else 0,
            )
            names = np.array([photo.name for photo in kept])
            about = {
                "model": subject.model,
                "regime": subject.regime,
                "resolution": subject.resolution,
                "dimension": pixels[0].size,
            } | ({} if subject.seed is None else {"seed": subject.seed})
            rows = outcome.rows
            rows = pd.concat(
                [
                    pd.DataFrame({"file": names[rows["image"].to_numpy(int)], **about}),
                    rows.drop(columns="image"),
                ],
                axis=1,
            )
            if len(rows):
                write_rows(folder / ROWS, rows)
            if outcome.examples:
                write_rows(
                    folder / "gallery.parquet",
                    _gallery(attacker, pixels, names, outcome.examples).assign(**about),
                )
            copies = attacker.copies if recipe.method == "auto" and recipe.effort != "thorough" else None
            precision = {"precision": copies.fast.precision} if copies else {}
            return outcome.notes | precision | {"skipped": skipped}

        identity = [(photo.name, photo.digest, subject.outputs.get(photo.label or "")) for photo in shard]
        parts = (
            subject.key,
            subject.title,
            identity,
            (start == 0, whole, first and first.key),
            repr(recipe),
            variant,
            save,
            tuning and tuning.key,
        )
        steps = 150 if isinstance(recipe.method, PGD) else getattr(recipe.method, "queries", 60) / 2
        steps = steps * (1 + recipe.eight_bit) * (4 if subject.regime == "jpeg" else 1) + 150 * bool(
            recipe.pgd
        )
        cost = len(shard) * steps * (recipe.untargeted + 2.5 * len(recipe.targets))
        name = f"{purpose}: {subject.title}, images {start + 1}-{start + len(shard)}"
        return Job(
            name,
            job_folder(work, "attack", *parts),
            run,
            (*needs, *filter(None, [first])),
            cost,
            (subject.model, subject.resolution),
        )

    if not photos:
        return []
    shards, auto = [job(0, None)], recipe.method == "auto"
    shards += [job(start, shards[0] if auto else None) for start in range(size, len(photos), size)]
    return [*shards, last_job(shards)] if auto and not whole else shards


def diagnostics(subject: Subject, jobs: Sequence[Job]) -> dict[str, Any]:
    notes = [job.notes for job in jobs if job.done]
    findings: Counter[str] = sum((Counter(note.get("findings", {})) for note in notes), Counter())
    totals = {
        key: sum(note.get(key, 0) for note in notes) for key in ("spot_checked", "spot_queries", "seconds")
    }
    precision = next((note["precision"] for note in notes if "precision" in note), "float32")
    about = {"model": subject.model, "regime": subject.regime, "resolution": subject.resolution}
    audit = reduce(merged, (note.get("audit") for note in notes), None)
    return (
        about
        | totals
        | {
            "findings": dict(findings),
            "search_precision": precision,
            "audits": [audit] if audit else [],
            "challenged": sorted({eps for note in notes for eps in note.get("challenged", ())}),
        }
    )


def _gallery(
    attacker: Attacker, pixels: np.ndarray, names: np.ndarray, examples: dict[int, np.ndarray]
) -> pd.DataFrame:
    records = []
    for place, example in examples.items():
        change = example - as_unit(pixels[place])
        peak = float(np.abs(change).max()) or 1.0
        after = attacker.logits(torch.from_numpy(example[None]).to(attacker.device))
        records.append(
            {
                "file": names[place],
                "original": as_levels(pixels[place]).tobytes(),
                "change": (change * 127 / peak).round().astype(np.int8).tobytes(),
                "peak": peak,
                "fooled_as": int(after.argmax()),
            }
        )
    return pd.DataFrame(records)


def example_name(file: str, subject: Subject, target: int | None) -> str:
    """One flat, safe name. The digest keeps a/b.jpg and a_b.png apart."""
    stem = re.sub(r"[^\w-]+", "_", f"{subject.model}-{subject.regime}")[-40:]
    photo = re.sub(r"[^\w-]+", "_", Path(file).stem)[:40]
    goal = "" if target is None else f"-to{target}"
    seed = "" if subject.seed is None else f"-seed{subject.seed}"
    return f"{stem}-{subject.resolution}px{seed}-{photo}-{storage.key_of(file, subject.model)[:8]}{goal}.png"
