"""`advdim study`: build the ladder, run the plan, and write the run."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch

from advdim import devices
from advdim.analysis.curves import most_robust
from advdim.data.collection import Collection
from advdim.data.ladder import Ladder
from advdim.data.split import assign_splits
from advdim.errors import InputError
from advdim.jobs import attacking, denoising, results
from advdim.jobs.execution import Pool, execute
from advdim.jobs.job import Job, in_order
from advdim.models.backbones import checked_backbone
from advdim.models.denoiser import load_denoiser
from advdim.runs.checkpoints import NETWORKS, checkpoint_name
from advdim.runs.run import Run, replace_outputs, write_run
from advdim.workflows.dataset import describe, selected
from advdim.workflows.localize import work as localizing
from advdim.workflows.study import controls
from advdim.workflows.study.plan import NETWORK, NetworkJobs, Plan
from advdim.workflows.study.settings import StudySettings

SHOWN_CLASSES = 6


def checked(
    settings: StudySettings, given: Collection | None
) -> tuple[StudySettings, torch.device, Collection, list[int]]:
    """Settings, device, photos and rungs that are known to be good, so that no job fails on them hours in."""
    attacking.recipe_of(settings)
    device = devices.resolve(settings.device)
    if settings.denoiser.weights:
        load_denoiser(settings.denoiser.weights)
    backbones = list(dict.fromkeys(map(checked_backbone, settings.backbones)))
    collection, resolutions = selected(settings, settings.resolutions, given)
    assign_splits(collection.photos, [photo.digest for photo in collection.photos], settings.seed)
    if settings.explain and (len(resolutions) < 2 or settings.norm != "l2"):
        raise InputError(
            "explain compares resolutions in L2: it needs at least two of them, and the norm l2."
        )
    # The controls are held against the standard network.
    regimes = list(dict.fromkeys(["standard"] * settings.explain + settings.regimes))
    return (
        settings.model_copy(update={"backbones": backbones, "regimes": regimes}),
        device,
        collection,
        resolutions,
    )


def first_jobs(plan: Plan) -> list[Job]:
    """All but the targeted attacks, which may wait for the choice of the most robust networks."""
    return in_order([job for n in plan.networks for job in (n.training, *n.validation, *n.untargeted)])


def extra_jobs(plan: Plan) -> dict[str, list[Job]]:
    """Further jobs, by the name of the table that their rows make."""
    extras = localizing.jobs_for_study(plan) if plan.settings.localize else {}
    return extras | ({"controls": controls.control_jobs(plan)} if plan.settings.explain else {})


def all_jobs(plan: Plan) -> list[Job]:
    """Before the most robust networks are known, the first at each resolution stands in for them."""
    per_rung = len(plan.networks) // len(plan.ladder.rungs)
    aimed = plan.networks[:: 1 if plan.settings.targeted_networks == "all" else per_rung]
    extras = [job for jobs in extra_jobs(plan).values() for job in jobs]
    return in_order(first_jobs(plan) + [job for n in aimed for job in n.targeted] + extras)


def study_into(folder: Path, plan: Plan, pool: Pool) -> Run:
    settings, networks, extras = plan.settings, plan.networks, extra_jobs(plan)
    failures = execute(first_jobs(plan), pool)
    finished = [n for n in networks if all(job.done for job in (*n.validation, *n.untargeted))]
    validation = results.stacked([results.gather(n.validation) for n in finished])
    chosen = {n.subject.resolution: (n.subject.model, n.subject.regime) for n in finished}
    chosen |= most_robust(validation) if len(validation) else {}
    best = [n for n in finished if chosen[n.subject.resolution] == (n.subject.model, n.subject.regime)]
    aimed = finished if settings.targeted_networks == "all" else best
    later = [job for n in aimed for job in n.targeted] + [job for jobs in extras.values() for job in jobs]
    failures |= execute([job for job in in_order(later) if job.name not in failures], pool)

    def own_jobs(network: NetworkJobs) -> list[Job]:
        return network.untargeted + (network.targeted if network in aimed else [])

    parts = [results.gather(n.untargeted) for n in finished] + [results.gather(n.targeted) for n in aimed]
    attacks = [job for n in finished for job in own_jobs(n)]
    samples = results.publish_examples(folder, [n.subject for n in finished], attacks, results.stacked(parts))

    summary: dict[str, Any] = {
        "settings": settings.model_dump(),
        "device": devices.describe(plan.device),
        "data": describe(settings.images, plan.ladder),
        "targets": plan.targets,
        "most_robust": {resolution: list(names) for resolution, names in chosen.items()},
        "networks": [],
        "failures": failures,
    }
    files = []
    for network in finished:
        subject = network.subject
        name = f"{NETWORKS}/{checkpoint_name(subject.model, subject.regime, subject.resolution)}"
        files.append(results.publish(network.training.folder / NETWORK, folder / name))
        about = {"checkpoint": name, "training": network.training.notes}
        about |= {"pgd_step": network.tuning.notes["step"]} if network.tuning else {}
        summary["networks"].append(attacking.diagnostics(subject, own_jobs(network)) | about)
    if "denoise" in settings.regimes and plan.denoiser.done:
        files.append(
            results.publish(plan.denoiser.folder / denoising.FILE, folder / NETWORKS / denoising.FILE)
        )
        summary["denoiser"] = plan.denoiser.notes
    replace_outputs(folder, NETWORKS, files)

    tables = {
        "samples": samples,
        "validation": validation,
        "split": split_table(plan.ladder),
        "gallery": results.stacked([results.gather(n.untargeted, "gallery") for n in best]),
        "ladder": _examples(plan.ladder),
    }
    for name, jobs in extras.items():
        by_title: dict[str, list[Job]] = {}
        for job in jobs:
            by_title.setdefault(job.name.partition(", images ")[0], []).append(job)
        tables[name] = results.stacked([results.gather(group) for group in by_title.values()])
    return write_run(folder, "study", summary, tables)


def split_table(ladder: Ladder) -> pd.DataFrame:
    return pd.DataFrame(
        {"file": p.name, "label": p.label, "split": p.split, "digest": p.digest}
        for p in ladder.collection.photos
    )


def _examples(ladder: Ladder) -> pd.DataFrame:
    firsts = list({photo.label: photo for photo in reversed(ladder.photos("train"))}.values())[::-1]
    return pd.DataFrame(
        {"label": photo.label, "resolution": resolution, "pixels": rung[ladder.rows_of([photo])].tobytes()}
        for photo in firsts[:SHOWN_CLASSES]
        for resolution, rung in ladder.rungs.items()
    )
