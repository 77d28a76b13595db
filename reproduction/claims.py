"""A claim, the tests that decide it, and how both are written down."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd

from advdim.bounds.quantile import Estimate

CONFIRMED, CONTRADICTED, OPEN = "confirmed", "contradicted", "too few photos to tell"

PAPER = "The paper"  # heads the column of its own results


@dataclass(frozen=True)
class Test:
    """The claim holds if the true value lies between `least` and `most`."""

    of: str
    ours: Estimate
    paper: float = math.nan
    least: float = -math.inf
    most: float = math.inf

    @property
    def verdict(self) -> str:
        if self.ours.high < self.least or self.ours.low > self.most:
            return CONTRADICTED
        sure = self.least <= self.ours.low and self.ours.high <= self.most
        return CONFIRMED if sure and not self.ours.loose else OPEN


@dataclass(frozen=True)
class Claim:
    words: str
    measured: str = ""  # what the tests' values are
    tests: list[Test] = field(default_factory=list)
    paper_heading: str = PAPER

    @property
    def verdict(self) -> str:
        counts = Counter(test.verdict for test in self.tests)
        if len(counts) <= 1:
            return f"**{next(iter(counts), 'not run').capitalize()}**"
        parts = (f"{name} in {counts[name]}" for name in (CONTRADICTED, CONFIRMED, OPEN) if counts[name])
        return f"**{'; '.join(parts).capitalize()}**, of {len(self.tests)}"

    def against_the_paper(self) -> str:
        """A claim can hold in its direction, and still not in its size."""
        compared = [test for test in self.tests if not math.isnan(test.paper)]
        outside = [test for test in compared if not test.ours.low <= test.paper <= test.ours.high]
        if self.paper_heading != PAPER or not outside:
            return ""
        where = "in every row" if outside == self.tests else "for " + "; ".join(test.of for test in outside)
        return f"The size differs from the paper's, which lies outside our interval {where}."

    def table(self) -> str:
        rows = [
            {
                "": test.of,
                self.paper_heading: number(test.paper),
                "Ours": shown(test.ours),
                "Verdict": test.verdict,
            }
            for test in self.tests
        ]
        return markdown(pd.DataFrame(rows).loc[:, lambda table: (table != "").any()])


def number(value: float) -> str:
    if not math.isfinite(value):
        return "" if math.isnan(value) else "∞" if value > 0 else "-∞"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1e}".replace("e-0", "e-") if 0 < abs(value) < 0.005 else f"{value:z.2f}"


def plain(value: float) -> str:
    return f"{value:z.2f}"


def shown(value: Estimate, form: Callable[[float], str] = number) -> str:
    interval = "" if value.low == value.high else f" ({form(value.low)} to {form(value.high)})"
    return form(value.value) + interval + " (loose)" * value.loose


def from_columns(row: dict, name: str) -> Estimate:
    return Estimate(row[name], row[f"{name}_low"], row[f"{name}_high"], bool(row.get("loose")))


def markdown(table: pd.DataFrame) -> str:
    lines = [list(table), ["---"] * table.shape[1], *table.fillna("").astype(str).to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
