from typing import Annotated

from typer import Argument

from advdim.cli import options as o
from advdim.cli.output import run_workflow


def report(
    runs: Annotated[
        list[str], Argument(metavar="RUN...", help="Run folders. Later ones are compared with the first.")
    ],
    out: o.Out = None,
    json: o.Json = False,
    verbose: o.Verbose = None,
) -> None:
    """Rebuild a report, or compare runs image by image."""
    run_workflow("build_report", {"out": out, "json": json}, *runs)
