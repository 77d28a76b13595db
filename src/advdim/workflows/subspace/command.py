"""`advdim.run_subspace`."""

from typing import Any

from advdim.jobs.job import forget_results
from advdim.report.build import write_report
from advdim.runs.folder import claimed
from advdim.runs.run import Run
from advdim.settings.declaring import validated
from advdim.startup import loading_libraries
from advdim.workflows.arguments import named
from advdim.workflows.place import photo_paths, run_folder
from advdim.workflows.subspace.settings import SubspaceSettings


def run_subspace(model: Any, images: Any, labels: Any = None, **options: Any) -> Run:
    """Attack `model` inside subspaces of several sizes, and hold the results against the theory."""
    model, transform, options = named(model, images, options)
    settings = validated(SubspaceSettings, options)
    folder = run_folder("subspace", settings.out, settings.model, settings.weights or "", settings.images)

    with loading_libraries():
        from advdim.workflows.record import record_of_models
        from advdim.workflows.subspace import work as subspace
        from advdim.workflows.target.preparing import Candidate, prepared
        from advdim.workflows.target.reuse import source_key
        from advdim.workflows.target.sampling import Wanted

    candidates = [Candidate(settings.model, settings, model, transform)]
    wanted = Wanted(settings.split, settings.limit, subspace.FITTING_IMAGES)
    with prepared(candidates, images, labels, wanted) as (target,):
        rungs = subspace.rungs_of(settings, target)
        record = record_of_models(candidates, [target], images=images, labels=labels)
        with claimed(folder, "subspace", photo_paths(target.collection)) as claim:
            if not target.source or (settings.surrogate and not source_key(settings.surrogate)):
                forget_results(claim.work)
            run = subspace.subspace_into(claim.draft, claim.work, settings, target, rungs)
            return claim.publish(write_report(record.added_to(run)))
