"""What the terminal shows: progress on standard error, and results on standard output."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import typer

from advdim.cli.errors import FAILED
from advdim.errors import InputError
from advdim.startup import loading_libraries


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the heading."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    encoding = sys.stdout.encoding or "utf-8"  # signs are spelled out first, so that the columns line up
    rows = [
        [cell.encode(encoding, sys.stdout.errors or "strict").decode(encoding) for cell in row]
        for row in rows
    ]
    table = Table(*rows[0], box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows[1:]:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 160).print(
        table
    )


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def quietly(name: str, *arguments: Any, **options: Any) -> Any:
    """Call a workflow under progress bars. What a user's model prints must not spoil the results."""
    from contextlib import redirect_stdout

    import advdim
    from advdim import progress

    with redirect_stdout(sys.stderr), progress.shown():
        with loading_libraries():
            workflow = getattr(advdim, name)
        try:
            return workflow(*arguments, **options)
        except SystemExit as stop:  # its status 0 would pass for the gate's
            raise InputError(f"Your code called exit({stop.code!r}).") from stop


def run_workflow(name: str, *arguments: Any, as_json: bool, **options: Any) -> None:
    from advdim.runs import changes
    from advdim.runs.verdict import sentence

    run = quietly(name, *arguments, **options)
    verdict = sentence(run.summary)
    if as_json:
        print_json(run.summary)
    else:
        if rows := run.summary.get("short_table"):
            print_table(rows)
        print(run.summary["answer"])
        if notes := run.summary.get("plain_words"):  # the last says what to do, and the page has the rest
            print(*list(notes.items())[-1])
        if skipped := run.summary.get("data", {}).get("skipped"):
            file, reason = next(iter(skipped.items()))
            print(f"Files left out: {len(skipped)}, such as {file} ({reason}).")
        if failures := run.summary.get("failures"):
            print(
                f"Jobs that failed: {len(failures)}. The report lists them, and the same command retries "
                "them."
            )
        if name == "rerun":
            print(*changes.sentences(run.summary["rerun"]), sep="\n")
        print(f"Report: {run.report}")
    if verdict:
        print(verdict, file=sys.stderr if as_json else sys.stdout)
    if not run.ok and name != "build_report":
        raise typer.Exit(FAILED)
