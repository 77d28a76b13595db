"""The settings of `advdim harden`."""

from typing import Annotated, Any, Self

from pydantic import model_validator

from advdim.errors import InputError
from advdim.settings.common import OfModel, Resolutions, Seeded
from advdim.settings.declaring import Count, Positive, one_of, option
from advdim.settings.typed import Budget, as_budgets, check_budgets, check_default_norm


class Training(Seeded):
    eps: Budget = option(..., "SIZE", "The size of change to withstand, in --norm, such as 0.5 or 4/255.")
    norm: Annotated[str, one_of("norm for hardening", "l2", "linf")] = option(
        ..., "l2|linf", "The norm of --eps."
    )
    epochs: Count | None = option(None, "N", "Default: 10, or up to 40 on few photos.")
    learning_rate: Positive | None = option(None, "RATE", "AdamW's peak. Default: from the model's layers.")
    # It turns a b into a d, so only the user can allow it.
    mirror: bool = option(False, None, "Also train on mirror images, if that keeps every class.")

    @model_validator(mode="before")
    @classmethod
    def _with_its_norm(cls, given: Any) -> Any:
        if "eps" in given and "norm" not in given:
            check_default_norm(as_budgets(given["eps"]))
        return given

    @model_validator(mode="after")
    def _in_pixels(self) -> Self:
        check_budgets([self.eps], self.norm)
        return self


class HardenSettings(Training, OfModel):
    TRAINS = True
    FIXED = (
        "targets",
        "method",
        "effort",
        "step",
        "queries",
        "compare_pgd",
        "eight_bit",
        "save_examples",
        "split",
    )

    resolutions: Resolutions | None = option(
        None, "64|48x64", "The size in px. By default the model's own.", "--resolution", "--resolutions"
    )
    limit: Count | None = option(None, "N", "Attack at most N held-out photos. Default: 500.")

    @model_validator(mode="after")
    def _applies(self) -> Self:
        if len(self.resolutions or ()) > 1:
            raise InputError("A model is hardened at one resolution. Give one.")
        if stray := [name for name in self.FIXED if name in self.model_fields_set]:
            raise InputError(f"harden takes no {stray[0]}. It is an option of measure.")
        return self
