"""The settings of `advdim harden`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from advdim.errors import InputError
from advdim.settings.common import OfModel, Resolutions, Seeded
from advdim.settings.declaring import Count, Positive, one_of, option
from advdim.settings.typed import Budget, check_budgets, check_default_norm
from advdim.smoothing.settings import Smoothing

DRAWS = 1000  # for each certificate: they reach 2.4 sigma
MOST_STAGES = 6


class Training(Seeded):
    eps: Budget | None = option(
        None, "SIZE", "The size of change to withstand, in --norm, such as 0.5 or 4/255."
    )
    norm: Annotated[str, one_of("norm for hardening", "l2", "linf")] = option(
        "l2", "l2|linf", "The norm of --eps, which must be named."
    )
    sigma: Positive | None = option(
        None, "SIZE", "Train for randomized smoothing with this noise, in place of an attack."
    )
    max_drop: Annotated[float, Field(ge=0, lt=1)] | None = option(
        None, "SHARE", "Keep the most robust model that loses at most this clean accuracy, such as 0.02."
    )
    epochs: Count | None = option(None, "N", "Of the last stage. Default: 10, or up to 40 on few photos.")
    learning_rate: Positive | None = option(None, "RATE", "AdamW's peak. Default: from the model's layers.")
    # It turns a b into a d, so only the user can allow it.
    mirror: bool = option(False, None, "Also train on mirror images, if that keeps every class.")

    @property
    def budget(self) -> float:
        """At which the result is judged."""
        budget = self.eps or self.sigma
        assert budget
        return budget

    @model_validator(mode="after")
    def _one_threat(self) -> Self:
        if not (self.eps or self.sigma):
            raise InputError("Give a budget, as in --eps 4/255 --norm linf, or the noise --sigma.")
        if self.eps and "norm" not in self.model_fields_set:
            check_default_norm([self.eps])
        check_budgets([self.budget], self.norm)
        if self.sigma and (self.norm != "l2" or self.max_drop is not None):
            raise InputError("sigma trains one model for certificates in L2. Leave out norm and max_drop.")
        return self


class HardenSettings(Training, OfModel):
    resolutions: Resolutions | None = option(
        None, "64|48x64", "The size in px. By default the model's own.", "--resolution", "--resolutions"
    )
    limit: Count | None = option(None, "N", "Attack at most N held-out photos. Default: 500.")
    stages: Annotated[int, Field(ge=1, le=MOST_STAGES)] | None = option(
        None, "N", "Keep a model at N budgets, each twice the last, up to --eps. Default: 3."
    )
    draws: Count | None = option(None, "N", f"With --sigma, the draws of each certificate. Default: {DRAWS}.")

    @property
    def smoothing(self) -> Smoothing | None:
        return Smoothing(self.sigma, self.draws or DRAWS) if self.sigma else None

    @model_validator(mode="after")
    def _applies(self) -> Self:
        if len(self.resolutions or ()) > 1:
            raise InputError("A model is hardened at one resolution. Give one.")
        if self.stages if self.smoothing else self.draws:
            raise InputError("draws goes with --sigma, and stages with training against an attack.")
        return self
