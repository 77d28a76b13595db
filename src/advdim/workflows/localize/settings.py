"""The settings of `advdim localize`."""

from typing import Annotated

from pydantic import (
    Field,
)

from advdim.settings.common import Count, Selecting, one_of


class LocalizeSettings(Selecting):
    method: Annotated[str, one_of("method", "conformal", "pca-box")] = "conformal"
    coverage: Annotated[float, Field(gt=0, lt=1)] = 0.95
    samples: Count = 30_000
    whole_samples: Count = 35_000
    subsamples: Annotated[int, Field(ge=0)] = 10
