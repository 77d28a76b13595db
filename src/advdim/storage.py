"""Atomic writes and content keys."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_path

from advdim.errors import InputError

PARTIAL = ".partial-"
KEY_LENGTH = 20  # hexadecimal digits


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only once it is written in full and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def scraps(folder: Path) -> list[Path]:
    """The scratch files that a killed process left under `folder`."""
    ours = re.compile(re.escape(PARTIAL) + r"[0-9a-f]{12,}(\.\w+)?")
    return [path for path in folder.rglob(f"{PARTIAL}*") if ours.fullmatch(path.name)]


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def read_text(path: Path) -> str:
    """Text in whichever encoding an editor or a spreadsheet saved it."""
    from charset_normalizer import from_bytes

    matches = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
    # Other text is valid UTF-8 only by a rare accident, except UTF-16, which is full of zeros.
    valid = (one for one in matches if "utf_8" in one.could_be_from_charset and "\0" not in str(one))
    match = next(valid, matches.best())
    if match is None:
        raise InputError(f"{path} is not a text file. Save it as UTF-8.")
    return str(match)


def read_json[T](path: Path, kind: type[T]) -> T:
    """A list or a dict that advdim wrote. It is empty if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return kind()
    return content if isinstance(content, kind) else kind()


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:KEY_LENGTH]


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:KEY_LENGTH]


def current_digest(path: Path) -> str | None:
    """None if there is no such file. A file is read again only once it has changed."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return _digest_at(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=2**16)
def _digest_at(path: Path, state: tuple[int, ...]) -> str:
    return digest_of(path)


def same_content(first: Path, second: Path) -> bool:
    return (
        first.exists()
        and second.exists()
        and (first.samefile(second) or digest_of(first) == digest_of(second))
    )


def cache_folder() -> Path:
    return Path(os.environ.get("ADVDIM_CACHE") or user_cache_path("advdim"))


def digest_of_bytes(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:KEY_LENGTH]


def as_csv_text(text: str) -> str:
    """Text that a spreadsheet will not take for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
