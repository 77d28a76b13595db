"""Taking a folder's verdict back before another run starts, so that none can be taken for that run's."""

from contextlib import suppress
from pathlib import Path

from advdim.errors import InputError
from advdim.report.build import write_page
from advdim.report.gate import TABLE
from advdim.runs.folder import INCOMPLETE, locked
from advdim.runs.run import MARKER, REPORT, SUMMARY, check_format, open_run, read_summary, write_summary
from advdim.runs.verdict import WITHDRAWN
from advdim.upgrade.results import without_verdict_in_answer


def withdraw(folder: Path, baseline: str | Path | None) -> None:
    """The results stay. A folder that is the coming run's own `baseline` is refused, and stays whole."""
    if baseline and Path(baseline).expanduser().resolve() == folder.resolve():
        raise InputError(f"This run would replace its baseline, {folder}. Choose another folder with --out.")
    if not (folder / MARKER / "measure.kind").exists():
        return
    withdraw(folder / INCOMPLETE, None)
    with locked(folder):
        check_format(folder)
        try:
            summary = read_summary(folder)
        except InputError:  # a damaged one may hold a verdict
            summary = None
        if summary and summary.get("gate", WITHDRAWN) == WITHDRAWN:
            return

        earlier = [_moved_aside(path) for path in (folder / REPORT, folder / SUMMARY) if path.exists()]
        for suffix in ("csv", "tex"):
            (folder / "tables" / f"{TABLE}.{suffix}").unlink(missing_ok=True)
        if summary:
            with suppress(InputError, OSError):  # damaged rows, or a full disk: the two stay aside
                write_summary(folder, without_verdict_in_answer(summary) | {"gate": WITHDRAWN})
                write_page(open_run(folder))
                for path in earlier:
                    path.unlink()


def _moved_aside(path: Path) -> Path:
    """This needs no room on the disk."""
    return path.replace(path.parent / MARKER / f"{path.name}.earlier")
