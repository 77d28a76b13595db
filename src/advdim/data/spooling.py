"""A run reads its images several times and in several processes, so those from memory go to a file first.

Each is drawn from its source once. A random transform or a shuffling loader therefore cannot make two jobs
see different pixels under one name.
"""

import heapq
import tempfile
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset, TensorDataset

from advdim import storage
from advdim.data.collection import Collection, Photo, Span, sample_key, stratified, with_labels
from advdim.data.decoding import in_parallel
from advdim.data.images import Images
from advdim.data.in_files import in_files
from advdim.data.pixels import EIGHT_BIT, as_tensor, compact, levels_of, unequal
from advdim.data.streams import (
    Label,
    Sample,
    class_names_of,
    class_of,
    count_of,
    is_array,
    is_indexed,
    item_name,
    refuse_shuffled,
    samples,
    samples_of,
    values_of,
)
from advdim.data.viewing import Header
from advdim.errors import InputError
from advdim.progress import bar


@contextmanager
def listed(
    source: Any,
    labels: Any = None,
    *,
    label_column: str | None = None,
    limit: int | None = None,
    seed: int = 0,
) -> Iterator[Collection]:
    """Any source of images. From memory, no more than the seeded sample of `limit` need be kept."""
    if labels is not None:
        labels = list(labels)
        source = _relabelled(source, labels)
    if collection := in_files(source, label_column):
        yield collection
    else:
        storage.cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="pixels-", dir=storage.cache_folder()) as folder:
            yield _spooled(source, Path(folder) / "pixels", limit, seed, labels)


def _relabelled(source: Any, labels: list[Any]) -> Iterator[Sample]:
    if isinstance(source, str | Path):
        raise InputError("labels go with images from memory. On disk, use class folders or a label file.")
    refuse_shuffled(source, "labels")
    count = 0
    for count, (image, _) in enumerate(samples(source), 1):
        if count <= len(labels):
            yield image, class_of(labels[count - 1])
    if count != len(labels):
        raise InputError(f"Expected a label for each of {count} images, got {len(labels)}.")


def _known_labels(dataset: Any) -> Any:
    """Those that can be had without reading an image, or None."""
    if type(dataset) is TensorDataset and len(dataset.tensors) > 1:
        return dataset.tensors[1]
    targets = getattr(dataset, "targets", None)  # as torchvision's data sets have them
    return targets if isinstance(targets, Sized) and len(targets) == len(dataset) else None


def _sampled_rows(count: int, labels: Any, limit: int | None, seed: int) -> list[int]:
    """In rising order. The sample is stratified if the `labels` are known."""
    if limit is None:
        return list(range(count))
    if labels is None:
        return sorted(heapq.nsmallest(limit, range(count), lambda row: sample_key(item_name(row), seed)))
    classes = [str(label.tolist() if is_array(label) else label) for label in labels]
    return sorted(stratified(list(map(item_name, range(count))), classes, seed)[:limit])


def _chosen(
    source: Any, limit: int | None, seed: int, labels: list[Any] | None
) -> tuple[Iterable[tuple[str, Sample]], int | None]:
    """The samples with their names, and their number if it is known. `labels` are the caller's own."""
    if labels is not None:
        wanted = set(_sampled_rows(len(labels), labels, limit, seed))
        named = ((item_name(row), one) for row, one in enumerate(samples(source)) if row in wanted)
        return named, len(wanted)
    if isinstance(source, Images):
        return zip(source.files, samples(source), strict=True), len(source)
    loader = source if type(source) is DataLoader and source.batch_size else None
    whole = loader and type(loader.sampler) in (SequentialSampler, RandomSampler)
    dataset: Any = (
        loader.dataset if loader and whole and count_of(loader) == count_of(loader.dataset) else source
    )
    indexed = is_indexed(dataset) or (dataset is not source and isinstance(dataset, list | tuple))
    if not indexed or (is_array(dataset) and len(dataset.shape) != 4):
        return _streamed(source, limit, seed), count_of(source)
    rows = _sampled_rows(len(dataset), _known_labels(dataset), limit, seed)
    if loader:  # the same workers and batches, without the shuffle and on the sample alone
        options = ("batch_size", "num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context")
        again = DataLoader(Subset(dataset, rows), **{name: getattr(loader, name) for name in options})
        return zip(map(item_name, rows), samples(again), strict=True), len(rows)
    parts = ((row, *entry) for row in rows for entry in enumerate(samples_of(dataset[row])))
    return ((item_name(row) + f"-{part}" * bool(part), one) for row, part, one in parts), len(rows)


def _streamed(source: Any, limit: int | None, seed: int) -> Iterator[tuple[str, Sample]]:
    """Those that may be in the sample when they come by: about limit * log(N / limit) of N."""
    best: list[int] = []
    for index, one in enumerate(samples(source)):
        key = -int(sample_key(item_name(index), seed), 16)
        if limit is None or len(best) < limit:
            heapq.heappush(best, key)
        elif heapq.heappushpop(best, key) == key:
            continue
        yield item_name(index), one


def _spooled(source: Any, path: Path, limit: int | None, seed: int, given: list[Any] | None) -> Collection:
    def encode(entry: tuple[str, Any, Label]) -> tuple[Photo, np.ndarray, Label]:
        name, image, label = entry
        prepared = not isinstance(image, Image.Image)
        pixels = compact(image) if prepared else values_of(image)
        digest = storage.key_of(pixels.shape, storage.digest_of_bytes(pixels.data))
        span = Span(0, pixels.shape, pixels.dtype.name, prepared)
        side, bands, levels = Header.of(pixels)
        if prepared:  # a float tensor mostly comes from an 8-bit photo
            levels = levels_of(as_tensor(pixels)[None]) or EIGHT_BIT
        return (
            Photo(name, path, digest=digest, side=side, bands=bands, levels=levels, span=span),
            pixels,
            label,
        )

    chosen, count = _chosen(source, limit, seed, given)
    # Copied, since a source may fill the same buffer again before a worker reads it.
    copies = ((name, x if isinstance(x, Image.Image) else x.clone(), label) for name, (x, label) in chosen)
    photos, labels, shapes = [], [], set()
    with path.open("wb") as file, bar("Reading images", count) as advance:
        for photo, pixels, label in in_parallel(encode, copies):
            assert photo.span
            shapes |= {pixels.shape} if photo.span.prepared else set()
            if len(shapes) > 1:
                raise unequal(*shapes)
            photos.append(replace(photo, span=replace(photo.span, offset=file.tell())))
            labels.append(label)
            file.write(pixels.data)
            advance(1)
    if not photos:
        raise InputError("The source holds no images.")
    if isinstance(source, Images):
        photos = [replace(photo, split=split) for photo, split in zip(photos, source.splits, strict=True)]
        found = with_labels(photos, labels, source.classes)
        return replace(found, skipped=dict(source.skipped), indexed=source.indexed)
    # A stream's first images were all kept, so only its sample may go on to be stratified.
    keys = [sample_key(photo.name, seed) for photo in photos]
    rows = sorted(heapq.nsmallest(limit or len(photos), range(len(photos)), keys.__getitem__))
    return with_labels([photos[row] for row in rows], [labels[row] for row in rows], class_names_of(source))
