"""Which column of a table holds the class. Where two could, the user is asked."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from advdim.data.collection import folded
from advdim.data.table_formats import NUMBER, Row, head
from advdim.errors import InputError, suggestion

LABEL_HEADS: tuple[str, ...] = (
    "label",
    "labels",
    "class",
    "category",
    "target",
    "classname",
    "classid",
    "labelid",
    "y",
)
LABEL_HEADS += ("labelname", "categoryid", "categoryname", "choice", "truelabel", "groundtruth")
OTHER_HEADS = re.compile(
    r"(image|img)?(id|idx|index|width|height)|.*(url|link)|unnamed\d*|[xy](min|max|[012])|x|w|h"
    r"|notes?|comments?|remarks?|description|caption"
)
BOX = 4  # numbers that follow the class in Tiny-ImageNet's annotations


@lru_cache(maxsize=4096)  # a column holds few distinct values
def whole_number(cell: str) -> int | None:
    if NUMBER.fullmatch(cell) and (number := float(cell.replace(",", "."))).is_integer():
        return int(number)
    return None


def ambiguous(source: object, names: Sequence[str]) -> InputError:
    return InputError(
        f"{source}: cannot tell which of {', '.join(names)} holds the class. Choose one with "
        "--label-column (in Python, label_column=)."
    )


def same_classes(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether two columns say the same: letter for letter, or one by number and one by name."""
    pairs = {(folded(str(a)), folded(str(b))) for a, b in zip(first, second, strict=True)}
    lefts, rights = ({pair[side] for pair in pairs} for side in (0, 1))
    numeric = [all(whole_number(value) is not None for value in values) for values in (lefts, rights)]
    return all(a == b for a, b in pairs) or (
        numeric[0] != numeric[1] and len(lefts) == len(rights) == len(pairs)
    )


def label_columns(
    path: Path, header: list[str], rows: list[Row], taken: set[int | None], chosen: str | None
) -> list[int]:
    """None for unlabelled images, one, or a column of 0 and 1 for each class."""
    width = max(len(header), *(len(row.cells) for row in rows))
    names = [(header[i] if i < len(header) else "") or f"column {i + 1}" for i in range(width)]
    heads = [head(name) for name in names]
    if chosen:
        wanted = [i for i in range(width) if head(chosen) in (heads[i], f"column{i + 1}", str(i + 1))]
        if not wanted:
            raise InputError(f"{path} has no column {chosen!r}. {suggestion(chosen, names)}")
        return wanted[:1]
    cells = {i: [row[i] for row in rows] for i in range(width) if i not in taken}
    named = sorted((i for i in cells if heads[i] in LABEL_HEADS), key=lambda i: LABEL_HEADS.index(heads[i]))
    if "x" in heads or len(named) > 1:  # then y is a coordinate
        named = [i for i in named if heads[i] != "y"] or named
    others = [
        i
        for i, values in cells.items()
        if any(values) and not OTHER_HEADS.fullmatch(heads[i]) and not _row_numbers(values, header, i)
    ]
    marks = [i for i, values in cells.items() if header and {whole_number(v) for v in set(values)} <= {0, 1}]
    # A class may be called "label", "target" or "x", so columns of marks are recognized by their values.
    one_each = all(sum(whole_number(row[i]) or 0 for i in marks) == 1 for row in rows)
    if len(marks) > 1 and set(others + named) <= set(marks) and (one_each or not named):
        return marks
    if named:
        filled = [i for i in named if any(cells[i])] or named
        if not all(same_classes(cells[filled[0]], cells[i]) for i in filled[1:]):
            raise ambiguous(path, [names[i] for i in sorted(filled)])
        return filled[:1]
    worded = [i for i in others if 2 * sum(not NUMBER.fullmatch(value) for value in cells[i]) > len(rows)]
    if not header and len(others) == 1 + BOX and len(worded) == 1:
        return worded
    if len(others) > 1:
        raise ambiguous(path, [names[i] for i in others])
    return others


def _row_numbers(values: list[str], header: list[str], column: int) -> bool:
    """The unnamed first column that pandas writes."""
    return column == 0 and header[:1] == [""] and len(set(values)) == len(values)
