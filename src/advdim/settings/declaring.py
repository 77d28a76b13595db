"""How a setting is declared: once, for the command line, for TOML files and for Python."""

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from advdim.errors import InputError, choose, suggestion
from advdim.settings.typed import as_items


def option(default: Any, shown_as: str | None, words: str, *flags: str) -> Any:
    """A setting that is an option too: `--its-name`, unless `flags` say otherwise.

    A `default` of ... makes it required. `shown_as` stands for its value, and is None for a switch.
    """
    return Field(default, description=words, json_schema_extra={"shown_as": shown_as, "flags": list(flags)})


def one_of(what: str, *names: str) -> Any:
    return AfterValidator(lambda given: choose(what, given, names))


def lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Listed = BeforeValidator(as_items)
Distinct = AfterValidator(lambda items: list(dict.fromkeys(items)))
Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        values = {}
        for key, value in given.items():
            name = key.strip().lower().replace("-", "_")
            if name not in cls.model_fields:
                raise InputError(f"Unknown setting {key!r}. {suggestion(name, cls.model_fields)}")
            if name in values:
                raise InputError(f"The setting {name!r} is given twice.")
            values[name] = value
        return values


def validated[T: BaseModel](kind: type[T], values: dict[str, Any]) -> T:
    """Settings from `values`, where None means the default."""
    try:
        return kind.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        if cause := problem.get("ctx", {}).get("error"):
            raise InputError(str(cause)) from error
        name = ".".join(part for part in problem["loc"] if isinstance(part, str) and part.isidentifier())
        if problem["type"] == "missing":
            raise InputError(f"The setting {name!r} is missing.") from error
        expected = " or ".join(
            dict.fromkeys(
                e["msg"].removeprefix("Input should be ").partition(", unable to parse")[0]
                for e in error.errors()
                if e["loc"][:1] == problem["loc"][:1]
            )
        )
        raise InputError(f"{name}: expected {expected}, got {problem['input']!r}.") from error
