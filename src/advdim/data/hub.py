"""Hugging Face image data sets. Listing reads the labels alone, and an image is read only when it is used."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from advdim.data.collection import (
    NO_LABEL,
    SPLITS,
    UNLABELLED_SPLIT,
    Cell,
    Collection,
    Photo,
    collected,
    split_named_in,
)
from advdim.data.label_columns import LABEL_HEADS, ambiguous, same_classes
from advdim.data.table_formats import head
from advdim.errors import InputError, first_line, import_extra, suggestion
from advdim.limits import bound_hub_wait

BATCH = 64  # images read from a table at once
READ_BUFFER = 2**20  # without one, Arrow loads a whole column of a row group


@dataclass(frozen=True, eq=False)
class ParquetShard:
    """A local file, which Arrow reads with no network."""

    path: Path

    @property
    def schema(self) -> pa.Schema:
        return pq.read_schema(self.path)

    def __len__(self) -> int:
        return pq.read_metadata(self.path).num_rows

    def column(self, name: str) -> list[Any]:
        with pq.ParquetFile(self.path) as file:
            return file.read([name])[name].to_pylist()

    def values(self, name: str, rows: Sequence[int]) -> Iterator[Any]:
        wanted = set(rows)
        with pq.ParquetFile(self.path, buffer_size=READ_BUFFER, pre_buffer=False) as file:
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            for group, end in enumerate(accumulate(sizes)):
                start = end - sizes[group]
                if not wanted.isdisjoint(range(start, end)):
                    for batch in file.iter_batches(BATCH, [group], [name]):
                        yield from (batch[0][i].as_py() for i in range(len(batch)) if start + i in wanted)
                        start += len(batch)


@dataclass(frozen=True, eq=False)
class DatasetShard:
    """A `datasets.Dataset` in the Arrow format, which leaves its images encoded."""

    rows: Any
    path = Path()

    @property
    def schema(self) -> pa.Schema:
        return self.rows.features.arrow_schema

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> list[Any]:
        return self.rows.select_columns(name)[:][name].to_pylist()

    def values(self, name: str, rows: Sequence[int]) -> Iterator[Any]:
        column = self.rows.select_columns(name)
        for part in batched(rows, BATCH):
            yield from column[list(part)][name].to_pylist()


type Shard = ParquetShard | DatasetShard


def parquet_files(folder: Path) -> list[Path]:
    """In the folder itself, or where a Hub repository keeps them: in data/, or a folder for each split."""
    if files := sorted(folder.glob("*.parquet")):
        return files
    below = [path for path in sorted(folder.glob("*/*.parquet")) if path.parent.name in ("data", *SPLITS)]
    return below + sorted(folder.glob("data/*/*.parquet"))


def list_parquet(source: Path, label_column: str | None) -> Collection:
    parts: dict[str, list[Shard]] = {}
    for path in parquet_files(source) if source.is_dir() else [source]:
        split = split_named_in(str(path.relative_to(source))) or "train"
        parts.setdefault(split if source.is_dir() else "all", []).append(ParquetShard(path))
    try:
        return _listed(source, parts, label_column)
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {source} as Parquet: {first_line(error)}") from error


def list_dataset(source: Any, label_column: str | None) -> Collection:
    """`source` is a name on the Hub, a folder from `save_to_disk`, or a data set that is loaded already."""
    datasets, loaded = import_extra("datasets", "hf"), source
    if isinstance(source, str | Path):
        datasets.disable_progress_bars()
        bound_hub_wait()
        try:
            loaded = (datasets.load_from_disk if isinstance(source, Path) else datasets.load_dataset)(
                str(source)
            )
        except Exception as error:  # the library raises a different type for each cause
            raise InputError(f"Cannot load the data set {source}: {first_line(error)}") from error
    else:
        source = "The data set"
    parts = loaded if isinstance(loaded, dict) else {"all": loaded}
    shards = {str(name): [DatasetShard(rows.with_format("arrow"))] for name, rows in parts.items()}
    return _listed(source, shards, label_column)


def _listed(source: object, parts: dict[str, Any], label_column: str | None) -> Collection:
    photos: list[Photo] = []
    order: list[str] = []
    for part in sorted(parts, key=lambda name: name != "train"):
        split, start = SPLITS.get(part.lower()) if len(parts) > 1 else None, len(photos)
        for shard in parts[part]:
            image = _image_column(source, shard.schema)
            labels, names = _labels(source, shard, label_column)
            order = order or names
            for row, label in enumerate(labels):
                name = f"{part}/{len(photos) - start}"
                photos.append(Photo(name, shard.path, label, split, cell=Cell(shard, image, row)))
    if not photos:
        raise InputError(f"{source} holds no images.")
    if not (labelled := {photo.split for photo in photos if photo.label}):
        return collected(photos, {})
    reasons = {p.name: NO_LABEL if p.split in labelled else UNLABELLED_SPLIT for p in photos if not p.label}
    return collected([photo for photo in photos if photo.label], reasons, order)


def _image_column(source: object, schema: pa.Schema) -> str:
    for column in schema:
        encoded = pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0
        if encoded or pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
            return column.name
    raise InputError(f"{source} has no image column. Its columns are {', '.join(schema.names)}.")


def _labels(source: object, shard: Shard, chosen: str | None) -> tuple[list[str | None], list[str]]:
    """Each row's class, and the names of a `ClassLabel` in their own order."""
    schema = shard.schema
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    declared = {
        name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind
    }
    if chosen and chosen not in schema.names:
        raise InputError(f"{source} has no column {chosen!r}. {suggestion(chosen, schema.names)}")
    named = [name for name in schema.names if head(name) in LABEL_HEADS]
    columns = [chosen] if chosen else sorted(named, key=lambda name: name not in declared) or list(declared)
    columns = columns or [name for name in schema.names if "label" in head(name) or "class" in head(name)]
    if not columns:
        return [None] * len(shard), []
    values, *others = map(shard.column, columns)
    if not all(same_classes(values, other) for other in others):
        raise ambiguous(source, columns)
    names = declared.get(columns[0], [])
    counts = Counter(names)  # ImageNet has two cranes
    names = [f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)]
    for value in values:
        if isinstance(value, list | dict) or (names and not -1 <= (value or 0) < len(names)):
            raise InputError(f"{source}: expected one class in the column {columns[0]!r}, got {value}.")
    values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    return [None if v in (None, -1) or v != v else names[v] if names else str(v) for v in values], names
