"""The run folder: claiming it, writing it, and opening it again with no model at hand."""

import html
import json
import math
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from advdim import storage
from advdim.errors import InputError, first_line

FORMAT_VERSION = 1
MARKER, WORK = ".advdim", "work"
IGNORED = (".ds_store", "thumbs.db", "desktop.ini")


@dataclass(frozen=True, repr=False)
class Run:
    folder: Path
    summary: dict[str, Any]
    tables: dict[str, pd.DataFrame]  # "samples", and whichever other row tables the run has

    @property
    def samples(self) -> pd.DataFrame:
        return self.tables["samples"]

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def ok(self) -> bool:
        """False if a job or the release gate failed."""
        return not self.summary.get("failures") and self.summary.get("gate", {}).get("passed", True)

    def __repr__(self) -> str:
        return f"{self.summary.get('answer', '')} Report: {self.report}"

    def _repr_html_(self) -> str:
        results = pd.DataFrame(self.summary.get("results", [])).to_html(
            index=False, float_format="{:.3g}".format
        )
        return f"<p>{html.escape(repr(self))}</p>{results}"


def default_folder(kind: str, *names: str) -> Path:
    parts = [re.sub(r"[^\w.]+", "-", Path(name).name).strip("-.")[:60] for name in names]
    return Path("runs") / "-".join([kind, *filter(None, parts)])


def check_free(folder: Path, kind: str) -> None:
    """Refuse a folder that holds anything but a run of this kind."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a folder with --out.")
    if (folder / "summary.json").exists() and (folder / MARKER).exists():
        _summary(folder)
    kinds = [path.stem for path in (folder / MARKER).glob("*.kind")]
    if kinds and kind not in kinds:
        raise InputError(f"{folder} holds a {kinds[0]} run. Choose another folder with --out.")
    if not kinds and any(p.name.lower() not in (*IGNORED, MARKER) for p in folder.glob("*")):
        raise InputError(
            f"{folder} holds other files, which are never overwritten. Choose another folder with --out."
        )


@contextmanager
def claimed(folder: Path, kind: str, *, finished: bool = False) -> Iterator[Path]:
    """Hold `folder` against other processes. Yields the folder for work in progress.

    `finished` vouches that it opened as a run, though a copy may have lost its hidden files.
    """
    if not finished:
        check_free(folder, kind)
    (folder / MARKER).mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / MARKER / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another advdim process is using {folder}.") from error
    try:
        (folder / MARKER / f"{kind}.kind").touch()
        for scrap in list(folder.rglob(f"{storage.PARTIAL}*")):
            scrap.unlink()
        yield folder / WORK
    finally:
        lock.release()


def replace_outputs(folder: Path, group: str, written: list[Path]) -> None:
    """Remove the files that an earlier run wrote as `group` and this one did not. Users' files stay."""
    listing = folder / MARKER / f"{group}.json"
    names = sorted(path.relative_to(folder).as_posix() for path in written)
    for name in set(json.loads(listing.read_text()) if listing.exists() else ()) - set(names):
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).unlink(missing_ok=True)
    storage.write_text(listing, json.dumps(names))


def plain(value: Any) -> Any:
    """Strict JSON has no infinity and no NaN: both become null."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)) else value


def write_rows(path: Path, rows: pd.DataFrame) -> None:
    with storage.atomic(path) as scratch:
        rows.to_parquet(scratch, index=False)


def write_summary(run: Run) -> None:
    text = json.dumps(plain(run.summary), indent=2, ensure_ascii=False, allow_nan=False)
    storage.write_text(run.folder / "summary.json", text + "\n")


def write_run(folder: Path, kind: str, summary: dict[str, Any], tables: dict[str, pd.DataFrame]) -> Run:
    packages = ("advdim", "torch", "torchvision", "timm", "numpy", "pillow")
    versions = {name: version(name) for name in packages} | {"python": platform.python_version()}
    tables = {name: rows for name, rows in tables.items() if len(rows)}
    # The summary goes first and returns last, so that no kill can pair it with another run's rows.
    (folder / "summary.json").unlink(missing_ok=True)
    for name, rows in tables.items():
        write_rows(folder / f"{name}.parquet", rows)
    replace_outputs(folder, "rows", [folder / f"{name}.parquet" for name in tables])
    head = {"format_version": FORMAT_VERSION, "kind": kind, "versions": versions, "tables": list(tables)}
    run = Run(folder, plain(head | summary), tables)
    write_summary(run)
    return run


def _summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a finished run: it has no summary.json.")
    try:
        summary = json.loads(path.read_text(encoding="utf-8"))
        newer = summary["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not the summary of a run: {first_line(error)}") from error
    if newer:
        raise InputError(
            f"{folder} has format version {summary['format_version']}, from a newer advdim. This one reads "
            f"up to {FORMAT_VERSION}: upgrade it."
        )
    return summary


def open_run(folder: str | Path) -> Run:
    """A finished run, with its summary and its rows."""
    folder = Path(folder)
    summary = _summary(folder)
    try:
        return Run(
            folder, summary, {name: pd.read_parquet(folder / f"{name}.parquet") for name in summary["tables"]}
        )
    except (OSError, ValueError) as error:
        raise InputError(f"The rows in {folder} cannot be read: {first_line(error)}") from error
