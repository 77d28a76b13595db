"""A label file as rows of text cells, whether it is a CSV, a list split by spaces, or JSON."""

import csv
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from advdim.data.collection import SUFFIXES
from advdim.data.walking import Locator, is_image
from advdim.errors import InputError
from advdim.storage import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
FILE_HEADS = ("file", "filename", "filepath", "path", "image", "imageid", "imagename", "img", "id", "idcode")
SURVEYED = 500  # rows enough to tell the separator and the column of files
NAME_THEN_REST = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))}))\s+(.*)", re.IGNORECASE)
NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d*)?(?:e[+-]?\d{1,2})?", re.IGNORECASE)


class NoImagesNamed(InputError):
    """The file is about something else."""


@dataclass(frozen=True)
class Row:
    place: str  # such as "line 3"
    cells: list[str]
    lines: list[list[str]] = field(default_factory=list)  # if a quoted cell spans several: each, split

    @property
    def commented(self) -> bool:
        return self[0].startswith("# ")

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]
    files: int  # the column that names the images
    names_file: Callable[[str], bool]
    classes: list[str]  # in the file's own order, if it declares one


def parse_table(path: Path, locator: Locator) -> Sheet:
    """Of all ways to split the file, the one that isolates the most images."""
    text, classes = read_text(path), list[str]()
    lines = re.split(r"\r\n|\r|\n", text)
    readers: list[Callable[[int], list[Row]]]  # each gives up to that many rows
    if path.suffix.lower() in (".json", ".jsonl"):
        records, classes = _json_rows(path, "\n".join(lines))
        readers = [lambda count: records[:count]]
    else:
        readers = [*(partial(_delimited, lines, separator) for separator in ",;\t|"), partial(_spaced, lines)]
    surveys = [(read, [row for row in read(SURVEYED) if not row.commented]) for read in readers]

    def is_id(cell: str) -> bool:
        return bool(cell and locator.matches(cell.replace("\\", "/")))

    def is_file(cell: str) -> bool:
        """An address beside a column of ids only says where the photo once came from."""
        return is_image(cell) and ("://" not in cell or is_id(cell))

    for names_file in (is_file, is_id, is_image):
        scores = [
            (score, read, column)
            for read, rows in surveys
            for column in range(max((len(row.cells) for row in rows), default=0))
            if (score := _score(rows, column, names_file, ids=names_file is is_id))[1]
        ]
        if scores:
            _, read, column = max(scores, key=lambda entry: entry[0])
            rows, names_file = read(len(text)), is_id if names_file is is_id else is_image
            _refuse_stray_quotes(path, rows, column, names_file)
            # With its image in a later column, such a row may only have a note that starts with "# ".
            rows = [row for row in rows if not row.commented or (column and names_file(row[column]))]
            return Sheet(rows, column, names_file, classes)
    raise NoImagesNamed(f"{path} has no column of image files. Expected rows such as 'cat/001.jpg,cat'.")


def head(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _score(rows: list[Row], column: int, names_file: Callable[[str], bool], *, ids: bool) -> tuple[Any, ...]:
    """Numeric ids look like labels and row numbers, so among ids a fitting header counts first."""
    named = [row for row in rows if names_file(row[column])]
    headed = any(head(row[column]) in FILE_HEADS and len(row.cells) > 1 for row in rows[:5])
    beside = len({row[column] for row in named if len(row.cells) > 1})
    return headed and ids, len(named) > 0, beside, len(named), headed


def _delimited(lines: list[str], separator: str, most: int) -> list[Row]:
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, start = list[Row](), 0
    while start < len(lines) and len(rows) < most:
        try:
            cells, end = next(reader), reader.line_num
        except csv.Error:  # an open quote ran on past the size of any cell
            cells, end = lines[start].split(separator), len(lines)
        cells = [cell.strip() for cell in cells]
        if any(cells):
            spanned = lines[start:end] if end > start + 1 else []
            raw = [[cell.strip(' "') for cell in line.split(separator)] for line in spanned]
            rows.append(Row(f"line {start + 1}", cells, raw))
        start = end
    return rows


def _spaced(lines: list[str], most: int) -> list[Row]:
    """Lines such as "my cat.JPEG tabby cat": only the end of a file's name and numbers split them."""
    rows: list[Row] = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if len(rows) == most:
            break
        if match := NAME_THEN_REST.fullmatch(line):
            rest = match[2].split()
            count = max((i + 1 for i, word in enumerate(rest) if not NUMBER.fullmatch(word)), default=0)
            cells = [match[1], *filter(None, [" ".join(rest[:count])]), *rest[count:]]
        else:
            cells = [line] if is_image(line) else line.split()
        if cells and not line.startswith("#"):
            rows.append(Row(f"line {number}", cells))
    return rows


def _refuse_stray_quotes(path: Path, rows: list[Row], column: int, names_file: Callable[[str], bool]) -> None:
    for row in rows:
        others = {cells[column] for cells in row.lines if len(cells) > column} - {row[column]}
        if any(map(names_file, others)):
            raise InputError(
                f'{path}, {row.place}: a quote (") is not closed, and takes in the rows after it. '
                "Close it or remove it."
            )


def _json_rows(path: Path, text: str) -> tuple[list[Row], list[str]]:
    """Records, pairs, a mapping from file to label, or COCO; and the classes that the file lists."""
    content: Any = []
    try:
        if path.suffix.lower() == ".json":
            content = json.loads(text)
        else:
            for number, line in enumerate(text.split("\n"), 1):
                content += [_json_line(line, number)] if line.strip() else []
    except json.JSONDecodeError as error:
        kind = InputError if any(suffix in text.lower() for suffix in SUFFIXES) else NoImagesNamed
        raise kind(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).") from error
    classes: list[str] = []
    if isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys():
        content, classes = _coco(path, content)
    elif isinstance(content, dict) and isinstance(content.get("labels"), dict | list):
        content, classes = content["labels"], list(map(str, content.get("classes") or ()))
    records = [list(pair) for pair in content.items()] if isinstance(content, dict) else content
    records = [r for r in records if isinstance(r, dict | list)] if isinstance(records, list) else []
    keys = list(dict.fromkeys(key for record in records if isinstance(record, dict) for key in record))
    rows = [Row("the keys", keys)] if keys else []
    for number, record in enumerate(records, 1):
        values = map(record.get, keys) if isinstance(record, dict) else record
        rows.append(Row(f"record {number}", [_json_cell(value) for value in values]))
    return rows, classes


def _json_line(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        error.lineno = number
        raise


def _json_cell(value: Any) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return (
        "" if value is None else json.dumps(value) if isinstance(value, dict | list) else str(value).strip()
    )


def _coco(path: Path, content: dict[str, Any]) -> tuple[list[dict[str, Any]], list[str]]:
    try:
        names = dict(sorted((category["id"], str(category["name"])) for category in content["categories"]))
        labels: dict[Any, list[str]] = {}
        for note in content["annotations"]:
            labels.setdefault(note["image_id"], []).append(names[note["category_id"]])
        records = [
            {"file": image["file_name"], "label": label}
            for image in content["images"]
            for label in labels.get(image["id"], [""])
        ]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} does not follow the COCO format: {error!r}.") from error
    return records, list(names.values())
