from typing import Annotated

from typer import Argument, Option

from advdim.cli import options as o
from advdim.cli.output import run_workflow


def report(
    runs: Annotated[
        list[str], Argument(metavar="RUN...", help="Run folders. Later ones are compared with the first.")
    ],
    out: Annotated[str | None, Option(metavar="DIR", help="Where the new report goes.")] = None,
    json: o.Json = False,
    verbose: o.Verbose = None,
) -> None:
    """Rebuild a report, compare runs image by image, or set studies of several data sets side by side."""
    run_workflow("build_report", *runs, as_json=json, out=out)
