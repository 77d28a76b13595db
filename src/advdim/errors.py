"""The error that means "fix your input", and helpers that word it."""

import site
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from types import ModuleType

LONGEST_GIST = 300
ONLY_ON_3_14 = ("keras", "onnx", "ray")  # extras whose libraries have no build for a later Python
GUARD = (
    "A DataLoader's workers import the script that started them, so its work must stand under "
    '`if __name__ == "__main__":`. Or pass num_workers=0.'
)


class InputError(ValueError):
    """Bad input. The command line prints the message as one line and exits with status 2."""


@contextmanager
def blaming(culprit: str | Path) -> Iterator[None]:
    """Put a file's or a model's name before any message that lacks it."""
    try:
        yield
    except InputError as error:
        if str(culprit) in str(error):
            raise
        raise InputError(f"{culprit}: {error}") from error


def suggestion(given: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known name, or else all of them."""
    names = list(known)
    close = get_close_matches(given.lower(), names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(names[:20])}."


def choose(what: str, given: str, known: Iterable[str]) -> str:
    """Return `given` as it is spelled in `known`, whatever its letter case."""
    names = list(known)
    name = str(given).strip().lower()
    if name not in names:
        raise InputError(f"Unknown {what} {given!r}. {suggestion(name, names)}")
    return name


def first_line(error: BaseException) -> str:
    """The gist of `error`, and its place if it came through the user's own code."""
    lines, place = str(error).strip().splitlines(), users_line(error)
    gist = lines[0][:LONGEST_GIST] if lines else type(error).__name__
    if place and place not in gist:
        gist = f"{gist} ({place})"
    return f"{gist}. {GUARD}" if lost_workers(error) else gist


def lost_workers(error: BaseException) -> bool:
    """Whether a DataLoader's workers died, or the process that starts them did."""
    if isinstance(error, RuntimeError):
        return str(error).startswith("DataLoader worker") and "exited unexpectedly" in str(error)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    starting = any(name.startswith("multiprocessing.popen_") for name in modules)
    return starting and isinstance(error, ConnectionError | EOFError)


def users_line(error: BaseException) -> str | None:
    """The innermost file and line in the traceback that belong to neither advdim, Python nor a library."""
    installed = [str(Path(__file__).parent), sysconfig.get_path("stdlib"), site.getusersitepackages()]
    roots = [Path(root).resolve() for root in (*installed, *site.getsitepackages())]
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        path = Path(frame.f_code.co_filename)
        ours = "site-packages" in path.parts or any(map(path.resolve().is_relative_to, roots))
        if path.is_file() and not ours:
            return f"{path}, line {line}"
    return None


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        python = ", which needs Python 3.14" if extra in ONLY_ON_3_14 else ""
        raise InputError(f"This needs {module}: install advdim with its [{extra}] extra{python}.") from error
