"""Finding image files: all under a folder, or the one that a label file names."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from advdim.data.collection import SPLITS, SUFFIXES, folded, words
from advdim.errors import InputError

CLUTTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin")
OWN_OUTPUT = ".advdim"  # the marker in every folder that advdim writes
LABEL_FOLDERS = ("meta", "metadata", "annotations", "labels", "lists", "splits", "imagesets")
ELSEWHERE = re.compile(r"/|[A-Za-z]:/|\w+://")  # how a path from another machine, or a URL, starts


def visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in CLUTTER


def printable(name: str) -> str:
    """A file name that can be written as UTF-8, though the file system allows any bytes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def is_image(name: str) -> bool:
    return "." in name and "." + name.rpartition(".")[2].lower() in SUFFIXES


def images_under(root: Path) -> list[tuple[str, ...]]:
    """The parts of each relative path, sorted. Links are followed, except back into a folder above them.

    advdim's own output below `root` is never data.
    """
    found = []
    for folder, subfolders, files in os.walk(root, followlinks=True):
        here = Path(folder)
        above = {path.resolve() for path in (here, *here.parents)} if subfolders else set()
        subfolders[:] = [
            name
            for name in subfolders
            if visible(name)
            and (here / name).resolve() not in above
            and not os.path.exists(here / name / OWN_OUTPUT)
        ]
        inner = here.relative_to(root).parts
        found += [(*inner, name) for name in files if visible(name) and is_image(name)]
    photos = [parts for parts in found if not parts[-1].lower().endswith(".npy")]
    return sorted(photos or found)  # beside photos, arrays are features or masks


def _stem(name: str) -> str:
    """Without the extension, or the leading zeros that a spreadsheet drops from a numeric id."""
    stem = folded(name.rpartition(".")[0] if is_image(name) else name)
    return (stem.lstrip("0") or "0") if stem.isdecimal() else stem


class Locator:
    """Label files name an image by its path, by its name in some folder below, or by an id: its stem."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder.absolute().parent if folder.absolute().name.lower() in LABEL_FOLDERS else folder

    @cached_property
    def _by_stem(self) -> dict[str, list[tuple[str, ...]]]:
        index: dict[str, list[tuple[str, ...]]] = {}
        for parts in images_under(self.root):
            index.setdefault(_stem(parts[-1]), []).append(parts)
        return index

    def matches(self, name: str) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        """Each file that `name` may mean: the folder that the name would count from, and the file."""
        *folders, last = PurePosixPath(name).parts or ("",)
        folders = [folded(folder) for folder in folders]
        found = []
        for parts in self._by_stem.get(_stem(last), ()):
            if is_image(last) and folded(last) != folded(parts[-1]):
                continue
            shared = min(len(folders), len(parts) - 1)
            if (shared == len(folders) or ELSEWHERE.match(name)) and all(
                folded(parts[-1 - up]) == folders[-up] for up in range(1, shared + 1)
            ):
                found.append((parts[: -1 - shared], parts))
        if not found and ELSEWHERE.match(name):  # exported from a server, and the files put elsewhere
            return [(parts[:-1], parts) for _, parts in self.matches(last)]
        return found

    def locate(self, names: Sequence[str], table: Path) -> list[Path]:
        """A name that fits several files means the one in the folder that fits the table best."""
        direct = [self.folder / name for name in names]
        present = [os.path.isfile(path) for path in direct]
        if 2 * sum(present) > len(names):  # the others are missing, or typed on a system that ignores case
            listings: dict[Path, dict[str, Path]] = {}
            return [
                path if there else self._ignoring_case(name, listings)
                for name, path, there in zip(names, direct, present, strict=True)
            ]
        matches = [self.matches(name) for name in names]
        counts = Counter(base for found in matches for base, _ in found)
        split = {SPLITS[word] for word in words(table.stem) if word in SPLITS}
        rank = {
            base: (not base, any(SPLITS.get(word) in split for word in words(" ".join(base))), count)
            for base, count in counts.items()
        }
        paths = []
        for name, path, there, found in zip(names, direct, present, matches, strict=True):
            best = sorted(found, key=lambda match: rank[match[0]], reverse=True)
            if not there and len(best) > 1 and rank[best[0][0]] == rank[best[1][0]]:
                first, second = ("/".join(parts) for _, parts in best[:2])
                raise InputError(f"{table}: {name!r} could be {first} or {second}. Give its whole path.")
            paths.append(self.root.joinpath(*best[0][1]) if best and not there else path)
        return paths

    def _ignoring_case(self, name: str, listings: dict[Path, dict[str, Path]]) -> Path:
        found = self.folder
        for part in PurePosixPath(name).parts:
            if found not in listings:
                listings[found] = {folded(p.name): p for p in found.iterdir()} if os.path.isdir(found) else {}
            found = listings[found].get(folded(part), found / part)
        return found
