"""Hugging Face image data sets, from the Hub or from local Parquet files."""

from pathlib import Path

from advdim import storage
from advdim.data.collection import SPLITS, Collection, Photo, collected
from advdim.errors import InputError, first_line, import_extra


def list_dataset(source: str | Path) -> Collection:
    """Each image's bytes go unchanged into the cache, and are then read like any other file."""
    datasets = import_extra("datasets", "hf")
    datasets.disable_progress_bars()
    try:
        if isinstance(source, Path) and source.is_file():
            parts = {"all": datasets.load_dataset("parquet", data_files=str(source), split="train")}
        else:
            parts = dict(datasets.load_dataset(str(source)))
    except Exception as error:  # the library raises a different type for each cause
        raise InputError(f"Cannot load the data set {source}: {first_line(error)}") from error

    photos = []
    for part, rows in parts.items():
        kinds = {name: type(feature).__name__ for name, feature in rows.features.items()}
        image = next((name for name, kind in kinds.items() if kind == "Image"), None)
        if image is None:
            raise InputError(f"{source} has no image column. Its columns are {', '.join(kinds)}.")
        labels = [name for name in kinds if name.lower() in ("label", "labels")]
        labels = labels or [name for name, kind in kinds.items() if kind == "ClassLabel"]
        if len(labels) > 1:
            raise InputError(f"{source}: cannot tell which of {', '.join(labels)} holds the class.")
        names = getattr(rows.features[labels[0]], "names", None) if labels else None
        for index, row in enumerate(rows.cast_column(image, datasets.Image(decode=False))):
            value = row[labels[0]] if labels else None
            label = None if value in (None, -1) else names[value] if names else str(value)
            split = SPLITS.get(part.lower()) if len(parts) > 1 else None
            photos.append(Photo(f"{part}/{index}", _stored(row[image]), label, split))
    if not photos:
        raise InputError(f"{source} holds no images.")
    if any(photo.label for photo in photos):  # a test split often withholds its labels
        unlabelled = {photo.name: "no label" for photo in photos if photo.label is None}
        return collected([photo for photo in photos if photo.label], unlabelled)
    return collected(photos, {})


def _stored(cell: dict) -> Path:
    if not cell["bytes"]:
        return Path(cell["path"] or "")
    path = storage.cache_folder() / "images" / storage.digest_of_bytes(cell["bytes"])
    if not path.exists():
        storage.write_bytes(path, cell["bytes"])
    return path
