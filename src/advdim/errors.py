"""The error that means "fix your input", and helpers that word it."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """Bad input. The command line prints the message as one line and exits with status 2."""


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
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"This needs {module}: install advdim with its [{extra}] extra.") from error
