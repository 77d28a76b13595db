"""The settings of `advdim subspace`."""

from typing import Annotated

from pydantic import Field

from advdim.settings.common import A_SAMPLE, OnHeldOut, Searching
from advdim.settings.declaring import Count, Distinct, Listed, Positive, one_of, option

FAMILIES = ("random", "pixels", "patch", "dct", "upsampled", "eigen", "mask", "basis")


class SubspaceSettings(OnHeldOut, Searching):
    limit: Count | None = option(64, "N", A_SAMPLE)
    families: Annotated[list[Annotated[str, one_of("subspace", *FAMILIES)]], Listed, Distinct] | None = (
        option(None, "A,B", "random, pixels, dct, upsampled, eigen (these by default), patch.")
    )
    k: Annotated[list[Count], Listed, Distinct] | None = option(
        None, "12,48", "Sizes of the subspaces. Default: 12,48,192,768,3072."
    )
    draws: Count = option(3, "N", "Of each random subspace.")
    mask: str | None = option(None, "FILE", "An image whose bright pixels may change.")
    basis: str | None = option(None, "FILE", "An (n, k) .npy matrix of orthonormal columns.")
    surrogate: str | None = option(None, "MODEL", "Fit the eigenvectors on this model's gradients.")
    unbounded: bool = option(False, None, "Let images leave [0,1], as the theory does.")
    budget: Positive | None = option(
        None, "RADIUS", "In L2, for the smallest k and the universal perturbation."
    )
    rate: Annotated[float, Field(gt=0, le=1)] = option(0.9, "SHARE", "The fooling rate wanted.")
    delta: Annotated[float, Field(gt=0, lt=1)] = option(0.05, "SHARE", "Of (alpha, delta)-viability.")
