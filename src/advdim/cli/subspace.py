from typing import Any

from advdim.cli import options as o
from advdim.cli.declared import options_of
from advdim.cli.output import run_workflow
from advdim.workflows.subspace.settings import SubspaceSettings


@options_of(SubspaceSettings)
def subspace(
    model: o.Model, images: o.Images, *, json: o.Json = False, verbose: o.Verbose = None, **options: Any
) -> None:
    """Find how few dimensions an attacker needs."""
    run_workflow("run_subspace", model, images, as_json=json, **options)
