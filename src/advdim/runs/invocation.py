"""How the present run was asked for. Only the outermost caller knows, and every workflow records it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from advdim.runs.run import Run


@dataclass(frozen=True)
class Invocation:
    command: str | None = None  # None from Python: a script's own arguments are not ours to record
    repeats: "Run | None" = None


_CURRENT = ContextVar[Invocation | None]("invocation", default=None)


def current() -> Invocation:
    return _CURRENT.get() or Invocation()


@contextmanager
def invoked(invocation: Invocation) -> Iterator[None]:
    earlier = _CURRENT.set(invocation)
    try:
        yield
    finally:
        _CURRENT.reset(earlier)
