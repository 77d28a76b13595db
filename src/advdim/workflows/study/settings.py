"""The settings of `advdim study`."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    model_validator,
)

from advdim.errors import InputError
from advdim.settings.common import (
    REGIMES,
    Attacking,
    Count,
    Denoiser,
    Distinct,
    Listed,
    Positive,
    Quality,
    Scalable,
    Selecting,
    Settings,
    one_of,
    validated,
)
from advdim.storage import read_text


class Adversarial(Settings):
    recipe: Annotated[str, one_of("recipe", "fast", "paper")] = "fast"
    reach: Positive | None = None  # an MSE

    @model_validator(mode="after")
    def _reach_applies(self) -> Self:
        if self.reach and self.recipe == "paper":
            raise InputError(
                "The paper's recipe fixes its own reach. Remove reach, or use the recipe 'fast'."
            )
        return self


class StudySettings(Attacking, Selecting, Scalable):
    backbones: Annotated[list[str], Listed, Field(min_length=1), Distinct] = Field(["mobilenet"])
    regimes: Annotated[
        list[Annotated[str, one_of("regime", *REGIMES)]], Listed, Field(min_length=1), Distinct
    ] = Field(["standard"])
    epochs: Count | None = None
    further_epochs: Count | None = None  # of the regimes that start from the standard network
    validation_limit: Count | None = None  # images attacked to choose the most robust network
    learning_rate: Positive | None = None
    targeted_networks: Annotated[str, one_of("choice of networks", "all", "most_robust")] = "all"
    adversarial: Adversarial = Adversarial()
    jpeg_quality: Quality = 75
    denoiser: Denoiser = Denoiser()
    localize: bool = True
    explain: bool = False
    synthetic: bool = False  # the report then says so


def study_settings(source: str | Path, options: dict[str, Any]) -> StudySettings:
    """`source` is the images, or a TOML file whose paths count from its own folder. `options` win over it."""
    path, options = Path(source), {key: value for key, value in options.items() if value is not None}
    if path.suffix.lower() != ".toml":
        return validated(StudySettings, {"images": str(source)} | options)
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    try:
        saved = validated(
            StudySettings, tomllib.loads("\n".join(read_text(path).replace("\xa0", " ").splitlines()))
        ).model_dump(exclude_unset=True)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text goes in straight quotes, and paths use /."
        ) from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    for section, key in ((saved, "images"), (saved, "out"), (saved.get("denoiser", {}), "weights")):
        if key in section and not section[key].startswith("hf:"):
            section[key] = str(path.parent / Path(section[key]).expanduser())
    merged = {k: saved.get(k, {}) | v if isinstance(v, dict) else v for k, v in options.items()}
    return validated(StudySettings, saved | merged)
