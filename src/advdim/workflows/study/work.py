"""`advdim study`: build the ladder, run the plan, and write the run."""

from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from advdim import devices
from advdim.analysis.curves import most_robust
from advdim.bounds.quantile import LEAST_FOR_INTERVAL
from advdim.data.collection import Collection, Photo
from advdim.data.ladder import Ladder
from advdim.data.pixels import as_levels, for_the_eye
from advdim.data.split import assign_splits
from advdim.errors import InputError
from advdim.jobs import attacking, denoising, results
from advdim.jobs.execution import Pool, execute
from advdim.jobs.job import Job, in_order
from advdim.jobs.tally import Tally
from advdim.jobs.thumbnails import thumbnails
from advdim.models.backbones import checked_backbone
from advdim.models.denoiser import load_denoiser
from advdim.models.origin import NETWORKS
from advdim.models.own_code import Code, own_backbone, own_defense
from advdim.runs.checkpoints import checkpoint_name
from advdim.runs.run import Run, replace_outputs, write_run
from advdim.workflows.dataset import describe, selected
from advdim.workflows.localize import work as localizing
from advdim.workflows.study import controls
from advdim.workflows.study.own_code import own_code
from advdim.workflows.study.plan import NETWORK, NetworkJobs, Plan
from advdim.workflows.study.settings import Objects, StudySettings

SHOWN_CLASSES = 6
USUAL_ACCURACY = 0.6  # on the lowest rung of a hard task
COVERAGE = 0.95  # of the sets that localize each class


def checked(
    settings: StudySettings, given: Collection | None, objects: Objects, device: torch.device
) -> tuple[StudySettings, Collection, list[int], dict[str, Code]]:
    """Settings, photos, rungs and code that are known to be good, so that no job fails hours in."""
    attacking.recipe_of(settings)
    if settings.denoiser.weights:
        load_denoiser(settings.denoiser.weights)
    code = own_code(settings, objects)
    backbones = list(dict.fromkeys(n if n in code else checked_backbone(n) for n in settings.backbones))
    collection, resolutions = selected(settings, settings.resolutions, given)
    assign_splits(collection.photos, [photo.digest for photo in collection.photos], settings.seed)
    if settings.explain and (len(resolutions) < 2 or settings.norm != "l2"):
        raise InputError(
            "explain compares resolutions in L2: it needs at least two of them, and the norm l2."
        )
    if collection.bands != 3 and (for_photos := sorted({"jpeg", "denoise"} & set(settings.regimes))):
        raise InputError(
            f"The regime {for_photos[0]} is for photos, and these have {collection.bands} bands."
        )
    with devices.seeded(0, device):
        for name, resolution in product(code, resolutions):
            if name in backbones:
                own_backbone(code[name], collection.classes, resolution, collection.bands)
            else:
                own_defense(code[name], resolution, collection.bands)
    # The controls are held against the standard network.
    regimes = list(dict.fromkeys(["standard"] * settings.explain + settings.regimes))
    return (
        settings.model_copy(update={"backbones": backbones, "regimes": regimes}),
        collection,
        resolutions,
        code,
    )


def networks_of(plan: Plan) -> list[NetworkJobs]:
    return [network for seed in plan.seeds for network in seed.networks]


def _name(network: NetworkJobs) -> tuple[str, str, int]:
    """The same for all its seeds."""
    return network.subject.model, network.subject.regime, network.subject.resolution


def first_jobs(plan: Plan) -> list[Job]:
    """All but the targeted attacks, which may wait for the choice of the most robust networks."""
    return in_order([job for n in networks_of(plan) for job in (n.training, *n.validation, *n.untargeted)])


def extra_jobs(plan: Plan) -> dict[str, list[list[Job]]]:
    """Further jobs, by the table that their rows make, in groups whose rows are shown whole or not at all."""
    settings, extras = plan.settings, dict[str, list[list[Job]]]()
    if settings.localize:
        volumes = localizing.conformal_jobs(plan.work, plan.ladder, COVERAGE, settings.seed)
        neighbors = localizing.separation_jobs(plan.work, plan.ladder, plan.tested, plan.device)
        extras |= {"localization": [[job] for job in volumes], "separation": [[job] for job in neighbors]}
    if settings.explain:
        of_all_seeds = defaultdict[tuple[str, int], list[Job]](list)
        for seed in plan.seeds:
            for control, jobs in controls.control_jobs(seed).items():
                of_all_seeds[control] += jobs
        extras["controls"] = list(of_all_seeds.values())
    return extras


def _each(extras: dict[str, list[list[Job]]]) -> list[Job]:
    return [job for groups in extras.values() for group in groups for job in group]


def all_jobs(plan: Plan) -> list[Job]:
    """Before the most robust networks are known, the first at each resolution stands in for them."""
    per_rung = len(plan.networks) // len(plan.ladder.rungs)
    aimed = networks_of(plan)[:: 1 if plan.settings.targeted_networks == "all" else per_rung]
    return in_order(first_jobs(plan) + [job for n in aimed for job in n.targeted] + _each(extra_jobs(plan)))


def _whole(networks: list[NetworkJobs], jobs: Callable[[NetworkJobs], list[Job]]) -> list[NetworkJobs]:
    """Those whose `jobs` are done for every seed: the seeds that happened to survive would mislead."""
    broken = {_name(n) for n in networks if not all(job.done for job in jobs(n))}
    return [n for n in networks if _name(n) not in broken]


def _with_seed(rows: pd.DataFrame, first: int) -> pd.DataFrame:
    """The jobs of the first seed write none."""
    if not len(rows):
        return rows
    seed = rows.pop("seed").fillna(first).astype(int) if "seed" in rows else first
    rows.insert(list(rows).index("resolution"), "seed", seed)
    return rows


def too_small(plan: Plan) -> list[str]:
    """A sentence, if the test photos may be too few for the upper end of an MSE90's interval."""
    count = len(plan.tested)
    if count * USUAL_ACCURACY >= LEAST_FOR_INTERVAL:
        return []
    needs = f"The interval of an MSE90 needs {LEAST_FOR_INTERVAL} test photos that a network gets right"
    outcome = (
        "None will have a whole interval"
        if count < LEAST_FOR_INTERVAL
        else f"That takes an accuracy of {LEAST_FOR_INTERVAL / count:.0%}"
    )
    cure = "Raise --limit" if count < len(plan.ladder.photos("test")) else "Give it more photos"
    return [f"{needs}, and this study attacks {count}. {outcome}. {cure}."]


def study_into(folder: Path, plan: Plan, pool: Pool, tally: Tally) -> Run:
    settings, extras = plan.settings, extra_jobs(plan)
    failures = execute(first_jobs(plan), pool, tally=tally)
    finished = _whole(networks_of(plan), lambda n: n.validation + n.untargeted)
    validation = _with_seed(results.stacked([results.gather(n.validation) for n in finished]), plan.seed)
    chosen = {n.subject.resolution: (n.subject.model, n.subject.regime) for n in finished}
    if len(validation):
        chosen |= most_robust(validation, results.stacked([results.gather(n.untargeted) for n in finished]))
    best = [n for n in finished if chosen[n.subject.resolution] == (n.subject.model, n.subject.regime)]
    aimed = finished if settings.targeted_networks == "all" else best
    later = [job for n in aimed for job in n.targeted] + _each(extras)
    failures |= execute([job for job in in_order(later) if job.name not in failures], pool, tally=tally)
    aimed = _whole(aimed, lambda n: n.targeted)

    def own_jobs(network: NetworkJobs) -> list[Job]:
        return network.untargeted + (network.targeted if network in aimed else [])

    parts = [results.gather(n.untargeted) for n in finished] + [results.gather(n.targeted) for n in aimed]
    attacks = [job for n in finished for job in own_jobs(n)]
    samples = results.publish_examples(folder, [n.subject for n in finished], attacks, results.stacked(parts))

    summary: dict[str, Any] = {
        "settings": plan.resolved_settings(),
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
        name = f"{NETWORKS}/{checkpoint_name(*_name(network), subject.seed)}"
        files.append(results.publish(network.training.folder / NETWORK, folder / name))
        about = {"seed": subject.seed or plan.seed, "checkpoint": name, "training": network.training.notes}
        about |= {"pgd_step": network.tuning.notes["step"]} if network.tuning else {}
        summary["networks"].append(attacking.diagnostics(subject, own_jobs(network)) | about)
    if "denoise" in settings.regimes and plan.denoiser.done:
        files.append(
            results.publish(plan.denoiser.folder / denoising.FILE, folder / NETWORKS / denoising.FILE)
        )
        summary["denoiser"] = plan.denoiser.notes
    replace_outputs(folder, NETWORKS, files)

    samples = _with_seed(samples, plan.seed)
    tables = {
        "samples": samples,
        "thumbnails": thumbnails([n.subject for n in best], plan.tested, samples, settings.norm),
        "validation": validation,
        "split": results.split_table(plan.ladder.collection.photos),
        "gallery": results.stacked(
            [results.gather(n.untargeted, "gallery") for n in best if n.subject.seed is None]
        ),
        "ladder": _examples(plan.ladder),
    }
    for name, groups in extras.items():
        tables[name] = results.stacked([results.gather(group) for group in groups])
    if "controls" in tables:
        summary["explained"] = plan.label(settings.backbones[0])
        tables["controls"] = _with_seed(tables["controls"], plan.seed)
    return write_run(folder, "study", summary, tables)


def _examples(ladder: Ladder) -> pd.DataFrame:
    firsts = list({photo.label: photo for photo in reversed(ladder.photos("train"))}.values())[::-1]

    def shown(photo: Photo, resolution: int) -> bytes:
        return as_levels(for_the_eye(ladder.rungs[resolution][ladder.rows_of([photo])])[0]).tobytes()

    return pd.DataFrame(
        {"label": photo.label, "resolution": resolution, "pixels": shown(photo, resolution)}
        for photo in firsts[:SHOWN_CLASSES]
        for resolution in ladder.rungs
    )
