from typing import Annotated

from typer import Option

from advdim.cli import options as o
from advdim.cli.output import run_workflow


def measure(
    model: o.Model,
    images: o.Images,
    out: o.Out = None,
    resolutions: o.Sizes = None,
    limit: o.Limit = None,
    targets: o.Targets = None,
    fail_under: Annotated[
        float | None,
        Option(metavar="MSE", help="Gate: MSE90 over all photos must be at least this at every resolution."),
    ] = None,
    min_accuracy: Annotated[
        float | None, Option(metavar="SHARE", help="Gate: accuracy must be at least this, such as 0.9.")
    ] = None,
    baseline: Annotated[
        str | None,
        Option(metavar="RUN", help="Gate: accuracy and robustness must be no worse than in this run."),
    ] = None,
    allow_black_box: Annotated[
        bool | None,
        Option("--allow-black-box", help="Let a gate judge a model with no gradient, on loose distances."),
    ] = None,
    weights: o.Weights = None,
    classes: o.ModelClasses = None,
    split: o.Split = None,
    label_column: o.LabelColumn = None,
    mean: o.Mean = None,
    std: o.Std = None,
    fit: o.ModelFit = None,
    transform: o.Transform = None,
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
    """Measure how small a change fools your model."""
    run_workflow("measure", locals() | {"denoiser": denoiser and {"weights": denoiser}})
