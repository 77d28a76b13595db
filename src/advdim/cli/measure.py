from itertools import takewhile
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from advdim.cli import options as o
from advdim.cli.output import run_workflow

OWN = ("weights", "classes", "mean", "std", "fit", "transform")  # given once, or once for each model
Weights = Annotated[list[str] | None, o.WEIGHTS]
Classes = Annotated[list[str] | None, o.MODEL_CLASSES]
Mean = Annotated[list[str] | None, o.MEAN]
Std = Annotated[list[str] | None, o.STD]
Fit = Annotated[list[str] | None, o.MODEL_FIT]
Transform = Annotated[list[str] | None, o.TRANSFORM]


def measure(
    sources: Annotated[
        list[str],
        Argument(
            metavar="MODEL... IMAGES",
            help=f"MODEL: {o.MODEL_FORMS} Several are compared. IMAGES: {o.IMAGE_FORMS}",
        ),
    ],
    out: o.Out = None,
    resolutions: o.Sizes = None,
    limit: o.Limit = None,
    targets: o.Targets = None,
    eps: Annotated[
        str | None, Option(metavar="4/255,8/255", help="Give robust accuracy at these budgets, in --norm.")
    ] = None,
    certify: Annotated[
        bool | None,
        Option("--certify", help="Also certify and attack the model smoothed with Gaussian noise."),
    ] = None,
    sigma: Annotated[
        float | None,
        Option(metavar="SIZE", help="The noise of --certify, for pixels in [0,1]. Default: 0.25."),
    ] = None,
    draws: Annotated[
        int | None, Option(metavar="N", help="Draws of noise for each certificate. Default: 10,000.")
    ] = None,
    fail_under: Annotated[
        float | None,
        Option(metavar="MSE", help="Gate: MSE90 over all photos must be at least this at every resolution."),
    ] = None,
    min_accuracy: Annotated[
        float | None, Option(metavar="SHARE", help="Gate: accuracy must be at least this, such as 0.9.")
    ] = None,
    min_class_accuracy: Annotated[
        float | None, Option(metavar="SHARE", help="Gate: the accuracy of every class must be at least this.")
    ] = None,
    min_robust_accuracy: Annotated[
        float | None,
        Option(metavar="SHARE", help="Gate: robust accuracy must be at least this at every budget of --eps."),
    ] = None,
    min_certified_accuracy: Annotated[
        float | None,
        Option(metavar="SHARE", help="Gate: with --certify, at least this must be certified at every --eps."),
    ] = None,
    baseline: Annotated[
        str | None,
        Option(
            metavar="RUN", help="Gate: accuracy, and robustness in --norm, must be no worse than in this run."
        ),
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(metavar="SHARE", help="The loss against --baseline that is accepted. Default: 0.01."),
    ] = None,
    allow_black_box: Annotated[
        bool | None,
        Option("--allow-black-box", help="Let a gate judge a model with no gradient, on loose distances."),
    ] = None,
    weights: Weights = None,
    classes: Classes = None,
    split: o.Split = None,
    label_column: o.LabelColumn = None,
    mean: Mean = None,
    std: Std = None,
    fit: Fit = None,
    transform: Transform = None,
    defense: Annotated[
        str | None, Option(metavar="jpeg|denoise", help="Put a defense in front of the model.")
    ] = None,
    jpeg_quality: o.JpegQuality = None,
    denoiser: o.Denoiser = None,
    method: o.Method = None,
    norm: o.Norm = None,
    effort: o.Effort = None,
    step: o.Step = None,
    queries: o.Queries = None,
    compare_pgd: o.ComparePgd = None,
    eight_bit: o.EightBit = None,
    save_examples: o.SaveExamples = None,
    oracle: Annotated[
        str | None,
        Option(metavar="file.py:function", help="A labelling function, for the error-region risk."),
    ] = None,
    allow_chance: o.AllowChance = None,
    device: o.Device = None,
    ray: o.Ray = None,
    seed: o.Seed = None,
    json: o.Json = False,
    verbose: o.Verbose = None,
) -> None:
    """Measure how small a change fools your model, or several on the same photos.

    With several models, give --weights, --classes, --mean, --std, --fit or --transform once for each, in
    order, with "" for a model's own. Given once, all but --weights apply to every model.
    """
    options: dict[str, Any] = locals() | {"denoiser": denoiser and {"weights": denoiser}}
    *models, images = options.pop("sources")
    if not models:
        raise BadParameter(f"expected MODEL and IMAGES, got only {images!r}.")
    options |= {name: _by_place(name, options[name], len(models)) for name in OWN}
    run_workflow("measure", options, models, images)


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
    from advdim.workflows.measure.models import folder_names

    words = list(takewhile(lambda word: not word.startswith("-"), given.get("sources") or ()))
    weights = [*(given.get("weights") or ()), *[""] * len(words)]
    return folder_names(list(zip(words[:-1], weights, strict=False)), words[-1]) if words[1:] else words
