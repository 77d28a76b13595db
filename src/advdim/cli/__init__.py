"""The command line. Nothing heavy is imported until a command runs, so that help is instant."""

import re
import sys

import typer

from advdim.cli import bounds, dataset, demo, localize, measure, report, study, subspace
from advdim.errors import InputError, first_line

app = typer.Typer(
    help="How little an image must change to fool a classifier, and how that depends on dimension.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    demo.demo,
    measure.measure,
    study.study,
    subspace.subspace,
    localize.localize,
    bounds.bounds,
    dataset.dataset,
    report.report,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("advdim"))
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Exit status: 0 done, 1 a gate or a job failed, 2 bad input."""


def _with_ray_address(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out."""
    return [
        "--ray=local" if word == "--ray" and not re.fullmatch(r"auto|local|\S+:\d+", following) else word
        for word, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def main() -> None:
    try:
        status = app(_with_ray_address(sys.argv[1:]), standalone_mode=False)
    except InputError as error:
        status = _fail(str(error), 2)
    except OSError as error:
        status = _fail(f"{first_line(error)}. Finished work is kept: the same command goes on from it.", 1)
    except Exception as error:
        if not hasattr(error, "format_message"):  # anything but a usage error is our fault
            raise
        status = _fail(error.format_message(), 2) if len(sys.argv) > 1 else print(error.format_message())
    if status == 130:
        _fail("Interrupted. Finished work is kept: the same command goes on from it.", 130)
    sys.exit(status or 0)


def _fail(message: str, status: int) -> int:
    print(f"advdim: {' '.join(message.splitlines())}", file=sys.stderr)
    return status
