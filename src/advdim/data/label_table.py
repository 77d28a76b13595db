"""Reading a file of images and labels, as benchmarks, labelling tools and spreadsheets write it."""

from pathlib import Path

from advdim.data.collection import NO_LABEL, SPLITS, Collection, Photo, collected, folded
from advdim.data.label_columns import LABEL_HEADS, label_columns, whole_number
from advdim.data.table_formats import FILE_HEADS, Row, Sheet, head, parse_table
from advdim.data.walking import Locator, is_image
from advdim.errors import InputError

SPLIT_HEADS = ("split", "set", "subset", "partition")
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "-")
LEAST_NUMBERS = 5  # numeric labels enough to make one lone word among them a mistake
UNLABELLED = "unlabeled"  # the column in which Roboflow marks images that have no class


def read_table(path: Path, label_column: str | None = None, locator: Locator | None = None) -> Collection:
    locator = locator or Locator(path.parent)
    table = parse_table(path, locator)
    header, rows = _header_and_rows(table)
    skipped = {
        f"{path.name}, {row.place}": f"{row[table.files]!r} is not the name of an image"
        for row in rows
        if not table.names_file(row[table.files])
    }
    skipped |= {row[table.files]: "its row starts with '# '" for row in rows if row.commented}
    rows = [row for row in rows if table.names_file(row[table.files]) and not row.commented]
    heads = [head(cell) for cell in header]
    split_column = next((heads.index(name) for name in SPLIT_HEADS if name in heads), None)
    columns = label_columns(path, header, rows, {table.files, split_column}, label_column)
    classes = table.classes
    if len(columns) > 1:
        labels = [_marked(path, row, header, columns) for row in rows]
        classes = [header[i] for i in columns if heads[i] != UNLABELLED]
    else:
        labels = [_label(path, row, columns[0], classes) if columns else None for row in rows]
    worded = [
        (row, label) for row, label in zip(rows, labels, strict=True) if whole_number(label or "0") is None
    ]
    if len(worded) == 1 and len(rows) > LEAST_NUMBERS and not classes:
        row, label = worded[0]
        raise InputError(f"{path}, {row.place}: the label is {label!r}, and all others are whole numbers.")
    if "-1" in labels and not set(labels) <= {"-1", "1"}:  # how benchmarks withhold a label
        labels = [None if label == "-1" else label for label in labels]

    names = [row[table.files].replace("\\", "/") for row in rows]
    photos: dict[Path, Photo] = {}
    for row, name, file, label in zip(rows, names, locator.locate(names, path), labels, strict=True):
        split = None if split_column is None else SPLITS.get(folded(row[split_column]))
        if split_column is not None and split is None:
            raise InputError(
                f"{path}, {row.place}: the split {row[split_column]!r} is not train, validation or test."
            )
        if label is None and columns:
            skipped[name] = NO_LABEL
            continue
        earlier = photos.setdefault(file, Photo(name, file, label, split))
        if folded(earlier.label or "") != folded(label or ""):
            raise InputError(f"{path}, {row.place}: {name} is labelled both {earlier.label!r} and {label!r}.")
    if not photos:
        raise InputError(f"{path} labels none of its images.")
    return collected(list(photos.values()), skipped, classes)


def _header_and_rows(table: Sheet) -> tuple[list[str], list[Row]]:
    """Titles above the header are passed over, and so is the header where it is repeated."""
    rows, files = table.rows, table.files
    first = next(i for i, row in enumerate(rows) if table.names_file(row[files]))
    wide = [i for i, row in enumerate(rows[:first]) if row[files] and sum(map(bool, row.cells)) > 1]
    known = {*LABEL_HEADS, *FILE_HEADS}
    place = next((i for i in wide if any(head(cell) in known for cell in rows[i].cells)), None)
    if place is None and wide:
        # An id whose file is missing looks like a header, until its label turns up in another row.
        below = {cell for row in rows[first:] for cell in row.cells if cell}
        unseen = [i for i in wide if below.isdisjoint(rows[i].cells) or table.names_file is is_image]
        place = unseen[-1] if unseen else None
    header = [] if place is None else rows[place].cells
    heads = [head(cell) for cell in header]
    above = [rows[i] for i in wide if place is None or i > place]
    repeats = (row for row in rows[first:] if len(row.cells) == len(heads) and row[files] == header[files])
    repeated = {row.place for row in repeats}
    return header, above + [row for row in rows[first:] if row.place not in repeated]


def _label(path: Path, row: Row, column: int, classes: list[str]) -> str:
    cell = row[column]
    if cell.lower() in MISSING:
        raise InputError(f"{path}, {row.place}: the label is missing. Fill it in, or remove the row.")
    if cell.startswith(("[", "{")) and cell.endswith(("]", "}")):
        raise InputError(f"{path}, {row.place}: expected one class, got {cell[:60]}.")
    number = whole_number(cell)
    if number is None or cell in classes:
        return cell
    return classes[number] if 0 <= number < len(classes) else str(number)


def _marked(path: Path, row: Row, header: list[str], columns: list[int]) -> str | None:
    marked = [header[i] for i in columns if whole_number(row[i])]
    if len(marked) != 1:
        raise InputError(
            f"{path}, {row.place}: expected one class marked 1, got {' and '.join(marked) or 'none'}. "
            "Correct the row, or choose one column with --label-column."
        )
    return None if head(marked[0]) == UNLABELLED else marked[0]
