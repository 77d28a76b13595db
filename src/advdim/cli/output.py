"""What the terminal shows: progress on standard error, and results on standard output."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import typer


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the heading."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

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

    from advdim import progress, workflows

    with redirect_stdout(sys.stderr), progress.shown():
        return getattr(workflows, name)(*arguments, **options)


def run_workflow(name: str, options: dict[str, Any], *arguments: Any) -> None:
    """`options` are a command's own parameters, passed on under the same names."""
    options = {key: value for key, value in options.items() if value is not None}
    as_json = options.pop("json")
    run = quietly(name, *arguments, **options)
    if as_json:
        print_json(run.summary)
    else:
        if rows := run.summary.get("short_table"):
            print_table(rows)
        print(run.summary["answer"])
        if skipped := run.summary.get("data", {}).get("skipped"):
            file, reason = next(iter(skipped.items()))
            print(f"Files left out: {len(skipped)}, such as {file} ({reason}).")
        if failures := run.summary.get("failures"):
            print(
                f"Jobs that failed: {len(failures)}. The report lists them, and the same command retries "
                "them."
            )
        print(f"Report: {run.report}")
    if not run.ok and name != "build_report":
        raise typer.Exit(1)
