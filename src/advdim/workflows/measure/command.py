"""`advdim.measure`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from advdim.report.build import write_report
from advdim.runs.baseline import open_baseline
from advdim.runs.folder import claimed
from advdim.runs.run import Run
from advdim.settings.common import OUTSIDE
from advdim.settings.declaring import validated
from advdim.startup import loading_libraries
from advdim.workflows.arguments import name_of_images, named
from advdim.workflows.measure.models import by_name, folder_names
from advdim.workflows.measure.settings import MeasureSettings
from advdim.workflows.measure.withdrawing import withdraw
from advdim.workflows.place import photo_paths, run_folder


def measure(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    oracle: str | Callable[..., Any] | None = None,
    **options: Any,
) -> Run:
    """Attack `model` on `images` at each resolution, and write a run folder with a report.

    Args:
        model: A name or an object. A list of models, or a dict from names to models, is compared on the same
            photos. `weights`, `mean`, `std`, `classes`, `transform` and `fit` may then be dicts too, by a
            model's name or its place from 0.
        images: A path, a tensor, an array, a list, a Dataset, a DataLoader or the result of `load_images`.
        labels: For images that bring none.
        oracle: A function from images to their true classes, which the error-region risk needs.
        options: Those of `advdim measure`, with underscores. `transform` may be a function from a PIL image
            to pixels in [0,1], and `method` whatever `advdim.attack` takes.
    """
    if out := options.get("out"):  # first of all, since even the arguments may be bad
        withdraw(Path(out).expanduser(), options.get("baseline"))
    function = oracle if callable(oracle) else None
    method = None if isinstance(options.get("method"), str) else options.pop("method", None)
    options |= {"method": OUTSIDE} if method else {}
    options |= {"oracle": None if function else oracle}
    models = by_name(model, options)
    sources = [(given, own.get("weights")) for given, own in models.values()]
    folder = run_folder("measure", out, *folder_names(sources, name_of_images(images)))
    if not out:
        withdraw(folder, options.get("baseline"))
    checked = []
    for name, (given, own) in models.items():
        module, transform, own = named(given, images, own)
        settings = validated(MeasureSettings, own)
        checked.append((name, settings, module, transform))
    baseline = open_baseline(settings.baseline) if settings.baseline else None

    with loading_libraries():
        from advdim.jobs.attacking import TUNING_IMAGES
        from advdim.jobs.cluster import pool_for
        from advdim.workflows.measure.work import measure_into
        from advdim.workflows.record import record_of_models
        from advdim.workflows.target.preparing import Candidate, prepared
        from advdim.workflows.target.sampling import Wanted

    candidates = [Candidate(*parts) for parts in checked]
    wanted = Wanted(settings.split, settings.limit, TUNING_IMAGES if settings.step == "tune" else 0)
    with (
        prepared(candidates, images, labels, wanted) as targets,
        claimed(folder, "measure", photo_paths(targets[0].collection)) as claim,
        pool_for(settings, targets[0].device, claim.work, [targets[0].photos[0].path]) as pool,
    ):
        record = record_of_models(
            candidates, targets, images=images, labels=labels, oracle=function, method=method
        )
        run = measure_into(claim.draft, claim.work, targets, function, method, pool, baseline)
        return claim.publish(write_report(record.added_to(run)))
