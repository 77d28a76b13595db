"""`advdim subspace`: attack inside subspaces, and record what the theory needs to predict the outcome."""

import math
from pathlib import Path
from typing import Any

from advdim import devices
from advdim.jobs import attacking, results
from advdim.jobs.execution import execute
from advdim.jobs.workbench import Workbench
from advdim.runs.run import Run, replace_outputs, write_run
from advdim.workflows.subspace import families
from advdim.workflows.subspace.rung import Rung
from advdim.workflows.subspace.settings import SubspaceSettings
from advdim.workflows.subspace.universal import FILE, universal_job
from advdim.workflows.target.target import Target

FITTING_IMAGES = 200


def rungs_of(settings: SubspaceSettings, target: Target) -> list[Rung]:
    bench = Workbench()
    return [Rung(settings, target, resolution, bench) for resolution in target.resolutions]


def subspace_into(
    folder: Path, work: Path, settings: SubspaceSettings, target: Target, rungs: list[Rung]
) -> Run:
    targets = attacking.choose_targets(settings.targets, len(target.class_names), settings.seed)
    plans = [
        [(experiment, *rung.jobs(work, experiment, targets)) for experiment in rung.experiments]
        for rung in rungs
    ]
    universal = {rung.subject.resolution: universal_job(work, rung) for rung in rungs if rung.spare}
    jobs = [job for plan in plans for _, attacks, alignment in plan for job in (*attacks, alignment)]
    failures = execute([*jobs, *universal.values()], strict=True)

    parts, networks, skipped = [], [], dict[str, str]()
    for rung, plan in zip(rungs, plans, strict=True):
        for experiment, attacks, alignment in plan:
            rows, geometry = results.gather(attacks), results.gather([alignment])
            if len(rows) and len(geometry):
                about = {name: getattr(experiment, name) for name in ("family", "k", "draw", "law")}
                parts.append(rows.assign(**about).merge(geometry, on="file"))
                skipped |= results.skipped_by(attacks)
        networks.append(
            attacking.diagnostics(rung.subject, [job for _, attacks, _ in plan for job in attacks])
        )
    saved = [
        results.publish(job.folder / FILE, folder / f"universal-{r}.npy")
        for r, job in universal.items()
        if job.done
    ]
    replace_outputs(folder, "universal", saved)

    about = target.describe(skipped) | {"fitting_images": len(rungs[0].spare)}
    used = [experiment for rung in rungs for experiment in rung.experiments]
    summary: dict[str, Any] = {
        "settings": families.resolved(settings, used, [math.prod(rung.subject.shape) for rung in rungs]),
        "device": devices.describe(target.device),
        "data": about,
    }
    summary |= {"targets": targets, "networks": networks, "failures": failures}
    tables = {
        "samples": results.stacked(parts),
        "universal": results.stacked([results.gather([job]) for job in universal.values()]),
    }
    return write_run(folder, "subspace", summary, tables)
