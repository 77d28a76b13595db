from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from advdim.cli import options as o
from advdim.cli.declared import options_of
from advdim.cli.output import print_json, quietly
from advdim.settings.common import Described
from advdim.settings.declaring import validated
from advdim.settings.typed import with_sizes


@options_of(Described)
def export(
    model: o.Model,
    out: Annotated[
        str, Option(metavar="FILE", help="Its ending is the format: .safetensors, .pt2 or .onnx.")
    ],
    *,
    resolution: Annotated[
        str | None, Option(metavar="224|48x64", help="The input's size in px. By default the model's own.")
    ] = None,
    sigma: Annotated[
        float | None, Option(metavar="SIZE", help="Write the classifier that is smoothed with this noise.")
    ] = None,
    draws: Annotated[
        int | None, Option(metavar="N", help="With --sigma, the noisy copies that vote. Default: 100.")
    ] = None,
    images: Annotated[
        str | None, Option(metavar="PHOTOS", help="Also check the file's outputs on a sample of these.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is in the way.")] = False,
    json: o.Json = False,
    verbose: o.Verbose = None,
    **options: Any,
) -> None:
    """Write a model as a file that loads without advdim."""
    from advdim.workflows.target.preparing import read_class_names

    told = validated(Described, options).model_dump()
    (size,) = with_sizes({"resolutions": [resolution]}).get("sizes", [resolution])
    told |= {
        "classes": read_class_names(told["classes"]),
        "resolution": int(size) if str(size).isdecimal() else size,
    }
    done = quietly("export", model, out, sigma=sigma, draws=draws, images=images, overwrite=overwrite, **told)
    if json:
        print_json(asdict(done) | {"path": str(done.path)})
        return
    names = f"{len(done.classes)} class names" if done.classes else "no class names (see --classes)"
    print(
        f"Wrote {done.path}, for images of {'x'.join(map(str, done.input_size))}, with {names}. On "
        f"{done.checked} images its scores differ from the model's by at most {done.difference:.1e} of the "
        "largest." + " That is before smoothing: the file returns shares of votes." * bool(sigma)
    )
