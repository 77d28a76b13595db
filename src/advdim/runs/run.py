"""A run on disk: writing its summary and rows, and opening them again with no model at hand."""

import json
import math
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from advdim import __version__, storage
from advdim.errors import InputError, first_line
from advdim.runs.redaction import redacted
from advdim.runs.verdict import sentence
from advdim.upgrade.results import upgraded

FORMAT_VERSION = 1
# By kind of job, from 1. Raise one whenever the same settings come to give another result, so that old
# work is not reused.
REVISIONS = {"attack": 8, "train": 2, "harden": 2}
WORKFLOWS = {  # the public function for each kind of run
    "measure": "measure",
    "study": "run_study",
    "harden": "run_harden",
    "subspace": "run_subspace",
    "localize": "run_localize",
}
SURVIVAL_QUALITY = 75  # of the JPEG behind the column survives_jpeg: the default of Pillow and libjpeg
MARKER, WORK = ".advdim", "work"
SUMMARY, REPORT, SETTINGS = "summary.json", "report.html", "settings.toml"
LIBRARIES = ("torch", "torchvision", "timm", "numpy", "scipy", "pandas", "pillow")
# Recorded only where they have been imported.
EXTRAS = ("transformers", "datasets", "onnxruntime", "onnx2pytorch", "keras", "jax", "ray")


class NewerFormatError(InputError):
    pass


@dataclass(frozen=True, repr=False)
class Run:
    """The results in a run folder.

    Attributes:
        folder: Where it is.
        summary: The contents of summary.json.
        tables: "samples", and whichever other tables of rows the run has.
    """

    folder: Path
    summary: dict[str, Any]
    tables: dict[str, pd.DataFrame]

    @property
    def samples(self) -> pd.DataFrame:
        """A row for each image and attack."""
        return self.tables["samples"]

    @property
    def report(self) -> Path:
        """The page to open in a browser."""
        return self.folder / REPORT

    @property
    def ok(self) -> bool:
        """False if a job failed, or if a release gate was set and has not passed."""
        return not self.summary.get("failures") and bool(self.summary.get("gate", {}).get("passed", True))

    def by_model(self) -> dict[str, "Run"]:
        """Of a `measure`: each model's part, as if it had been measured alone."""
        if "models" not in self.summary:
            return {self.summary["settings"]["model"]: self}
        parts, shared = {}, {key: value for key, value in self.summary.items() if key != "models"}
        for name, own in self.summary["models"].items():
            tables = {key: t[t["model"] == name] if "model" in t else t for key, t in self.tables.items()}
            networks = [network for network in shared["networks"] if network["model"] == name]
            parts[name] = replace(
                self,
                summary=shared | own | {"networks": networks},
                tables={key: table for key, table in tables.items() if len(table)},
            )
        return parts

    def __repr__(self) -> str:
        parts = (sentence(self.summary), self.summary.get("answer"), f"Report: {self.report}")
        return " ".join(filter(None, parts))


def replace_outputs(draft: Path, group: str, written: list[Path]) -> None:
    """List `written` as the files of `group`. When the draft is published, the group's earlier files go."""
    names = sorted(path.relative_to(draft).as_posix() for path in written)
    storage.write_text(draft / MARKER / f"{group}.json", json.dumps(names))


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


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    text = json.dumps(plain(summary), indent=2, ensure_ascii=False, allow_nan=False)
    storage.write_text(folder / SUMMARY, text + "\n")


_installed_version = cache(version)  # each look reads every folder of the path


def _versions() -> dict[str, str]:
    found = {"advdim": __version__}
    for name in (*LIBRARIES, *(extra for extra in EXTRAS if extra in sys.modules)):
        with suppress(PackageNotFoundError):  # a user's own module may be called `datasets`
            found[name] = _installed_version(name)
    return found | {"python": platform.python_version(), "attack": str(REVISIONS["attack"])}


def write_run(folder: Path, kind: str, summary: dict[str, Any], tables: dict[str, pd.DataFrame]) -> Run:
    summary, tables = upgraded(summary, {name: rows for name, rows in tables.items() if len(rows)})
    for name, rows in tables.items():
        write_rows(folder / f"{name}.parquet", rows)
    replace_outputs(folder, "rows", [folder / f"{name}.parquet" for name in tables])
    head = {"format_version": FORMAT_VERSION, "kind": kind, "versions": _versions(), "tables": list(tables)}
    run = Run(folder, redacted(plain(head | summary)), tables)
    write_summary(folder, run.summary)
    return run


def read_summary(folder: Path) -> dict[str, Any]:
    path = folder / SUMMARY
    if not path.is_file():
        raise InputError(f"{folder} is not a finished run: it has no {SUMMARY}.")
    try:
        summary = json.loads(path.read_text(encoding="utf-8"))
        newer = summary["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not the summary of a run: {first_line(error)}") from error
    if newer:
        raise NewerFormatError(
            f"{folder} has format version {summary['format_version']}, from a newer advdim. This one reads "
            f"up to {FORMAT_VERSION}: upgrade it."
        )
    return summary


def check_format(folder: Path) -> None:
    """Refuse to write over a newer advdim's run. A summary that is missing or damaged may be replaced."""
    try:
        read_summary(folder)
    except NewerFormatError:
        raise
    except InputError:
        return


def open_run(folder: str | Path) -> Run:
    """A finished run, with its summary and its rows."""
    folder = Path(folder).expanduser()
    summary = read_summary(folder)
    try:
        tables = {name: pd.read_parquet(folder / f"{name}.parquet") for name in summary["tables"]}
    except (OSError, ValueError) as error:
        raise InputError(f"The rows in {folder} cannot be read: {first_line(error)}") from error
    return Run(folder, *upgraded(redacted(summary), tables))
