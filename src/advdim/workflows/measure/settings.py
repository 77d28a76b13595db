"""The settings of `advdim measure`."""

from typing import Annotated

from pydantic import (
    AfterValidator,
)

from advdim.errors import choose
from advdim.settings.common import METHODS, OUTSIDE, Denoiser, Gating, OfModel, Quality, Scalable, one_of


def _method_or_function(given: str) -> str:
    return given if ".py:" in given else choose("method", given, [*METHODS, OUTSIDE])


class MeasureSettings(OfModel, Scalable, Gating):
    method: Annotated[str, AfterValidator(_method_or_function)] = "auto"
    eight_bit: bool = True
    defense: Annotated[str, one_of("defense", "jpeg", "denoise")] | None = None
    jpeg_quality: Quality = 75
    denoiser: Denoiser = Denoiser()
    oracle: str | None = None
