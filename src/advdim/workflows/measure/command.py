"""`advdim.measure`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from advdim.report.build import write_report
from advdim.runs.folder import claimed
from advdim.runs.gate import open_baseline
from advdim.runs.run import Run
from advdim.runs.verdict import withdraw
from advdim.settings.common import OUTSIDE, validated
from advdim.workflows.arguments import named
from advdim.workflows.measure.settings import MeasureSettings
from advdim.workflows.place import photo_paths, run_folder


def measure(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    oracle: str | Callable[..., Any] | None = None,
    **options: Any,
) -> Run:
    """Attack `model`, a name or an object, on `images` at each resolution.

    `images` is a path, a tensor, an array, a list, a Dataset, a DataLoader or the result of `load_images`.
    `labels` are for those that bring none. `transform` may be a function from a PIL image to pixels in [0,1].
    `oracle` is a labelling function from images to classes, which the error-region risk needs.
    `method` may be whatever `advdim.attack` takes.
    """
    if out := options.get("out"):  # first of all, since even the arguments may be bad
        withdraw(Path(out).expanduser())
    function = oracle if callable(oracle) else None
    method = None if isinstance(options.get("method"), str) else options.pop("method", None)
    options |= {"method": OUTSIDE} if method else {}
    model, transform, options = named(model, images, options | {"oracle": None if function else oracle})
    names = [str(options.get(key) or "") for key in ("model", "weights", "images")]
    folder = run_folder("measure", out, *names)
    if not out:
        withdraw(folder)
    settings = validated(MeasureSettings, options)
    baseline = open_baseline(settings, folder)

    from advdim.jobs.cluster import pool_for
    from advdim.workflows.measure.work import measure_into
    from advdim.workflows.target.preparing import prepared

    with (
        prepared(settings, model, images, labels, transform, spare=48 * (settings.step == "tune")) as target,
        claimed(folder, "measure", photo_paths(target.collection)) as claim,
        pool_for(settings, target.device, claim.work, [target.photos[0].path]) as pool,
    ):
        run = measure_into(claim.draft, claim.work, settings, target, function, method, pool, baseline)
        return claim.publish(write_report(run))
