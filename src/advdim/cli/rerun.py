from typing import Annotated

from typer import Argument, Option

from advdim.cli import options as o
from advdim.cli.output import run_workflow


def rerun(
    run: Annotated[str, Argument(metavar="RUN", help="A run folder. Its settings.toml may be edited.")],
    out: Annotated[str, Option(metavar="DIR", help="The new run folder.")],
    device: Annotated[str | None, Option(metavar="NAME", help="In place of the run's own device.")] = None,
    json: o.Json = False,
    verbose: o.Verbose = None,
) -> None:
    """Repeat a run, and name what has changed since."""
    run_workflow("rerun", run, out, as_json=json, device=device)
