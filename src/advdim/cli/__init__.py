"""The command line. Nothing heavy is imported until a command runs, so that help is instant."""

import re
import shlex
import sys
from contextlib import suppress
from typing import Any

import typer

from advdim import __version__, startup
from advdim.cli import (
    bounds,
    dataset,
    demo,
    errors,
    export,
    harden,
    localize,
    measure,
    options,
    report,
    rerun,
    study,
    subspace,
)
from advdim.errors import InputError
from advdim.runs.invocation import Invocation, invoked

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
    harden.harden,
    export.export,
    study.study,
    subspace.subspace,
    localize.localize,
    bounds.bounds,
    dataset.dataset,
    report.report,
    rerun.rerun,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Show the version."
    ),
    verbose: options.Verbose = None,
) -> None:
    """Exit status: 0 done, 1 a gate or a job failed, 2 bad input."""


def _with_ray_address(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out."""
    return [
        "--ray=local" if word == "--ray" and not re.fullmatch(r"auto|local|\S+:\d+", following) else word
        for word, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def _withdraw_verdict(arguments: list[str]) -> None:
    """A `measure` that was mistyped must not leave its folder's last verdict standing either."""
    words = [word for word in arguments if word not in ("--verbose", "-v")]
    if words[:1] != ["measure"]:
        return
    from advdim.runs.folder import folder_for
    from advdim.workflows.measure.withdrawing import withdraw

    group: Any = typer.main.get_command(app)
    lenient = {"resilient_parsing": True, "ignore_unknown_options": True}
    given = group.commands["measure"].make_context("measure", words[1:], **lenient).params
    with suppress(InputError, OSError):  # the mistake itself is what the user must hear of
        folder = folder_for("measure", given.get("out"), *measure.folder_sources(given))
        withdraw(folder, given.get("baseline"))


def _status(arguments: list[str]) -> int | None:
    try:
        return app(arguments, standalone_mode=False)
    except typer.TyperException as error:
        if not arguments:
            print(error.format_message())
            return 0
        _withdraw_verdict(arguments)
        return errors.fail(error.format_message(), errors.BAD_INPUT)
    except Exception as error:  # whatever it is, the user gets one line and a status
        return errors.explain(error)


def main() -> None:
    startup.own_the_process()
    with errors.console(), invoked(Invocation(shlex.join(["advdim", *sys.argv[1:]]))):
        status = _status(_with_ray_address(sys.argv[1:]))
        if status == errors.INTERRUPTED:
            errors.fail(f"Interrupted. {errors.KEPT}", status)
    sys.exit(status or 0)
