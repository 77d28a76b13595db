"""The settings of `advdim subspace`."""

from typing import Annotated

from pydantic import (
    Field,
)

from advdim.settings.common import Count, Distinct, Listed, OfModel, Positive, one_of

FAMILIES = ("random", "pixels", "patch", "dct", "upsampled", "eigen", "mask", "basis")


class SubspaceSettings(OfModel):
    limit: Count | None = 64
    families: Annotated[list[Annotated[str, one_of("subspace", *FAMILIES)]], Listed, Distinct] | None = None
    k: Annotated[list[Count], Listed, Distinct] | None = None
    draws: Count = 3
    mask: str | None = None
    basis: str | None = None
    surrogate: str | None = None
    unbounded: bool = False
    budget: Positive | None = None  # an L2 radius
    rate: Annotated[float, Field(gt=0, le=1)] = 0.9
    delta: Annotated[float, Field(gt=0, lt=1)] = 0.05
