"""The files that a run's settings name, with the code that they import."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from advdim import storage

# The photos have a digest of their own, and the folder is no input.
NOT_SOURCES = ("images", "out")


def file_digests(settings: dict[str, Any]) -> dict[str, str]:
    """By each file's path, as the settings spell it."""
    found = {}
    for text in _texts({key: value for key, value in settings.items() if key not in NOT_SOURCES}):
        for name in _files_in(text):
            path = Path(os.path.expanduser(name))
            for file in sorted(with_imports(path.resolve())) if path.suffix == ".py" else []:
                beside = os.path.relpath(file, path.resolve().parent)
                found[os.path.normpath(Path(name).parent / beside)] = storage.digest_of(file)
            found[os.path.normpath(name)] = storage.digest_of(path)
    return found


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _files_in(text: str) -> list[str]:
    """Of "best.pt", "net.py:build", "model.onnx:scores" or "net.py:backbone,net.py:defense"."""
    parts = {text, *(part.strip() for part in text.split(","))}
    names = parts | {part.rpartition(":")[0] for part in parts}
    return sorted(name for name in names if os.path.isfile(os.path.expanduser(name)))


def with_imports(file: Path) -> set[Path]:
    """`file` and all that it imports, directly or not, from its own folder."""
    found, waiting = set[Path](), [file]
    while waiting:
        if (path := waiting.pop()) in found or not path.is_file():
            continue
        found.add(path)
        for node in _nodes(path):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = path.parents[level - 1] if level else file.parent
                for part in filter(None, f"{package}.{alias.name}".split(".")):
                    waiting += [place / f"{part}.py", place / "__init__.py", place / part / "__init__.py"]
                    place /= part
    return found


def _nodes(path: Path) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(path.read_bytes()))
    except SyntaxError:  # its import may never run
        return iter(())
