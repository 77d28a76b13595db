from typing import Annotated

from typer import Option

from advdim.cli import options as o
from advdim.cli.output import run_workflow


def subspace(
    model: o.Model,
    images: o.Images,
    out: o.Out = None,
    resolutions: o.Sizes = None,
    limit: Annotated[
        int | None, Option(metavar="N", help="Attack N images, stratified by class. Default: 64.")
    ] = None,
    families: Annotated[
        str | None,
        Option(metavar="A,B", help="random, pixels, dct, upsampled, eigen (these by default), patch."),
    ] = None,
    k: Annotated[
        str | None,
        Option("--k", metavar="12,48", help="Sizes of the subspaces. Default: 12,48,192,768,3072."),
    ] = None,
    draws: Annotated[int | None, Option(metavar="N", help="Of each random subspace. Default: 3.")] = None,
    mask: Annotated[
        str | None, Option(metavar="FILE", help="An image whose bright pixels may change.")
    ] = None,
    basis: Annotated[
        str | None, Option(metavar="FILE", help="An (n, k) .npy matrix of orthonormal columns.")
    ] = None,
    surrogate: Annotated[
        str | None, Option(metavar="MODEL", help="Fit the eigenvectors on this model's gradients.")
    ] = None,
    unbounded: Annotated[
        bool | None, Option("--unbounded", help="Let images leave [0,1], as the theory does.")
    ] = None,
    budget: Annotated[
        float | None,
        Option(metavar="RADIUS", help="In L2, for the smallest k and the universal perturbation."),
    ] = None,
    rate: Annotated[float | None, Option(help="The fooling rate wanted. Default: 0.9.")] = None,
    delta: Annotated[float | None, Option(help="Of (alpha, delta)-viability. Default: 0.05.")] = None,
    targets: o.Targets = None,
    weights: o.Weights = None,
    classes: o.ModelClasses = None,
    split: o.Split = None,
    label_column: o.LabelColumn = None,
    mean: o.Mean = None,
    std: o.Std = None,
    fit: o.ModelFit = None,
    transform: o.Transform = None,
    method: o.Method = None,
    effort: o.Effort = None,
    queries: o.Queries = None,
    allow_chance: o.AllowChance = None,
    device: o.Device = None,
    seed: o.Seed = None,
    json: o.Json = False,
    verbose: o.Verbose = None,
) -> None:
    """Find how few dimensions an attacker needs."""
    run_workflow("run_subspace", locals())
