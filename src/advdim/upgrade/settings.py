"""The settings of a run from before 0.3.0, which wrote no settings.toml."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from advdim.errors import InputError
from advdim.settings.files import RECORD, without_none


def upgraded_settings(summary: dict[str, Any], schema: type[BaseModel], own: Sequence[str]) -> dict[str, Any]:
    """What settings.toml would hold, from the summary. `own` are the settings of which each model has one."""
    values = _chosen(schema, summary["settings"])
    if "models" in summary:
        values = {key: value for key, value in values.items() if key not in own}
        values["models"] = {
            name: without_none({key: part["settings"].get(key) for key in own})
            for name, part in summary["models"].items()
        }
    return values | {RECORD: {"kind": summary["kind"]}}


def _chosen(schema: type[BaseModel], settings: dict[str, Any]) -> dict[str, Any]:
    """Without the defaults, some of which are refused where they have no effect. A budget needs its norm."""
    fields = schema.model_fields
    known = {key: value for key, value in without_none(settings).items() if key in fields}
    return {key: value for key, value in known.items() if key == "norm" or value != fields[key].default}


@contextmanager
def explaining_refusal(folder: Path, summary: dict[str, Any]) -> Iterator[None]:
    """Around a rerun, which may fail for want of what the first run did not record."""
    try:
        yield
    except InputError as error:
        if RECORD in summary:
            raise
        raise InputError(
            f"{folder} cannot be rerun: {error} It is from before 0.3.0, which did not record the working "
            "directory or which inputs were objects in memory. Rerun it from where it was run."
        ) from error
