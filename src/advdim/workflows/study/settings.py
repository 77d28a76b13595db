"""The settings of `advdim study`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    model_validator,
)

from advdim.errors import InputError, blaming, choose
from advdim.limits import MAX_SEEDS
from advdim.settings.common import REGIMES, Attacking, Defending, Scalable, Selecting
from advdim.settings.declaring import Count, Distinct, Listed, Positive, Settings, one_of, option, validated
from advdim.settings.files import RECORD, read_toml

OBJECT = "python:"  # begins the name of a backbone or a defense that was passed as an object
type Objects = dict[str, Callable[..., Any]]


def _regime(name: str) -> str:
    own = name.startswith(OBJECT) or ".py:" in name or name.endswith(".py")
    return name.strip() if own else choose("regime", name, REGIMES)


class Adversarial(Settings):
    recipe: Annotated[str, one_of("recipe", "fast", "paper")] = option(
        "fast", "fast|paper", "Of adversarial training.", "--recipe"
    )
    reach: Positive | None = None  # an MSE

    @model_validator(mode="after")
    def _reach_applies(self) -> Self:
        if self.reach and self.recipe == "paper":
            raise InputError(
                "The paper's recipe fixes its own reach. Remove reach, or use the recipe 'fast'."
            )
        return self


class StudySettings(Scalable, Defending, Attacking, Selecting):
    backbones: Annotated[list[str], Listed, Field(min_length=1), Distinct] = option(
        ["mobilenet"],
        "A,B",
        "mobilenet, efficientnet, resnet50, clip, smallnet, any timm name, or file.py:factory, which is "
        "called with the number of classes.",
    )
    regimes: Annotated[
        list[Annotated[str, AfterValidator(_regime)]], Listed, Field(min_length=1), Distinct
    ] = option(["standard"], "A,B", "standard, adversarial, jpeg, denoise, or file.py:defense.")
    seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS)] = option(
        1, "N", "Train each network N times, so that intervals include training noise."
    )
    epochs: Count | None = option(None, "N", "For each network. By default it follows the amount of data.")
    # Of the regimes that start from the standard network: one number, or one for each regime.
    further_epochs: Count | dict[str, Count] | None = None
    validation_limit: Count | None = None  # images attacked to choose the most robust network
    learning_rate: Positive | None = None
    targeted_networks: Annotated[str, one_of("choice of networks", "all", "most_robust")] = "all"
    adversarial: Adversarial = Adversarial()
    localize: bool = True
    explain: bool = option(False, None, "Add the controls that test why resolution matters.")
    synthetic: bool = False  # the report then says so

    @model_validator(mode="after")
    def _epochs_name_regimes(self) -> Self:
        for regime in self.further_epochs if isinstance(self.further_epochs, dict) else ():
            if _regime(regime) != regime:
                raise InputError(f"further_epochs: write {regime!r} as {_regime(regime)!r}.")
        return self


def with_names(options: dict[str, Any]) -> tuple[dict[str, Any], Objects]:
    """Settings hold only text, so a backbone or a defense that is given as an object goes there by name."""
    objects: Objects = {}

    def named(item: Any) -> Any:
        if not callable(item):
            return item
        name = getattr(item, "__name__", type(item).__name__)
        if objects.setdefault(OBJECT + name, item) is not item:
            raise InputError(f"Two backbones or defenses are called {name}. Give one another __name__.")
        return OBJECT + name

    options = dict(options)
    for key in ("backbones", "regimes"):
        given = [options[key]] if callable(options.get(key)) else options.get(key)
        if isinstance(given, list | tuple):
            options[key] = [named(item) for item in given]
    return options, objects


def study_settings(source: str | Path, options: dict[str, Any]) -> StudySettings:
    """`source` is the images, or a TOML file whose paths count from its own folder. `options` win over it."""
    path, options = Path(source), {key: value for key, value in options.items() if value is not None}
    if path.suffix.lower() != ".toml":
        return validated(StudySettings, {"images": str(source)} | options)
    values, base = read_toml(path), path.parent
    if isinstance(values.get(RECORD), dict):  # a run's own file
        base = Path(str(values.pop(RECORD).get("directory", base)))
    with blaming(path):
        saved = validated(StudySettings, values).model_dump(exclude_unset=True)
    if isinstance(further := saved.get("further_epochs"), dict):
        saved["further_epochs"] = {_from(base, name): count for name, count in further.items()}
    for section, key in ((saved, "images"), (saved, "out"), (saved.get("denoiser", {}), "weights")):
        if key in section and not section[key].startswith("hf:"):
            section[key] = str(base / Path(section[key]).expanduser())
    for key in saved.keys() & {"backbones", "regimes"}:
        saved[key] = [_from(base, name) for name in saved[key]]
    merged = {
        k: saved[k] | v if isinstance(v, dict) and isinstance(saved.get(k), dict) else v
        for k, v in options.items()
    }
    return validated(StudySettings, saved | merged)


def _from(base: Path, name: str) -> str:
    return str(base / Path(name).expanduser()) if ".py:" in name else name
