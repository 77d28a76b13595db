"""The settings of `advdim measure`."""

from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from advdim.errors import InputError, choose
from advdim.settings.common import (
    METHODS,
    ON_THE_GRID,
    OUTSIDE,
    Attacking,
    Defending,
    Gating,
    OnHeldOut,
    Scalable,
)
from advdim.settings.declaring import Count, Positive, one_of, option
from advdim.settings.typed import Budgets, check_budgets, check_default_norm
from advdim.smoothing.settings import Smoothing


def _method_or_function(given: str) -> str:
    return given if ".py:" in given else choose("method", given, [*METHODS, OUTSIDE])


class MeasureSettings(Scalable, Defending, Gating, OnHeldOut, Attacking):
    method: Annotated[str, AfterValidator(_method_or_function)] = option(
        "auto", "NAME", f"One of {', '.join(METHODS)}, or file.py:function."
    )
    eight_bit: bool = option(True, None, ON_THE_GRID, "--8bit/--no-8bit")
    eps: Budgets | None = option(None, "4/255,8/255", "Give robust accuracy at these budgets, in --norm.")
    certify: bool = option(False, None, "Also certify and attack the model smoothed with Gaussian noise.")
    sigma: Positive = option(Smoothing.sigma, "SIZE", "The noise of --certify, for pixels in [0,1].")
    draws: Count = option(Smoothing.draws, "N", "Draws of noise for each certificate.")
    defense: Annotated[str, one_of("defense", "jpeg", "denoise")] | None = option(
        None, "jpeg|denoise", "Put a defense in front of the model."
    )
    oracle: str | None = option(None, "file.py:function", "A labelling function, for the error-region risk.")

    @property
    def smoothing(self) -> Smoothing | None:
        return Smoothing(self.sigma, self.draws) if self.certify else None

    @model_validator(mode="after")
    def _budgets_apply(self) -> Self:
        if self.min_robust_accuracy is not None and not self.eps:
            raise InputError("min_robust_accuracy needs a budget, as in --eps 8/255 --norm linf.")
        if "norm" not in self.model_fields_set:
            check_default_norm(self.eps or [])
        check_budgets(self.eps or [], self.norm)
        return self

    @model_validator(mode="after")
    def _gate_applies(self) -> Self:
        if self.min_certified_accuracy is not None and not (self.certify and self.eps and self.norm == "l2"):
            raise InputError("min_certified_accuracy needs a radius, as in --certify --eps 0.25 --norm l2.")
        if self.max_drop != Gating().max_drop and not self.baseline:
            raise InputError("max_drop is a loss against another run: use it with --baseline.")
        return self

    @model_validator(mode="after")
    def _smoothing_applies(self) -> Self:
        if not self.smoothing and (stray := sorted({"sigma", "draws"} & self.model_fields_set)):
            raise InputError(f"{stray[0]} belongs to randomized smoothing: use it with --certify.")
        return self
