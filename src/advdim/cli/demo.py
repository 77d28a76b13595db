from typing import Any

from advdim.cli import options as o
from advdim.cli.declared import options_of
from advdim.cli.output import run_workflow
from advdim.settings.common import Placed


@options_of(Placed)
def demo(*, json: o.Json = False, verbose: o.Verbose = None, **options: Any) -> None:
    """Run a small study on synthetic images."""
    run_workflow("run_demo", as_json=json, **options)
