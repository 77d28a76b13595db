"""`advdim.rerun`."""

from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel

import advdim
from advdim.errors import InputError, blaming
from advdim.progress import say
from advdim.runs import invocation
from advdim.runs.run import SETTINGS, SUMMARY, WORKFLOWS, Run, open_run
from advdim.settings.common import Common
from advdim.settings.declaring import one_of, validated
from advdim.settings.files import RECORD, read_toml
from advdim.upgrade.settings import explaining_refusal, upgraded_settings
from advdim.workflows.harden.settings import HardenSettings
from advdim.workflows.localize.settings import LocalizeSettings
from advdim.workflows.measure.models import OWN
from advdim.workflows.measure.settings import MeasureSettings
from advdim.workflows.study.command import restore_demo_images
from advdim.workflows.study.settings import StudySettings
from advdim.workflows.subspace.settings import SubspaceSettings

SCHEMAS: dict[str, type[Common]] = {
    "measure": MeasureSettings,
    "study": StudySettings,
    "harden": HardenSettings,
    "subspace": SubspaceSettings,
    "localize": LocalizeSettings,
}


class Recorded(BaseModel):
    """What a rerun reads of the table `record`."""

    kind: Annotated[str, one_of("kind of run", *SCHEMAS)]
    directory: str = "."
    in_memory: list[str] = []


def rerun(run: str | Path, out: str | Path, **options: Any) -> Run:
    """Run again from `run`/settings.toml, into `out`. `summary["rerun"]` names what has changed since.

    `options` win over the file. They must supply whatever was an object in memory, such as `model=`.
    Paths among them count from the first run's working directory, as those in the file do.
    """
    folder = Path(run).expanduser()
    earlier = open_run(folder.parent if folder.name == SETTINGS else folder)
    out = _apart(earlier.folder, out)
    if earlier.summary["kind"] not in SCHEMAS:
        raise InputError(
            f"{earlier.folder} compares other runs. Rerun those, and give them to advdim report."
        )
    options = {key: value for key, value in options.items() if value is not None}
    path, values = _stored_settings(earlier)
    with blaming(path):
        recorded = _checked(values)
    if missing := [name for name in recorded.in_memory if name not in options]:
        raise InputError(
            f"{earlier.folder} took its {' and '.join(missing)} from memory, which no file holds. Pass "
            f"the same from Python: advdim.rerun(RUN, NEW, {', '.join(f'{name}=...' for name in missing)})."
        )
    repeating = replace(invocation.current(), repeats=earlier)
    with (
        chdir(_working_directory(recorded)),
        invocation.invoked(repeating),
        explaining_refusal(earlier.folder, earlier.summary),
    ):
        return _run(recorded.kind, _as_arguments(values) | options | {"out": str(out)})


def _apart(earlier: Path, out: str | Path) -> Path:
    old, new = earlier.resolve(), Path(out).expanduser().resolve()
    if new.is_relative_to(old) or old.is_relative_to(new):
        raise InputError(f"A rerun never writes over {earlier}. Choose a folder apart from it with --out.")
    return new


def _stored_settings(run: Run) -> tuple[Path, dict[str, Any]]:
    """The file that holds them, and its values as settings.toml has them."""
    summary, kind = run.summary, run.summary["kind"]
    if RECORD not in summary:
        return run.folder / SUMMARY, upgraded_settings(summary, SCHEMAS[kind], ("model", *OWN))
    if (run.folder / SETTINGS).exists():
        return run.folder / SETTINGS, read_toml(run.folder / SETTINGS)
    return run.folder / SUMMARY, summary[RECORD]["settings"] | {RECORD: summary[RECORD] | {"kind": kind}}


def _checked(values: dict[str, Any]) -> Recorded:
    """Takes the table `record` out of `values`, and refuses any mistake in either."""
    if not isinstance(table := values.pop(RECORD, None), dict):
        raise InputError(f"The table [{RECORD}] is missing. It says which kind of run this is.")
    recorded = validated(Recorded, table)
    shared = {key: value for key, value in values.items() if key != "models"}
    models = values.get("models", {"": {}})
    if not models or not isinstance(models, dict) or not all(isinstance(m, dict) for m in models.values()):
        raise InputError('Expected a table for each model, such as [models."NAME"].')
    for name, own in models.items():
        validated(SCHEMAS[recorded.kind], shared | own)
        if stray := [key for key in own if key not in ("model", *OWN)]:
            raise InputError(f"All models share {stray[0]}. Move it from the table of {name} to the top.")
    return recorded


def _working_directory(recorded: Recorded) -> Path:
    """The run's own, since the user's code may read files from it too."""
    directory = Path(recorded.directory).expanduser()
    if directory.is_dir():
        return directory
    say(f"The run's working directory, {directory}, is gone. Paths count from the current one.")
    return Path.cwd()


def _as_arguments(values: dict[str, Any]) -> dict[str, Any]:
    """`measure` takes what several models do not share as dicts, by their names."""
    arguments = {key.strip().lower().replace("-", "_"): value for key, value in values.items()}
    models = arguments.pop("models", {})
    for key in {key for own in models.values() for key in own}:
        arguments[key] = {name: own.get(key, arguments.get(key)) for name, own in models.items()}
    return arguments


def _run(kind: str, arguments: dict[str, Any]) -> Run:
    images = arguments.pop("images")
    if arguments.get("synthetic"):
        images = restore_demo_images(images)
    model = [arguments.pop("model")] if "model" in arguments else []
    return getattr(advdim, WORKFLOWS[kind])(*model, images, **arguments)
