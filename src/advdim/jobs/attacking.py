"""Attack jobs. A large attack is cut into shards of images, and each is stored as it finishes."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.sizes import largest_chunk
from advdim.attacks.findings import Audit, merged
from advdim.attacks.strategy.figures import Quantile
from advdim.data.collection import Photo
from advdim.data.pixels import as_levels, as_unit, for_the_eye
from advdim.data.saving import lossless_suffixes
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
CHALLENGED_SHARDS = 8  # whose worth of attacks the last challenge holds at once, so that memory stays flat
CHALLENGED_SHARE = 0.3  # of the shards' cost, that the challenge of their quantiles adds
ROWS = "rows.parquet"
TUNING_IMAGES = 48
AUTO_PASSES, PGD_PASSES = 60, 150  # for an image, as gradients; a query costs half of one
# Factors on those passes, as MobileNet on food photos has them.
TARGET_FACTOR, JPEG_FACTOR, EFFORT_FACTORS = 0.8, 6, {"quick": 0.35, "default": 1, "thorough": 4}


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
    recipe = replace(recipe, levels=subject.levels, customary=recipe.customary and not constraints)
    attack = _Attack(
        bench, work, subject, photos, recipe, purpose, variant, constraints, tuning, save, oracle
    )
    if not photos:
        return []
    first, auto = attack.shard(0, None), recipe.method == "auto"
    later = range(attack.size, len(photos), attack.size)
    shards = [first, *(attack.shard(start, first if auto else None) for start in later)]
    return [*shards, attack.challenge(shards)] if auto and later and recipe.least else shards


@dataclass(frozen=True)
class _Attack:
    bench: Workbench
    work: Path
    subject: Subject
    photos: Sequence[Photo]
    recipe: AttackSet
    purpose: str
    variant: object
    constraints: Callable[[], Constraints] | None
    tuning: Job | None
    save: bool
    oracle: Callable[..., Any] | None

    @property
    def per_photo(self) -> int:
        return self.recipe.untargeted + len(self.recipe.targets)

    @property
    def at_once(self) -> int:
        """Attacks in a shard."""
        subject = self.subject
        most = CPU_SHARD if subject.device.type == "cpu" else GPU_SHARD
        return min(most, largest_chunk(math.prod(subject.shape), subject.device))

    @property
    def size(self) -> int:
        """Photos in a shard."""
        return max(1, self.at_once // self.per_photo)

    @property
    def whole(self) -> bool:
        return len(self.photos) <= self.size

    def shard(self, start: int, first: Job | None) -> Job:
        """The `first` shard is a random sample like any other. The others learn from it what gains."""
        subject, shard = self.subject, self.photos[start : start + self.size]
        identity = [(photo.name, photo.digest, subject.outputs.get(photo.label or "")) for photo in shard]
        place = (start == 0, self.whole, first and first.key)
        how = (repr(self.recipe), self.variant, self.save, self.tuning and self.tuning.key)
        return Job(
            f"{self.purpose}: {subject.title}, images {start + 1}-{start + len(shard)}",
            job_folder(self.work, "attack", subject.key, subject.title, identity, place, *how),
            partial(self.run_shard, start, first),
            (*subject.needs, *filter(None, [self.tuning, first])),
            len(shard) * _passes(self.recipe, subject.regime),
            (subject.model, subject.resolution),
        )

    def challenge(self, shards: list[Job]) -> Job:
        """Its rows stand for those of all `shards`."""
        return Job(
            f"{self.purpose}: {self.subject.title}, the images that decide its quantiles",
            job_folder(self.work, "attack", [shard.key for shard in shards]),
            partial(self.run_challenge, shards),
            tuple(shards),
            CHALLENGED_SHARE * sum(shard.cost for shard in shards),
            (self.subject.model, self.subject.resolution),
        )

    def run_shard(self, start: int, first: Job | None, folder: Path) -> dict[str, Any]:
        subject, end = self.subject, start + self.size
        shard = self.photos[start:end]
        pixels, skipped = self.bench.read(subject, shard, self.photos[end : end + self.size])
        if not (kept := [photo for photo in shard if photo.name not in skipped]):
            return {"skipped": skipped}
        batch = self.attack(
            folder,
            kept,
            pixels,
            self.actual_recipe(),
            quantiles=None if self.whole else (),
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
        if len(rows := batch.rows):
            files = pd.DataFrame({"file": names[rows["image"].to_numpy(int)], **about})
            write_rows(folder / ROWS, pd.concat([files, rows.drop(columns="image")], axis=1))
        if batch.examples:
            gallery = _gallery(self.attacker(), pixels, names, batch.examples)
            write_rows(folder / "gallery.parquet", gallery.assign(**about))
        return batch.notes | self.attacker().speedups() | {"skipped": skipped}

    def run_challenge(self, shards: list[Job], folder: Path) -> dict[str, Any]:
        by_name = {photo.name: photo for photo in self.photos}

        def again(
            files: Sequence[str], pairs: Tensor, quantiles: tuple[Quantile, ...], audit: Audit | None
        ) -> Batch:
            some, how = [by_name[file] for file in files], replace(self.actual_recipe(), pgd=None)
            pixels, skipped = self.subject.read(some)
            if skipped:
                raise InputError(f"{next(iter(skipped))} could be read at first, and now cannot.")
            return self.attack(folder, some, pixels, how, pairs=pairs, quantiles=quantiles, audit=audit)

        paths = [shard.folder / ROWS for shard in shards]
        if not (tables := [pd.read_parquet(path) for path in paths if path.exists()]):
            return {"skipped": {}}
        rows, audit = pd.concat(tables, ignore_index=True), shards[0].notes.get("audit")
        room = largest_chunk(int(rows["dimension"].iloc[0]), self.subject.device)
        at_once = min(room, CHALLENGED_SHARDS * self.at_once)
        rows, notes = challenge_rows(rows, audit, at_once, again, partial(self.example, folder))
        write_rows(folder / ROWS, rows)
        return notes | {"skipped": {}, "replaces_rows": True}

    def attack(
        self, folder: Path, some: Sequence[Photo], pixels: np.ndarray, how: AttackSet, **options: Any
    ) -> Batch:
        def save_as(image: int, target: int | None) -> Path:
            return self.example(folder, some[image].name, target)

        return attack_batch(
            self.attacker(),
            pixels,
            self.subject.labels(some),
            how,
            names=[photo.name for photo in some],
            save_as=save_as if self.save else None,
            oracle=self.oracle,
            **options,
        )

    def attacker(self) -> Attacker:
        return self.bench.attacker(self.subject, len(self.photos) * self.per_photo)

    def actual_recipe(self) -> AttackSet:
        """With what is known only once the jobs before it have run."""
        actual = replace(self.recipe, constraints=self.constraints()) if self.constraints else self.recipe
        if not self.tuning:
            return actual
        tuned = PGD(step=self.tuning.notes["step"])
        return replace(actual, pgd=tuned) if actual.pgd else replace(actual, method=tuned)

    def example(self, folder: Path, file: str, target: int | None) -> Path:
        return folder / "examples" / example_name(file, self.subject, target)


def _passes(recipe: AttackSet, regime: str) -> float:
    """A guess at one photo's, for estimates of time."""
    method = recipe.method
    passes = PGD_PASSES if isinstance(method, PGD) else getattr(method, "queries", 2 * AUTO_PASSES) / 2
    passes *= (
        EFFORT_FACTORS[recipe.effort] * (1 + recipe.eight_bit) * (JPEG_FACTOR if regime == "jpeg" else 1)
    )
    passes += PGD_PASSES if recipe.pgd else 0
    return passes * (recipe.untargeted + TARGET_FACTOR * len(recipe.targets))


def diagnostics(subject: Subject, jobs: Sequence[Job]) -> dict[str, Any]:
    notes = [job.notes for job in jobs if job.done]
    findings: Counter[str] = sum((Counter(note.get("findings", {})) for note in notes), Counter())
    totals = {
        key: sum(note.get(key, 0) for note in notes) for key in ("spot_checked", "spot_queries", "seconds")
    }
    precisions = {note.get("search_precision", "float32") for note in notes} - {"float32"}
    about = {"model": subject.model, "regime": subject.regime, "resolution": subject.resolution}
    audit = reduce(merged, (note.get("audit") for note in notes), None)
    return (
        about
        | totals
        | {
            "findings": dict(findings),
            "search_precision": min(precisions, default="float32"),
            "cuda_graphs": any(note.get("cuda_graphs") for note in notes),
            "compiled": any(note.get("compiled") for note in notes),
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
        shown, brightened = for_the_eye(pixels[place])
        after = attacker.logits(torch.from_numpy(example[None]).to(attacker.device))
        records.append(
            {
                "file": names[place],
                "original": as_levels(shown).tobytes(),
                "brightened": brightened,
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
    digest, suffix = (
        storage.key_of(file, subject.model)[:8],
        lossless_suffixes(subject.shape[0], subject.levels)[0],
    )
    return f"{stem}-{subject.resolution}px{seed}-{photo}-{digest}{goal}{suffix}"
