"""Reading a CSV of files and labels, as people and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from functools import cache
from pathlib import Path, PurePosixPath

from advdim.data.collection import SPLITS, SUFFIXES, Collection, Photo, collected, folded
from advdim.errors import InputError
from advdim.storage import read_text

LABEL_HEADS = ("label", "labels", "class", "category", "target", "classname", "classid", "labelid", "y")
SPLIT_HEADS = ("split", "set", "subset", "partition")
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "-")
NUMBER = re.compile(r"\+?\d+(?:[.,]\d*)?(?:e[+-]?\d{1,2})?", re.IGNORECASE)

Row = tuple[int, list[str]]  # a line number and its cells


def read_table(path: Path) -> Collection:
    rows, file_column = _rows(path)
    first = next(i for i, (_, cells) in enumerate(rows) if _is_image(_cell(cells, file_column)))
    above = [cells for _, cells in rows[:first] if _cell(cells, file_column) and sum(map(bool, cells)) > 1]
    header = next(
        (cells for cells in above if {_head(c) for c in cells} & set(LABEL_HEADS)), above[-1] if above else []
    )
    heads = [_head(cell) for cell in header]
    data = [(line, cells) for line, cells in rows[first:] if [_head(cell) for cell in cells] != heads]
    split_column = next((heads.index(head) for head in SPLIT_HEADS if head in heads), None)
    label_column = _label_column(path, header, data, {file_column, split_column})

    listing = cache(lambda folder: {folded(p.name): p for p in folder.iterdir()} if folder.is_dir() else {})

    def locate(name: str) -> Path:
        found = path.parent / name
        if not found.exists():  # typed on a system that ignores case
            found = path.parent
            for part in PurePosixPath(name).parts:
                found = listing(found).get(folded(part), found / part)
        return found

    photos: dict[Path, Photo] = {}
    skipped = {}
    for line, cells in data:
        name = _cell(cells, file_column).replace("\\", "/")
        if not _is_image(name):
            skipped[f"{path.name}, line {line}"] = f"{name!r} is not the name of an image"
            continue
        label = None if label_column is None else _label(path, line, _cell(cells, label_column))
        split = None if split_column is None else SPLITS.get(_cell(cells, split_column).lower())
        if split_column is not None and split is None:
            given = _cell(cells, split_column)
            raise InputError(f"{path}, line {line}: the split {given!r} is not train, validation or test.")
        photo = Photo(name, locate(name), label, split)
        earlier = photos.setdefault(photo.path, photo)
        if folded(earlier.label or "") != folded(label or ""):
            raise InputError(f"{path}, line {line}: {name} is labelled both {earlier.label!r} and {label!r}.")
    return collected(list(photos.values()), skipped)


def _rows(path: Path) -> tuple[list[Row], int]:
    """The rows under the separator that isolates the most file names, and the column that holds them."""
    text, best = read_text(path), None
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from error
        rows = [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("# ")]
        columns = Counter(i for _, cells in rows for i, cell in enumerate(cells) if _is_image(cell))
        for column, count in columns.most_common(1):
            score = (sum(len(cells) > 1 and _is_image(_cell(cells, column)) for _, cells in rows), count)
            if best is None or score > best[0]:
                best = (score, rows, column)
    if best is None:
        raise InputError(f"{path} has no column of image files. Expected rows such as 'cat/001.jpg,cat'.")
    return best[1], best[2]


def _label_column(path: Path, header: list[str], data: list[Row], taken: set[int | None]) -> int | None:
    heads = [_head(cell) for cell in header]
    for head in LABEL_HEADS:
        if heads.count(head) > 1:
            raise InputError(f"{path} has two columns named {head!r}. Keep one.")
        if head in heads:
            return heads.index(head)
    others = sorted({i for _, cells in data for i, cell in enumerate(cells) if cell} - taken)
    if len(others) > 1:
        names = ", ".join(_cell(header, i) or f"column {i + 1}" for i in others)
        raise InputError(f"{path}: cannot tell which of {names} holds the class. Name that column 'label'.")
    return others[0] if others else None


def _label(path: Path, line: int, cell: str) -> str:
    if cell.lower() in MISSING:
        raise InputError(f"{path}, line {line}: the label is missing. Fill it in, or remove the row.")
    if NUMBER.fullmatch(cell) and (number := float(cell.replace(",", "."))).is_integer():
        return str(int(number))
    return cell


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _head(cell: str) -> str:
    return re.sub(r"[\W_]", "", folded(cell))


def _is_image(cell: str) -> bool:
    return "." + cell.rpartition(".")[2].lower() in SUFFIXES and "." in cell
