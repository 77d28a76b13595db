"""The settings that several workflows share."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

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
from advdim.limits import check_resolution
from advdim.settings.typed import as_items, as_numbers, with_sizes

REGIMES = ("standard", "adversarial", "jpeg", "denoise")
METHODS = ("auto", "pgd", "simba", "square", "hopskipjump")
OUTSIDE = "outside"  # stands for an attack that was passed as an object


def one_of(what: str, *names: str) -> Any:
    return AfterValidator(lambda given: choose(what, given, names))


def lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Listed = BeforeValidator(as_items)
Distinct = AfterValidator(lambda items: list(dict.fromkeys(items)))
Statistic = Annotated[list[float], BeforeValidator(as_numbers), Field(min_length=1)]  # for each channel
Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Resolutions = Annotated[
    list[Annotated[int, AfterValidator(check_resolution)]],
    Listed,
    Field(min_length=1),
    AfterValidator(lambda r: sorted(set(r))),
]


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


class Common(Settings):
    images: Annotated[str, Field(min_length=1)]
    out: str | None = None
    resolutions: Resolutions | None = None
    fit: Annotated[str, one_of("fit", "squash", "crop")] = "squash"
    label_column: Annotated[str | None, BeforeValidator(str)] = None
    device: str = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    @model_validator(mode="before")
    @classmethod
    def _paths_as_text(cls, given: Any) -> Any:
        return (
            {k: str(v) if isinstance(v, Path) else v for k, v in given.items()}
            if isinstance(given, dict)
            else given
        )


class Attacking(Common):
    limit: Count | None = None  # images attacked
    targets: Annotated[Literal["all"] | Count | None, BeforeValidator(lowered)] = None
    method: Annotated[str, one_of("method", *METHODS)] = "auto"
    norm: Annotated[str, one_of("norm", "l2", "linf", "l1", "l0")] = "l2"
    effort: Annotated[str, one_of("effort", "quick", "default", "thorough")] = "default"
    step: Annotated[Positive | Literal["tune"] | None, BeforeValidator(lowered)] = None  # of PGD
    queries: Count | None = None  # of a black-box attack
    compare_pgd: bool = False
    eight_bit: bool = False
    save_examples: bool = False

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.step and self.method != "pgd" and not self.compare_pgd:
            raise InputError("step is PGD's: use it with method pgd or with compare_pgd.")
        if self.queries and self.method not in METHODS[2:]:
            raise InputError("queries is the budget of simba, square and hopskipjump.")
        if self.effort != "default" and self.method != "auto":
            raise InputError("effort applies to method auto only.")
        if self.compare_pgd and (self.method == "pgd" or self.norm != "l2"):
            raise InputError("compare_pgd runs PGD beside another method, in the L2 norm.")
        return self


class OfModel(Attacking):
    model: str
    weights: str | None = None
    classes: Annotated[list[str], Listed] | None = None  # the model's, in order; or a file of them
    split: Annotated[str, one_of("split", "train", "validation", "test", "all")] | None = None
    allow_chance: bool = False
    fit: Annotated[str, one_of("fit", "squash", "crop")] | None = None  # type: ignore[assignment]
    sizes: list[tuple[int, int]] | None = None  # those of the resolutions that were given as height x width
    mean: Statistic | None = None
    std: Statistic | None = None
    transform: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _sizes_by_short_side(cls, given: Any) -> Any:
        return with_sizes(given)

    @model_validator(mode="after")
    def _one_resize(self) -> Self:
        if self.transform and self.fit:
            raise InputError("transform does the resizing itself. Leave out fit.")
        return self


class Denoiser(Settings):
    """Sizes left out follow the device: the published 17 x 64 on a GPU, and 8 x 32 on a CPU."""

    weights: str | None = None
    depth: Annotated[int, Field(ge=3)] | None = None
    width: Count | None = None
    steps: Count | None = None
    noise: Positive = 25.0


Quality = Annotated[int, Field(ge=1, le=100)]


class Scalable(Common):
    # The address of a Ray cluster. True and "local" start one on this machine.
    ray: Annotated[str | None, BeforeValidator(lambda given: "local" if given is True else given or None)] = (
        None
    )


class Gating(Settings):
    fail_under: Positive | None = None
    min_accuracy: Fraction | None = None
    min_class_accuracy: Fraction | None = None
    min_robust_accuracy: Fraction | None = None  # at each of the run's budgets
    min_certified_accuracy: Fraction | None = None  # of the smoothed model, likewise
    baseline: Annotated[str, Field(min_length=1)] | None = None  # a run folder
    max_drop: Annotated[float, Field(ge=0, lt=1)] = 0.01  # against it: one photo in a hundred
    allow_black_box: bool = False

    @property
    def gates_distance(self) -> bool:
        """In the run's own norm."""
        return bool(self.baseline) or self.min_robust_accuracy is not None

    @property
    def gates_robustness(self) -> bool:
        return bool(self.fail_under) or self.gates_distance

    @property
    def gated(self) -> bool:
        floors = (self.min_accuracy, self.min_class_accuracy, self.min_certified_accuracy)
        return self.gates_robustness or any(floor is not None for floor in floors)


class Selecting(Common):
    """Which photos make a data set."""

    preset: Annotated[str, one_of("preset", "food30", "vegseed", "resynthdb")] | None = None
    classes: Annotated[list[str], Listed] | None = None
    per_class: Count | None = None
    download: bool = False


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
                e["msg"].removeprefix("Input should be ")
                for e in error.errors()
                if e["loc"][:1] == problem["loc"][:1]
            )
        )
        raise InputError(f"{name}: expected {expected}, got {problem['input']!r}.") from error
