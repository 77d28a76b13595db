"""The settings of `advdim localize`."""

from typing import Annotated

from pydantic import Field

from advdim.settings.common import Placed, Resolutions, Selecting
from advdim.settings.declaring import Count, one_of, option


class LocalizeSettings(Selecting, Placed):
    resolutions: Resolutions | None = option(None, "32,48", "Image sizes in px. Default: 32,48,64,96.")
    method: Annotated[str, one_of("method", "conformal", "pca-box")] = option(
        "conformal", "NAME", "conformal, or pca-box, the paper's."
    )
    coverage: Annotated[float, Field(gt=0, lt=1)] = option(0.95, "SHARE", "Of the conformal ellipsoid.")
    samples: Count = option(30_000, "N", "Augmented images for each class's box.")
    whole_samples: Count = option(35_000, "N", "In each subsample of the whole set.")
    subsamples: Annotated[int, Field(ge=0)] = option(10, "N", "Of the whole set.")
