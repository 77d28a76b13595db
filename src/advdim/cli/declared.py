"""A command's options, which follow from its settings."""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import wraps
from typing import Annotated, Any

from pydantic.fields import FieldInfo
from typer import Option

from advdim.settings.declaring import Settings

INSIDE = "__"  # joins the names of a table and of a setting in it
type Command = Callable[..., None]


def options_of(kind: type[Settings], *, repeated: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command that takes `**options` an option for each setting that has words of help.

    It gets those that were typed, as text, and the settings check them. `repeated` ones come as lists.
    """

    def decorate(command: Command) -> Command:
        @wraps(command)
        def typed(**given: Any) -> None:
            options: dict[str, Any] = {}
            for name, value in given.items():
                table, _, inner = name.partition(INSIDE)
                if value is not None:
                    options[table] = {inner: value} if inner else value
            command(**options)

        *own, _options = inspect.signature(command).parameters.values()
        declared = [_parameter(name, field, name in repeated) for name, field in _offered(kind)]
        in_order = sorted([*declared, *own], key=lambda parameter: parameter.kind)  # arguments come first
        typed.__signature__ = inspect.Signature(in_order)  # type: ignore[attr-defined]
        typed.__annotations__ = {parameter.name: parameter.annotation for parameter in in_order}
        return typed

    return decorate


def _offered(kind: type[Settings]) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in kind.model_fields.items():
        if isinstance(field.default, Settings):
            yield from ((name + INSIDE + inner, its) for inner, its in _offered(type(field.default)))
        elif field.description:
            yield name, field


def _parameter(name: str, field: FieldInfo, repeated: bool) -> inspect.Parameter:
    extra: Any = field.json_schema_extra
    words, default = str(field.description), field.default
    if not field.is_required() and default is not None and not isinstance(default, bool):
        words += f" Default: {','.join(default) if isinstance(default, list) else default}."
    flags = extra["flags"] or [f"--{name.replace('_', '-')}"]
    option = Option(*flags, metavar=extra["shown_as"], help=words)
    value: Any = bool if field.annotation is bool else list[str] if repeated else str
    default = inspect.Parameter.empty if field.is_required() else None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[value | None, option]
    )
