"""A condition of the release gate has a value and a limit. NaN meets no limit."""

import math
from dataclasses import dataclass

from advdim.analysis.loose import marked


@dataclass(frozen=True)
class Condition:
    name: str
    value: float
    limit: float
    passed: bool
    reason: str  # what was found, in words that fit both verdicts
    resolution: int | None = None
    model: str | None = None
    eps: float | None = None
    loose: bool = False  # its value is a loose figure


ROUNDING = 1e-9  # of a limit, so that losing 1 photo of 100 meets a limit of 0.01


def at_least(name: str, value: float, limit: float, reason: str, *, loose: bool = False) -> Condition:
    return Condition(name, value, limit, bool(value >= limit - ROUNDING * abs(limit)), reason, loose=loose)


def figure_at_least(name: str, value: float, limit: float, words: str, shown: str, loose: bool) -> Condition:
    """For a value that rests on an attack. It is `shown` in the place that `words` leave for it."""
    before, _, after = words.rpartition("{}")  # the last, since the name of a class may hold one too
    return at_least(name, value, limit, before + marked(shown, loose) + after, loose=loose)


def holds(name: str, passed: bool, reason: str) -> Condition:
    return Condition(name, 1 if passed else 0, 1, passed, reason)


def unknown(name: str, limit: float, why: str) -> Condition:
    return Condition(name, math.nan, limit, False, f"{name.replace('_', ' ')} cannot be judged: {why}")
