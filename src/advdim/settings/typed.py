"""Settings as people type them: lists, numbers and sizes."""

import math
import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator

from advdim.errors import InputError
from advdim.limits import check_resolution

NORM_NAMES = {"l2": "L2", "linf": "L-infinity", "l1": "L1", "l0": "L0"}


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


def as_budgets(value: Any) -> list[float]:
    """One budget or several, in ascending order: 0.5, "4/255, 8/255", or a list of either."""
    text = re.sub(r"\s*/\s*", "/", value) if isinstance(value, str) else None
    if text and re.search(r"(?<![\d./])0,\d+(?![\d./])", text):
        raise InputError(
            f"eps: {value!r} could be one budget or two. Write decimals with a point, as in 0.5."
        )
    try:  # a numerator may have decimals, as in 0.5/255
        words = re.findall(r"[^\s,;()\[\]]+", text) if text is not None else as_numbers(value)
        parts = [[float(part) for part in str(word).split("/", 1)] for word in words]
        budgets = {part[0] / (part[1] if part[1:] else 1) for part in parts}
    except (TypeError, ValueError, ZeroDivisionError):
        budgets = set()
    if not budgets or not all(0 <= eps < math.inf for eps in budgets):
        raise InputError(f"eps: expected sizes above 0, such as 0.5 or 4/255,8/255, got {value!r}.")
    return sorted(budgets)


def as_budget(value: Any) -> float:
    first, *others = as_budgets(value)
    if others or not first:
        raise InputError(f"eps: expected one size above 0, such as 0.5 or 8/255, got {value!r}.")
    return first


def check_budgets(budgets: list[float], norm: str) -> None:
    """Refuse those that every model withstands, or that none can."""
    if 0 in budgets:
        raise InputError("eps must be above 0: a budget of 0 allows no change, and gives the clean accuracy.")
    if norm == "linf" and (largest := max(budgets, default=0)) >= 1:
        raise InputError(
            f"eps {largest:g} in linf would allow any image at all, since pixels lie in [0,1]. "
            f"Did you mean {largest:g}/255?"
        )


Budget = Annotated[float, BeforeValidator(as_budget)]
Budgets = Annotated[list[float], BeforeValidator(as_budgets)]


def in_levels(eps: float) -> float | None:
    """The numerator of a budget that was written as 8/255 or 0.5/255. None for 0.2, though it is 51/255."""
    levels = round(eps * 255, 2)
    fraction, decimal = (math.isclose(way, eps, rel_tol=1e-6) for way in (levels / 255, round(eps, 4)))
    return levels if fraction and not decimal else None


def show_budget(eps: float, norm: str | None = None) -> str:
    """As it was typed, after the name of its norm if that is given."""
    levels = in_levels(eps)
    return (f"{NORM_NAMES[norm]} " if norm else "") + (f"{levels:g}/255" if levels else f"{eps:g}")


def check_default_norm(budgets: list[float]) -> None:
    """Where no norm was given. A budget that is large in one norm is next to nothing in another."""
    if budgets:
        raise InputError(
            f"eps {show_budget(budgets[0])} needs its norm, such as --norm linf or --norm l2 "
            '(in Python, norm="linf"). In L-infinity it bounds each pixel, and in L2 the whole image.'
        )
