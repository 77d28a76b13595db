"""The gate's verdict as a run states it, and taking it back before another run starts."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from advdim import storage
from advdim.errors import InputError
from advdim.runs.folder import INCOMPLETE, locked
from advdim.runs.run import MARKER, REPORT, SUMMARY, NewerFormatError, read_summary, write_summary

WITHDRAWN: dict[str, Any] = {
    "passed": None,
    "reason": "a later run into this folder has not finished",
    "conditions": [],
}
TITLE, TABLE = "Release gate", "gate"  # of the report's section
STATED = r"The release gate (passed|failed): "


def sentence(gate: dict[str, Any]) -> str:
    outcome = {True: "passed", False: "failed", None: "has no verdict"}[gate["passed"]]
    return f"The release gate {outcome}: {gate['reason']}."


def withdraw(folder: Path) -> None:
    """Leave the results in `folder`, and no verdict that could be taken for that of the coming run."""
    if not (folder / MARKER / "measure.kind").exists():
        return
    withdraw(folder / INCOMPLETE)
    said = sentence(WITHDRAWN)

    def from_summary(path: Path) -> None:
        summary = read_summary(folder)
        if summary.get("gate", WITHDRAWN) != WITHDRAWN:
            answer = re.sub(f"{STATED}.*", said, summary.get("answer", ""), flags=re.DOTALL)
            write_summary(folder, summary | {"gate": WITHDRAWN, "answer": answer})

    def from_report(path: Path) -> None:
        page, found = re.subn(f"{STATED}[^<]*", said, path.read_text(encoding="utf-8", errors="replace"))
        if found:
            section = f"(>{TITLE}</h2>).*?(?=<h2)"
            storage.write_text(path, re.sub(section, rf"\1\n<p>{said}</p>\n", page, flags=re.DOTALL))

    with locked(folder):
        _edit_or_hide(folder / SUMMARY, from_summary)
        _edit_or_hide(folder / REPORT, from_report)
        for suffix in ("csv", "tex"):
            (folder / "tables" / f"{TABLE}.{suffix}").unlink(missing_ok=True)


def _edit_or_hide(path: Path, edit: Callable[[Path], None]) -> None:
    """A full disk has no room for the edited file, and a damaged one cannot be edited. Both can be moved."""
    try:
        if path.exists():
            edit(path)
    except NewerFormatError:
        raise
    except (OSError, InputError):
        path.replace(path.parent / MARKER / f"{path.name}.earlier")
