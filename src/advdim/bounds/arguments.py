"""Range checks for vectorized arguments."""

import math

import numpy as np
from numpy.typing import ArrayLike

from advdim.errors import InputError

type Values = np.ndarray  # a NumPy scalar where every argument was a scalar


def within(
    name: str, given: ArrayLike, low: float = -math.inf, high: float = math.inf, *, strict: str = ""
) -> Values:
    """`strict` names the ends, "low" and "high", that are themselves out of range."""
    values = np.asarray(given, dtype=float)
    fine = np.isfinite(values) & (values >= low) & (values <= high)
    fine &= ~(("low" in strict) & (values == low)) & ~(("high" in strict) & (values == high))
    if not fine.all():
        opens, closes = (
            "(" if "low" in strict or low == -math.inf else "[",
            ")" if "high" in strict or high == math.inf else "]",
        )
        raise InputError(
            f"{name} must lie in {opens}{low:g}, {high:g}{closes}, got {values[~fine].flat[0]:g}."
        )
    return values
