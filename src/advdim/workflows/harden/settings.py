"""The settings of `advdim harden`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from advdim.errors import InputError
from advdim.settings.common import Count, OfModel, Positive, Settings, one_of
from advdim.settings.typed import Budget, check_budgets, check_default_norm

Norm = Annotated[str, one_of("norm for hardening", "l2", "linf")]


class Training(Settings):
    eps: Budget
    norm: Norm = "l2"
    epochs: Count | None = None
    learning_rate: Positive | None = None
    mirror: bool = False  # it turns a b into a d, so only the user can allow it
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    @model_validator(mode="after")
    def _in_pixels(self) -> Self:
        check_budgets([self.eps], self.norm)
        if "norm" not in self.model_fields_set:
            check_default_norm([self.eps])
        return self


class HardenSettings(Training, OfModel):
    @model_validator(mode="after")
    def _applies(self) -> Self:
        if len(self.resolutions or ()) > 1:
            raise InputError("A model is hardened at one resolution. Give one.")
        attacks = (
            "targets",
            "method",
            "effort",
            "step",
            "queries",
            "compare_pgd",
            "eight_bit",
            "save_examples",
        )
        if stray := [name for name in (*attacks, "split") if name in self.model_fields_set]:
            raise InputError(f"harden takes no {stray[0]}. It is an option of measure.")
        return self
