from typing import Annotated

from typer import Option

from advdim.cli import options as o
from advdim.cli.output import run_workflow


def harden(
    model: o.Model,
    images: o.Images,
    eps: Annotated[
        str, Option(metavar="SIZE", help="The size of change to withstand, in --norm, such as 0.5 or 4/255.")
    ],
    norm: Annotated[str | None, Option(metavar="l2|linf", help="The norm of --eps. Required.")] = None,
    out: o.Out = None,
    resolutions: Annotated[
        str | None,
        Option("--resolution", "--resolutions", metavar="64|48x64", help="Default: the model's own."),
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Default: 10, or up to 40 on few photos.")] = None,
    learning_rate: Annotated[
        float | None, Option(metavar="RATE", help="AdamW's peak. Default: from the model's layers.")
    ] = None,
    mirror: Annotated[
        bool | None, Option("--mirror", help="Also train on mirror images, if that keeps every class.")
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", help="Attack at most N held-out photos. Default: 500.")
    ] = None,
    weights: o.Weights = None,
    classes: o.ModelClasses = None,
    label_column: o.LabelColumn = None,
    mean: o.Mean = None,
    std: o.Std = None,
    fit: o.ModelFit = None,
    transform: o.Transform = None,
    allow_chance: o.AllowChance = None,
    device: o.Device = None,
    seed: o.Seed = None,
    json: o.Json = False,
    verbose: o.Verbose = None,
) -> None:
    """Fine-tune a copy of your model against attacks, and see whether it helped."""
    run_workflow("run_harden", locals())
