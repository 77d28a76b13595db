from typing import Any

from advdim.cli import options as o
from advdim.cli.declared import options_of
from advdim.cli.output import run_workflow
from advdim.workflows.localize.settings import LocalizeSettings


@options_of(LocalizeSettings)
def localize(images: o.Images, *, json: o.Json = False, verbose: o.Verbose = None, **options: Any) -> None:
    """Estimate how localized and how separated the classes are."""
    run_workflow("run_localize", images, as_json=json, **options)
