"""Listing a folder: a subfolder for each class or a label file, perhaps under train, val and test."""

import os
from dataclasses import replace
from pathlib import Path

from advdim.data.collection import (
    SPLITS,
    UNLABELLED_SPLIT,
    Collection,
    Photo,
    collected,
    split_named_in,
    words,
)
from advdim.data.label_table import read_table
from advdim.data.table_formats import TABLE_SUFFIXES, NoImagesNamed
from advdim.data.walking import Locator, images_under, printable, visible
from advdim.errors import InputError

TABLES = ("labels.csv", "labels.tsv", "metadata.csv", "metadata.jsonl", "_classes.csv")
# The words in the name of a folder that only holds the images, and is no class.
CONTAINERS = {"image", "images", "img", "imgs", "photos", "pictures", "data", "jpg", *SPLITS}
MOST_TABLES = 32  # more text files than this in one folder are notes on single images


def list_folder(root: Path, label_column: str | None = None) -> Collection:
    """A file in `TABLES` labels its folder. Any other label file does where subfolders give no classes."""
    usual = _usual_table(root)
    table = read_table(usual, label_column) if usual else None
    if table and table.classes:
        return table
    files = images_under(root)
    if not files:
        raise InputError(
            f"No images in {root}. Expected files such as .jpg or .png, in a folder for each class."
        )
    depth = 0
    # An unpacked archive often wraps everything in one more folder.
    while (
        all(len(file) > depth + 2 for file in files)
        and len({file[depth] for file in files}) == 1
        and files[0][depth].lower() not in SPLITS
    ):
        depth += 1
    tops = {file[depth].lower() for file in files if len(file) > depth + 1}
    has_splits = bool(tops) and tops <= SPLITS.keys()
    if not has_splits and any(len(file) > depth + 2 for file in files) and len(tops & SPLITS.keys()) > 1:
        other = min(tops - SPLITS.keys())
        raise InputError(f"{root} holds split folders and also {other!r}. Move it out, or into a split.")

    groups: dict[tuple[str, ...], list[Photo]] = {}
    for file in files:
        folders = file[depth:-1]
        split = SPLITS[folders[0].lower()] if has_splits and folders else None
        label = printable(folders[has_splits]) if len(folders) > has_splits else None
        photo = Photo(printable("/".join(file)), root.joinpath(*file), label, split)
        groups.setdefault(file[: depth + bool(split)], []).append(photo)
    parts = [_labelled(root, root.joinpath(*key), photos, label_column) for key, photos in groups.items()]
    if not all(_has_classes(part) for part in parts):
        for above in range(depth + has_splits):
            if tables := _from_tables(root, root.joinpath(*files[0][:above]), label_column):
                return tables
    return table if table and not any(map(_has_classes, parts)) else _joined(parts)


def _has_classes(part: Collection) -> bool:
    return len(part.classes) > 1 and not all(
        set(words(name)) <= CONTAINERS and words(name) for name in part.classes
    )


def _labelled(root: Path, folder: Path, photos: list[Photo], label_column: str | None) -> Collection:
    """The photos of one split, or of all where there are no splits."""
    listed = Collection(photos)
    if _has_classes(listed) and not _usual_table(folder):
        return listed
    only = listed.classes if len(listed.classes) == 1 else []
    for place in (folder, *(folder / name for name in only)):
        if tables := _from_tables(root, place, label_column):
            return replace(
                tables, photos=[replace(p, split=photos[0].split or p.split) for p in tables.photos]
            )
    if only and words(only[0]) and set(words(only[0])) <= CONTAINERS:
        return Collection([replace(photo, label=None) for photo in photos])
    return listed


def _usual_table(folder: Path) -> Path | None:
    return next((folder / name for name in sorted(os.listdir(folder)) if name.lower() in TABLES), None)


def _from_tables(root: Path, folder: Path, label_column: str | None) -> Collection | None:
    """What the label files in `folder` say. There may be one, or one for each split."""
    usual, locator = _usual_table(folder), Locator(folder)
    paths = [usual] if usual else _possible_tables(folder)
    found = {}
    for path in paths:
        try:
            table = read_table(path, label_column, locator)
        except NoImagesNamed:
            continue
        if table.classes and any(os.path.isfile(photo.path) for photo in table.photos):
            found[path] = table
    splits = {path: split_named_in(path.stem) for path in found}
    if len(found) > 1 and len(set(splits.values()) - {None}) < len(found):
        names = " and ".join(path.name for path in found)
        raise InputError(f"{folder} holds several label files: {names}. Pass one of them as IMAGES.")

    def placed(photo: Photo, split: str | None) -> Photo:
        name = Path(os.path.relpath(photo.path, root)).as_posix()
        return replace(photo, name=printable(name), split=split if len(found) > 1 else photo.split)

    parts = [replace(t, photos=[placed(p, splits[path]) for p in t.photos]) for path, t in found.items()]
    return _joined(parts) if parts else None


def _possible_tables(folder: Path) -> list[Path]:
    """A competition's sample submission labels its test images too, with made-up values."""
    names = [
        name for name in sorted(os.listdir(folder)) if visible(name) and "submission" not in name.lower()
    ]
    kinds = [[folder / name for name in names if name.lower().endswith(kind)] for kind in TABLE_SUFFIXES]
    return [path for paths in kinds if len(paths) <= MOST_TABLES for path in paths if path.is_file()]


def _joined(parts: list[Collection]) -> Collection:
    photos = [photo for part in parts for photo in part.photos]
    skipped = {name: reason for part in parts for name, reason in part.skipped.items()}
    if labelled := {photo.split for photo in photos if photo.label is not None}:
        skipped |= {
            p.name: UNLABELLED_SPLIT if p.split and p.split not in labelled else "outside any class folder"
            for p in photos
            if p.label is None
        }
        photos = [photo for photo in photos if photo.label is not None]
    if any(len({name.casefold() for name in part.classes}) < len(part.classes) for part in parts):
        return Collection(photos, skipped)  # whoever made the folders A and a side by side meant two classes
    return collected(photos, skipped, max((part.order for part in parts), key=len))
