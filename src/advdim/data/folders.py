"""Listing a folder of photos: a subfolder for each class, perhaps under train, val and test."""

import os
from pathlib import Path

from advdim.data.collection import SPLITS, SUFFIXES, Collection, Photo, collected
from advdim.errors import InputError

CLUTTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin")
OWN_OUTPUT = ".advdim"  # the marker in every folder that advdim writes


def visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in CLUTTER


def printable(name: str) -> str:
    """A file name that can be written as UTF-8, though the file system allows any bytes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def images_under(root: Path) -> list[Path]:
    """Relative paths, sorted. Links are followed, except back into a folder that contains them.

    advdim's own output below `root` is never data.
    """
    found = []
    for folder, subfolders, files in os.walk(root, followlinks=True):
        here = Path(folder)
        above = {path.resolve() for path in (here, *here.parents)}
        subfolders[:] = [
            name
            for name in subfolders
            if visible(name)
            and (here / name).resolve() not in above
            and not (here / name / OWN_OUTPUT).exists()
        ]
        inner = here.relative_to(root)
        found += [inner / name for name in files if visible(name) and Path(name).suffix.lower() in SUFFIXES]
    return sorted(found)


def list_folder(root: Path) -> Collection:
    files = images_under(root)
    if not files:
        raise InputError(
            f"No images in {root}. Expected files such as .jpg or .png, in a folder for each class."
        )
    depth = 0
    # An unpacked archive often wraps everything in one more folder.
    while (
        all(len(file.parts) > depth + 2 for file in files)
        and len({file.parts[depth] for file in files}) == 1
        and files[0].parts[depth].lower() not in SPLITS
    ):
        depth += 1
    tops = {file.parts[depth].lower() for file in files if len(file.parts) > depth + 1}
    nested = any(len(file.parts) > depth + 2 for file in files)
    has_splits = bool(tops) and tops <= SPLITS.keys()
    if not has_splits and nested and len(tops & SPLITS.keys()) > 1:
        other = min(tops - SPLITS.keys())
        raise InputError(f"{root} holds split folders and also {other!r}. Move it out, or into a split.")

    photos, labelled = [], False
    for file in files:
        folders = file.parts[depth:-1]
        split = SPLITS[folders[0].lower()] if has_splits and folders else None
        label = printable(folders[has_splits]) if len(folders) > has_splits else None
        labelled |= label is not None
        photos.append(Photo(printable(file.as_posix()), root / file, label, split))
    loose = {photo.name: "outside any class folder" for photo in photos if labelled and photo.label is None}
    return collected([photo for photo in photos if photo.name not in loose], loose)
