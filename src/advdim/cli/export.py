from dataclasses import asdict
from typing import Annotated

from typer import Option

from advdim.cli import options as o
from advdim.cli.output import print_json, quietly


def export(
    model: o.Model,
    out: Annotated[
        str, Option(metavar="FILE", help="Its ending is the format: .safetensors, .pt2 or .onnx.")
    ],
    weights: o.Weights = None,
    classes: o.ModelClasses = None,
    resolution: Annotated[
        str | None, Option(metavar="224|48x64", help="The input's size in px. By default the model's own.")
    ] = None,
    mean: o.Mean = None,
    std: o.Std = None,
    images: Annotated[
        str | None, Option(metavar="PHOTOS", help="Also check the file's outputs on a sample of these.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is in the way.")] = False,
    json: o.Json = False,
    verbose: o.Verbose = None,
) -> None:
    """Write a model as a file that loads without advdim."""
    from advdim.settings.typed import as_items, as_numbers, with_sizes
    from advdim.workflows.target.preparing import read_class_names

    (size,) = with_sizes({"resolutions": [resolution]}).get("sizes", [resolution])
    done = quietly(
        "export",
        model,
        out,
        weights=weights,
        classes=read_class_names(as_items(classes)),
        resolution=int(size) if str(size).isdecimal() else size,
        mean=as_numbers(mean),
        std=as_numbers(std),
        images=images,
        overwrite=overwrite,
    )
    if json:
        print_json(asdict(done) | {"path": str(done.path)})
        return
    names = f"{len(done.classes)} class names" if done.classes else "no class names (see --classes)"
    print(
        f"Wrote {done.path}, for images of {'x'.join(map(str, done.input_size))}, with {names}. On "
        f"{done.checked} images its scores differ from the model's by at most {done.difference:.1e} of the "
        "largest."
    )
