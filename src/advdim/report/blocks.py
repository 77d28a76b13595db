"""What a report is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

Cell = Callable[[dict[str, Any]], str]


@dataclass(frozen=True)
class Table:
    """`data` goes to CSV as it is. The page and LaTeX show `columns`: a heading and a formatter for each."""

    name: str
    caption: str
    data: pd.DataFrame
    columns: dict[str, Cell]
    folded: bool = False  # on the page it opens on a click

    def cells(self, most: int | None = None) -> list[list[str]]:
        return [[cell(row) for cell in self.columns.values()] for row in self.data[:most].to_dict("records")]


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    draw: Callable[[], Figure]


type Block = str | Table | Plot


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]


@dataclass(frozen=True)
class Note:
    """Plain words under the answer."""

    question: str
    words: str
    commands: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    title: str
    answer: str
    sections: list[Section]
    results: dict[str, Any] = field(default_factory=dict)  # joins summary.json
    terminal: Table | None = None
    details: list[str] = field(default_factory=list)  # sentences that complete the answer, in smaller type
    notes: list[Note] = field(default_factory=list)

    def all_of[T: (Table, Plot)](self, kind: type[T]) -> dict[str, T]:
        """Its tables or its plots, by name."""
        blocks = (block for section in self.sections for block in section.blocks)
        return {block.name: block for block in blocks if isinstance(block, kind)}
