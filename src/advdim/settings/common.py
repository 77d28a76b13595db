"""The settings that several workflows share."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from advdim.errors import InputError
from advdim.limits import check_resolution
from advdim.settings.declaring import Count, Fraction, Listed, Positive, Settings, lowered, one_of, option
from advdim.settings.typed import as_numbers, with_sizes

REGIMES = ("standard", "adversarial", "jpeg", "denoise")
METHODS = ("auto", "pgd", "simba", "square", "hopskipjump")
OUTSIDE = "outside"  # stands for an attack that was passed as an object

A_SAMPLE = "Attack a seeded sample of N images, stratified by class."
ON_THE_GRID = "Also search among images on the files' own levels. On by default in measure."

Fit = Annotated[str, one_of("fit", "squash", "crop")]
Statistic = Annotated[list[float], BeforeValidator(as_numbers), Field(min_length=1)]  # for each channel
Resolutions = Annotated[
    list[Annotated[int, AfterValidator(check_resolution)]],
    Listed,
    Field(min_length=1),
    AfterValidator(lambda r: sorted(set(r))),
]


class Seeded(Settings):
    seed: Annotated[int, Field(ge=0, lt=2**31)] = option(0, "N", "Decides samples, splits and training.")


class Common(Seeded):
    out: str | None = option(None, "DIR", "The run folder. By default a folder under runs/.")
    images: Annotated[str, Field(min_length=1)]
    label_column: Annotated[str | None, BeforeValidator(str)] = option(
        None, "NAME", "The column of a label file that holds the class."
    )

    @model_validator(mode="before")
    @classmethod
    def _paths_as_text(cls, given: Any) -> Any:
        return (
            {k: str(v) if isinstance(v, Path) else v for k, v in given.items()}
            if isinstance(given, dict)
            else given
        )


class Placed(Common):
    device: str = option("auto", "NAME", "cpu, cuda, cuda:1 and so on, or auto for a GPU if there is one.")


class Searching(Placed):
    """One attack, and what it is run on."""

    limit: Count | None = option(None, "N", A_SAMPLE)
    targets: Annotated[Literal["all"] | Count | None, BeforeValidator(lowered)] = option(
        None, "all|N", "Also attack toward every class (at most 40), or toward a seeded sample of N."
    )
    method: Annotated[str, one_of("method", *METHODS)] = option(
        "auto", "NAME", f"One of {', '.join(METHODS)}."
    )
    effort: Annotated[str, one_of("effort", "quick", "default", "thorough")] = option(
        "default", "NAME", "quick, default or thorough."
    )
    step: Positive | None = option(None, "SIZE", "PGD's step. Default: 0.01.")
    queries: Count | None = option(None, "N", "Budget for each image, for a black-box method.")

    @property
    def runs_pgd(self) -> bool:
        return self.method == "pgd"

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.step and not self.runs_pgd:
            beside = " or with compare_pgd" if isinstance(self, Attacking) else ""
            raise InputError(f"step is PGD's: use it with method pgd{beside}.")
        if self.queries and self.method not in METHODS[2:]:
            raise InputError("queries is the budget of simba, square and hopskipjump.")
        if self.effort != "default" and self.method != "auto":
            raise InputError("effort applies to method auto only.")
        return self


class Attacking(Searching):
    """With a choice of norm, and the attacks that may run beside the main one."""

    norm: Annotated[str, one_of("norm", "l2", "linf", "l1", "l0")] = option(
        "l2", "NAME", "l2, linf, l1 or l0. A budget must name it."
    )
    step: Annotated[Positive | Literal["tune"] | None, BeforeValidator(lowered)] = option(  # type: ignore[assignment]
        None, "SIZE|tune", "PGD's step (default 0.01), or tune it on other images."
    )
    compare_pgd: bool = option(
        False, None, "Also run the paper's PGD, and show how far it overstates robustness."
    )
    eight_bit: bool = option(False, None, ON_THE_GRID, "--8bit/--no-8bit")
    save_examples: bool = option(False, None, "Write verified examples as image files.")

    @property
    def runs_pgd(self) -> bool:
        return self.method == "pgd" or self.compare_pgd

    @model_validator(mode="after")
    def _comparison_applies(self) -> Self:
        if self.compare_pgd and (self.method == "pgd" or self.norm != "l2"):
            raise InputError("compare_pgd runs PGD beside another method, in the L2 norm.")
        return self


class Described(Settings):
    """What a user can say of a model."""

    weights: str | None = option(None, "FILE", "Local weights for timm:NAME, torchvision:NAME or a factory.")
    classes: Annotated[list[str], Listed] | None = option(
        None, "A,B|FILE", "The model's classes in the order of its outputs; zero-shot for CLIP."
    )
    mean: Statistic | None = option(
        None, "R,G,B", "The model's normalization, for pixels in [0,1]. By default its own."
    )
    std: Statistic | None = option(None, "R,G,B", "See --mean. A fraction such as 1/255 works too.")
    bgr: bool = option(False, None, "The network takes blue first, as Caffe's do. --mean stays in RGB order.")


class OfModel(Described, Placed):
    model: str
    resolutions: Resolutions | None = option(
        None, "64,128", "Image sizes in px, or height x width as in 48x64. By default the model's own."
    )
    sizes: list[tuple[int, int]] | None = None  # those of the resolutions that were given as height x width
    fit: Fit | None = option(
        None,
        "squash|crop",
        "Resize the whole photo, or its center. By default the model's recipe, or squash.",
    )
    transform: str | None = option(
        None, "file.py:function", "Your own resize: from an image to pixels in [0,1]."
    )
    allow_chance: bool = option(False, None, "Go on even if accuracy is near chance.")

    @model_validator(mode="before")
    @classmethod
    def _sizes_by_short_side(cls, given: Any) -> Any:
        return with_sizes(given)

    @model_validator(mode="after")
    def _one_resize(self) -> Self:
        if self.transform and self.fit:
            raise InputError("transform does the resizing itself. Leave out fit.")
        return self


class OnHeldOut(OfModel):
    """For a model that is judged as it is."""

    split: Annotated[str, one_of("split", "train", "validation", "test", "all")] | None = option(
        None, "NAME", "train, validation, test or all. By default test, where IMAGES has splits."
    )


class Denoiser(Settings):
    """Sizes left out follow the device: the published 17 x 64 on a GPU, and 8 x 32 on a CPU."""

    weights: str | None = option(
        None, "FILE", "DnCNN weights. Without them a denoiser is trained.", "--denoiser"
    )
    depth: Annotated[int, Field(ge=3)] | None = None
    width: Count | None = None
    steps: Count | None = None
    noise: Positive = 25.0


class Defending(Settings):
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] = option(75, "N", "Of the JPEG defense.")
    denoiser: Denoiser = Denoiser()


class Scalable(Placed):
    # True and "local" start a cluster on this machine.
    ray: Annotated[str | None, BeforeValidator(lambda given: "local" if given is True else given or None)] = (
        option(
            None, "[ADDRESS]", "Run the jobs on Ray: on this machine, or on the cluster at HOST:PORT or auto."
        )
    )


class Gating(Settings):
    fail_under: Positive | None = option(
        None, "MSE", "Gate: MSE90 over all photos must be at least this at every resolution."
    )
    min_accuracy: Fraction | None = option(
        None, "SHARE", "Gate: accuracy must be at least this, such as 0.9."
    )
    min_class_accuracy: Fraction | None = option(
        None, "SHARE", "Gate: the accuracy of every class must be at least this."
    )
    min_robust_accuracy: Fraction | None = option(
        None, "SHARE", "Gate: robust accuracy must be at least this at every budget of --eps."
    )
    min_certified_accuracy: Fraction | None = option(
        None, "SHARE", "Gate: with --certify, at least this must be certified at every --eps."
    )
    baseline: Annotated[str, Field(min_length=1)] | None = option(
        None, "RUN", "Gate: accuracy, and robustness in --norm, must be no worse than in this run."
    )
    max_drop: Annotated[float, Field(ge=0, lt=1)] = option(
        0.01, "SHARE", "The loss against --baseline that is accepted."
    )
    allow_black_box: bool = option(
        False, None, "Let a gate judge a model with no gradient, on loose distances."
    )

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

    resolutions: Resolutions | None = option(None, "64,128", "Image sizes in px.")
    fit: Fit = option("squash", "squash|crop", "Resize the whole photo, or its central square.")
    preset: Annotated[str, one_of("preset", "food30", "vegseed", "resynthdb")] | None = option(
        None, "NAME", "The layout of one of the paper's sets: food30, vegseed or resynthdb."
    )
    classes: Annotated[list[str], Listed] | None = option(None, "A,B", "Use only these classes.")
    per_class: Count | None = option(None, "N", "Use a seeded sample of N photos from each class.")
    download: bool = option(False, None, "With the preset food30, fetch Food-101 into IMAGES.")
