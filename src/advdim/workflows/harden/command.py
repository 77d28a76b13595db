"""`advdim.run_harden`."""

from pathlib import Path
from typing import Any

from advdim.errors import InputError
from advdim.jobs.job import forget_results
from advdim.report.build import write_report
from advdim.runs.folder import claimed
from advdim.runs.run import Run
from advdim.settings.declaring import validated
from advdim.settings.typed import show_budget
from advdim.startup import loading_libraries
from advdim.workflows.arguments import named
from advdim.workflows.harden.settings import HardenSettings
from advdim.workflows.place import photo_paths, run_folder


def run_harden(model: Any, images: Any, labels: Any = None, **options: Any) -> Run:
    """Harden `model`, a name or an object, write it to a run folder, and attack it on held-out photos."""
    model, transform, options = named(model, images, options)
    settings = validated(HardenSettings, options)
    sources = settings.model, settings.weights or ""
    size = show_budget(settings.sigma or settings.budget).replace("/", "-")
    budget = f"{'sigma' if settings.sigma else settings.norm}-{size}"
    folder = run_folder("harden", settings.out, *sources, settings.images, budget)

    with loading_libraries():
        from advdim.data.images import Images
        from advdim.smoothing.sampling import ceiling, ceiling_sentence
        from advdim.training.trainable import check_trainable
        from advdim.workflows.harden.work import harden_into
        from advdim.workflows.record import record_of_models
        from advdim.workflows.target.preparing import Candidate, prepared
        from advdim.workflows.target.sampling import Wanted

    if settings.smoothing and settings.budget >= ceiling(settings.smoothing):
        raise InputError(f"{ceiling_sentence(settings.smoothing)} Lower --eps, or raise --sigma or --draws.")
    images = images.for_training() if isinstance(images, Images) else images
    candidates = [Candidate(settings.model, settings, model, transform)]
    with prepared(candidates, images, labels, Wanted("all", to_train=True)) as (target,):
        check_trainable(target.model)
        if not target.outputs:
            raise InputError("Hardening needs the class of each photo: a folder for each, or a label file.")
        inputs = [*photo_paths(target.collection), *(Path(name).expanduser() for name in sources if name)]
        record = record_of_models(candidates, [target], images=images, labels=labels)
        with claimed(folder, "harden", inputs) as claim:
            if not target.source:
                forget_results(claim.work)
            return claim.publish(write_report(record.added_to(harden_into(claim, settings, target, images))))
