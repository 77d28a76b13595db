from itertools import takewhile
from typing import Annotated, Any

from typer import Argument, BadParameter

from advdim.cli import options as o
from advdim.cli.declared import options_of
from advdim.cli.output import run_workflow
from advdim.workflows.measure.models import OWN, folder_names
from advdim.workflows.measure.settings import MeasureSettings

Sources = Annotated[
    list[str],
    Argument(
        metavar="MODEL... IMAGES",
        help=f"MODEL: {o.MODEL_FORMS} Several are compared. IMAGES: {o.IMAGE_FORMS}",
    ),
]


@options_of(MeasureSettings, repeated=OWN)
def measure(sources: Sources, *, json: o.Json = False, verbose: o.Verbose = None, **options: Any) -> None:
    """Measure how small a change fools your model, or several on the same photos.

    With several models, give --weights, --classes, --mean, --std, --fit or --transform once for each, in
    order, with "" for a model's own. Given once, all but --weights apply to every model.
    """
    *models, images = sources
    if not models:
        raise BadParameter(f"expected MODEL and IMAGES, got only {images!r}.")
    options |= {name: _by_place(name, options[name], len(models)) for name in OWN if name in options}
    run_workflow("measure", models, images, as_json=json, **options)


def _by_place(name: str, values: list[str] | None, count: int) -> Any:
    if not values or len(values) == 1:
        return values[0] if values else None
    if len(values) != count:
        raise BadParameter(
            f"--{name} is given {len(values)} times. Give it once, or once for each model ({count})."
        )
    return {place: value for place, value in enumerate(values) if value}


def folder_sources(given: dict[str, Any]) -> list[str]:
    """What names the default folder, from a command line that may be mistyped.

    An unknown option lands among the arguments, with its value.
    """
    words = list(takewhile(lambda word: not word.startswith("-"), given.get("sources") or ()))
    weights = [*(given.get("weights") or ()), *[""] * len(words)]
    return folder_names(list(zip(words[:-1], weights, strict=False)), words[-1]) if words[1:] else words
