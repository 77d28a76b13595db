"""Settings as a TOML file."""

import textwrap
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from advdim.errors import InputError
from advdim.settings.declaring import Settings, validated
from advdim.storage import read_text

RECORD = "record"  # the table in a run's own file that says how it was run, and holds no setting
COMMENT_WIDTH = 100


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    try:
        return tomllib.loads("\n".join(read_text(path).replace("\xa0", " ").splitlines()))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text goes in straight quotes, and paths use /."
        ) from error


def as_toml(values: dict[str, Any], remarks: Iterable[str]) -> str:
    import tomlkit

    lines = [line for remark in remarks for line in textwrap.wrap(remark, COMMENT_WIDTH)]
    heading = tomlkit.document()
    for line in lines:
        heading.add(tomlkit.comment(line))
    return f"{heading.as_string()}\n{tomlkit.dumps(without_none(values))}"


def without_none(values: dict[str, Any]) -> dict[str, Any]:
    """TOML has no null."""
    return {
        key: without_none(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if value is not None
    }


def applicable(kind: type[Settings], values: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """The `given` values, and each other one that may be given with them.

    Settings refuse an option that would have no effect, such as `sigma` without `certify`.
    """
    values = without_none(values)
    kept = {key: value for key, value in values.items() if key in given}
    for key, value in values.items():
        try:
            validated(kind, kept | {key: value})
        except InputError:
            continue
        kept[key] = value
    return {key: kept[key] for key in kind.model_fields if key in kept}
