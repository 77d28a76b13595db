from typing import Annotated

from typer import Option

from advdim.cli import options as o
from advdim.cli.output import run_workflow


def localize(
    images: o.Images,
    out: o.Out = None,
    resolutions: Annotated[str | None, Option(metavar="32,48", help="Default: 32,48,64,96.")] = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="conformal (default), or pca-box, the paper's.")
    ] = None,
    coverage: Annotated[float | None, Option(help="Of the conformal ellipsoid. Default: 0.95.")] = None,
    samples: Annotated[
        int | None, Option(metavar="N", help="Augmented images for each class's box. Default: 30000.")
    ] = None,
    whole_samples: Annotated[
        int | None, Option(metavar="N", help="In each subsample of the whole set. Default: 35000.")
    ] = None,
    subsamples: Annotated[int | None, Option(metavar="N", help="Of the whole set. Default: 10.")] = None,
    preset: o.Preset = None,
    classes: o.Classes = None,
    per_class: o.PerClass = None,
    label_column: o.LabelColumn = None,
    fit: o.Fit = None,
    device: o.Device = None,
    seed: o.Seed = None,
    json: o.Json = False,
    verbose: o.Verbose = None,
) -> None:
    """Estimate how localized and how separated the classes are."""
    run_workflow("run_localize", locals())
