"""Settings as people type them: lists, numbers and sizes."""

import re
from fractions import Fraction
from typing import Any

from advdim.errors import InputError
from advdim.limits import check_resolution


def as_items(value: Any) -> Any:
    """A list may be typed as "64, 128", or as one bare value."""
    if isinstance(value, str):
        return [item.strip() for item in value.replace(";", ",").split(",") if item.strip()]
    return [value] if isinstance(value, int) else value


def as_numbers(value: Any) -> Any:
    """One number or several: "0.5,0.5,0.5", "(0.5 0.5 0.5)", "1/255", a list or a tensor."""
    if isinstance(value, str):
        try:
            return [float(Fraction(word)) for word in re.findall(r"[^\s,;()\[\]]+", value)]
        except (ValueError, ZeroDivisionError) as error:
            raise InputError(
                f"Expected numbers such as 0.485,0.456,0.406 or 1/255, got {value!r}."
            ) from error
    value = value.flatten().tolist() if hasattr(value, "flatten") else value
    return [value] if isinstance(value, int | float) else value


def with_sizes(given: Any) -> Any:
    """A resolution of "48x64" or (48, 64) becomes its short side, and goes whole into `sizes`."""
    items = as_items(given.get("resolutions")) if isinstance(given, dict) else None
    if not isinstance(items, list | tuple):
        return given
    parts = [re.split(r"\s*[xX\u00d7]\s*", item) if isinstance(item, str) else item for item in items]
    pairs = {i: part for i, part in enumerate(parts) if isinstance(part, list | tuple) and len(part) == 2}
    if not pairs or not all(str(side).isdecimal() for pair in pairs.values() for side in pair):
        return given
    sizes = {i: tuple(check_resolution(int(side)) for side in pair) for i, pair in pairs.items()}
    resolutions = [min(sizes[i]) if i in sizes else item for i, item in enumerate(items)]
    if len(set(map(str, resolutions))) < len(resolutions):
        raise InputError("Resolutions go by their short side, so two of them cannot share it.")
    return given | {"resolutions": resolutions, "sizes": sorted(sizes.values())}
