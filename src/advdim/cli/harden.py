from typing import Any

from advdim.cli import options as o
from advdim.cli.declared import options_of
from advdim.cli.output import run_workflow
from advdim.workflows.harden.settings import HardenSettings


@options_of(HardenSettings)
def harden(
    model: o.Model, images: o.Images, *, json: o.Json = False, verbose: o.Verbose = None, **options: Any
) -> None:
    """Fine-tune a copy of your model against attacks, and see whether it helped."""
    run_workflow("run_harden", model, images, as_json=json, **options)
