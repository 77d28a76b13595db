"""From what a user names as IMAGES to a collection, with the paper's three data sets as presets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from advdim.data.array_files import ARRAY_SUFFIXES, list_arrays
from advdim.data.collection import Collection, Photo, collected, folded, sample
from advdim.data.decoding import inspected
from advdim.data.depth import with_one_white
from advdim.data.folders import list_folder
from advdim.data.hub import list_dataset, list_parquet, parquet_files
from advdim.data.label_table import read_table
from advdim.data.table_formats import TABLE_SUFFIXES
from advdim.errors import InputError, choose, first_line, suggestion
from advdim.storage import key_of

PRESETS = ("food30", "vegseed", "resynthdb")
FOOD_CLASSES, FOOD_PER_CLASS, FOOD_SIDE = 30, 500, 512  # the paper's Food-30


def list_images(source: str | Path, label_column: str | None = None) -> Collection:
    """Class folders, unlabelled photos, a label file, arrays, Parquet files or `hf:NAME`."""
    name = str(source).removeprefix("hf:")
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() in ARRAY_SUFFIXES:
        return list_arrays(path)  # each array has one white already
    return with_one_white(_list_files(path, name, label_column, on_hub=name != str(source)))


def _list_files(path: Path, name: str, label_column: str | None, *, on_hub: bool) -> Collection:
    if not path.exists():
        if on_hub:
            return list_dataset(name, label_column)
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        if (path / "dataset_dict.json").exists() or any(path.glob("data-*.arrow")):
            return list_dataset(path, label_column)
        return list_parquet(path, label_column) if parquet_files(path) else list_folder(path, label_column)
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return read_table(path, label_column)
    return list_parquet(path, label_column) if suffix == ".parquet" else Collection([Photo(path.name, path)])


def list_study_images(
    source: str | Path,
    *,
    preset: str | None = None,
    classes: Sequence[str] | None = None,
    per_class: int | None = None,
    download: bool = False,
    seed: int = 0,
    least_classes: int = 2,
    label_column: str | None = None,
    given: Collection | None = None,
) -> Collection:
    """A labelled collection, narrowed to the given `classes` and to `per_class` photos of each.

    `source` only names the images if they are `given`.
    """
    preset = preset and choose("preset", preset, PRESETS)
    collection = given or (
        _food101(Path(source), download) if preset == "food30" else list_images(source, label_column)
    )
    if preset == "vegseed":
        collection = _pooled(collection)
    if preset == "food30":
        per_class = per_class or FOOD_PER_CLASS
        classes = classes or sorted(collection.classes, key=lambda name: key_of(seed, name))[:FOOD_CLASSES]
        collection = _full_size(collection, classes)

    by_class: dict[str, list[Photo]] = {}
    for photo in collection.photos:
        by_class.setdefault(photo.label or "", []).append(photo)
    spelled = {folded(label): label for label in by_class} | {label: label for label in by_class}
    for name in classes or ():
        if folded(name) not in spelled:
            raise InputError(f"{source} has no class {name!r}. {suggestion(name, collection.classes)}")
    wanted = {spelled.get(name, spelled[folded(name)]) for name in classes or by_class}
    if len(wanted) < least_classes:
        raise InputError(
            f"{source} needs at least two classes: a folder for each, or a CSV of files and labels."
        )
    kept = {photo.name for name in wanted for photo in sample(by_class[name], per_class, seed)}
    return replace(collection, photos=[photo for photo in collection.photos if photo.name in kept])


def _food101(root: Path, download: bool) -> Collection:
    if download:
        from torchvision.datasets import Food101

        try:
            Food101(root, download=True)
        except OSError as error:
            raise InputError(f"Cannot download Food-101: {first_line(error)}") from error
    for images in (root / "food-101" / "images", root / "images"):
        if images.is_dir():
            return list_folder(images)
    raise InputError(f"{root} holds no food-101/images folder. Pass --download to fetch it (5 GB).")


def _full_size(collection: Collection, classes: Sequence[str]) -> Collection:
    """Food-101's long side is 512 px at most, and the paper takes only the photos that are 512 x 512.

    In a scaled-down copy of the set, those are its largest photos.
    """
    wanted = {folded(name) for name in classes}
    chosen = [photo for photo in collection.photos if folded(photo.label or "") in wanted]
    if {folded(photo.label or "") for photo in chosen} != wanted:
        return collection  # the caller names the unknown class
    found = inspected(replace(collection, photos=chosen))
    side = min(FOOD_SIDE, max(photo.side for photo in found.photos))
    return replace(found, photos=[photo for photo in found.photos if photo.side >= side])


def _pooled(collection: Collection) -> Collection:
    """VegSeed keeps single and bulk shots apart, inside each class or above the classes."""
    if not all(folded(name).startswith(("single", "bulk")) for name in collection.classes):
        return collection
    below = [
        replace(p, label=(parts := p.name.split("/"))[parts.index(p.label or "") + 1])
        for p in collection.photos
    ]
    return collected(below, collection.skipped)
