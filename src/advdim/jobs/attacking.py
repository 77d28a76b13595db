"""The jobs that attack: one for each shard, and one that challenges the quantiles of them all."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from advdim.attacks.algorithms.pgd import PGD
from advdim.attacks.algorithms.registry import NAMED, Method, resolve_method
from advdim.attacks.api import STEP_GRID, best_step
from advdim.attacks.attacker import Attacker
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.sizes import largest_chunk
from advdim.attacks.findings import merged
from advdim.data.collection import Photo
from advdim.data.decoding import Read
from advdim.data.pixels import as_levels, as_unit, for_the_eye
from advdim.jobs.challenging import challenge_rows
from advdim.jobs.job import ROWS, Job, job_folder
from advdim.jobs.rows import Attacks, AttackSet, attack_batch
from advdim.jobs.shards import Shard, shards_of
from advdim.jobs.workbench import Subject, Workbench
from advdim.runs.run import write_rows
from advdim.settings.common import Attacking, Searching

MOST_TARGETS = 40  # "all" takes a seeded sample of this many beyond it; the paper's sets have up to 30
GALLERY = 3
CPU_SHARD, GPU_SHARD = 64, 8192  # attacks: up to a minute's work, which is what a kill may lose
CHALLENGED_SHARDS = 8  # whose worth of attacks the last challenge holds at once, so that memory stays flat
CHALLENGED_SHARE = 0.3  # of the shards' cost, that the challenge of their quantiles adds
TUNING_IMAGES, TUNING_PASSES = 48, 400  # and the gradients of each, over all steps that are tried
AUTO_PASSES, PGD_PASSES = 60, 150  # for an image, as gradients; a query costs half of one
# Factors on those passes, as MobileNet on food photos has them.
TARGET_FACTOR, JPEG_FACTOR, EFFORT_FACTORS = 0.8, 6, {"quick": 0.35, "default": 1, "thorough": 4}


def method_of(settings: Searching) -> Method:
    if settings.method == "pgd":
        return _pgd(settings)
    method = NAMED[settings.method]
    return replace(method, queries=settings.queries) if settings.queries else method  # type: ignore[type-var]


def _pgd(settings: Searching) -> PGD:
    return PGD(step=settings.step) if isinstance(settings.step, float) else PGD()


def recipe_of(settings: Attacking, outside: Method | None = None, budgets: Sequence[float] = ()) -> AttackSet:
    method, constraints = outside or method_of(settings), Constraints(settings.norm)
    resolve_method(method, constraints)
    return AttackSet(
        method,
        settings.effort,
        constraints,
        pgd=_pgd(settings) if settings.compare_pgd else None,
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
        read, attacker, outcomes = subject.read(photos), bench.attacker(subject, len(photos)), {}
        for step in STEP_GRID:
            recipe = AttackSet(PGD(step=step), prediction_change=False, seed=seed)
            mse = attack_batch(Attacks(subject, attacker, recipe), read).rows["mse"]
            outcomes[step] = torch.tensor(mse[mse > 0].to_numpy())
        return {"step": best_step(outcomes) if len(outcomes[PGD.step]) else PGD.step}

    folder = job_folder(work, "tune", subject.key, [(p.digest, p.label) for p in photos], seed)
    return subject.job(f"Tune PGD: {subject.title}", folder, tune, TUNING_PASSES * len(photos))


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
    jobs: list[Job] = []
    for shard in shards_of(bench, subject, photos, attack.size):
        jobs.append(attack.job(shard, jobs[0] if jobs and recipe.method == "auto" else None))
    challenged = recipe.method == "auto" and len(jobs) > 1 and recipe.least
    return [*jobs, attack.challenge(jobs)] if challenged else jobs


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

    def job(self, shard: Shard, first: Job | None) -> Job:
        """The `first` shard is a random sample like any other. The others learn from it what gains."""
        place = (shard.start == 0, self.whole, first and first.key)
        how = (repr(self.recipe), self.variant, self.save, self.tuning and self.tuning.key)
        folder = job_folder(self.work, "attack", *shard.key, place, *how)
        run = partial(self.run_shard, first, GALLERY if shard.start == 0 else 0)
        passes = _passes(self.recipe, self.subject.regime)
        return shard.job(self.purpose, folder, run, passes, self.tuning, first)

    def challenge(self, shards: list[Job]) -> Job:
        """Its rows stand for those of all `shards`."""
        name = f"{self.purpose}: {self.subject.title}, the images that decide its quantiles"
        folder = job_folder(self.work, "attack", [shard.key for shard in shards])
        cost = CHALLENGED_SHARE * sum(shard.cost for shard in shards)
        return Job(name, folder, partial(self.run_challenge, shards), tuple(shards), cost, shards[0].subject)

    def run_shard(self, first: Job | None, shown: int, read: Read, folder: Path) -> dict[str, Any]:
        subject, attacks = self.subject, self.attacks(folder)
        audit = first.notes.get("audit") if first else None
        batch = attack_batch(attacks, read, whole=self.whole, audit=audit, keep_examples=shown)
        about = subject.columns | {"dimension": read.pixels[0].size}
        about |= {} if subject.seed is None else {"seed": subject.seed}
        if len(rows := batch.rows):
            write_rows(folder / ROWS, rows[["file"]].assign(**about).join(rows.drop(columns="file")))
        if batch.examples:
            gallery = _gallery(attacks.attacker, read, batch.examples)
            write_rows(folder / "gallery.parquet", gallery.assign(**about))
        return batch.notes | attacks.attacker.speedups()

    def run_challenge(self, shards: list[Job], folder: Path) -> dict[str, Any]:
        paths = [shard.folder / ROWS for shard in shards]
        if not (tables := [pd.read_parquet(path) for path in paths if path.exists()]):
            return {"skipped": {}}
        rows, earlier = pd.concat(tables, ignore_index=True), shards[0].notes.get("audit")
        at_once = CHALLENGED_SHARDS * self.at_once
        rows, audit = challenge_rows(self.attacks(folder), self.photos, rows, earlier, at_once)
        write_rows(folder / ROWS, rows)
        return {"audit": audit, "skipped": {}, "replaces_rows": True}

    def attacks(self, folder: Path) -> Attacks:
        """With what is known only once the jobs before it have run."""
        recipe = replace(self.recipe, constraints=self.constraints()) if self.constraints else self.recipe
        if self.tuning:
            tuned = PGD(step=self.tuning.notes["step"])
            recipe = replace(recipe, pgd=tuned) if recipe.pgd else replace(recipe, method=tuned)
        attacker = self.bench.attacker(self.subject, len(self.photos) * self.per_photo)
        examples = folder / "examples" if self.save else None
        return Attacks(self.subject, attacker, recipe, examples, self.oracle)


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
    audit = reduce(merged, (note.get("audit") for note in notes), None)
    return (
        subject.columns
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


def _gallery(attacker: Attacker, read: Read, examples: dict[int, np.ndarray]) -> pd.DataFrame:
    pixels, records = read.pixels, []
    for place, example in examples.items():
        change = example - as_unit(pixels[place])
        peak = float(np.abs(change).max()) or 1.0
        shown, brightened = for_the_eye(pixels[place])
        after = attacker.logits(torch.from_numpy(example[None]).to(attacker.device))
        records.append(
            {
                "file": read.photos[place].name,
                "original": as_levels(shown).tobytes(),
                "brightened": brightened,
                "change": (change * 127 / peak).round().astype(np.int8).tobytes(),
                "peak": peak,
                "fooled_as": int(after.argmax()),
            }
        )
    return pd.DataFrame(records)
