"""Keeps the garbage collector away from the libraries that a command imports.

They make several hundred thousand objects that live as long as the process. The collector would walk them
again and again while they load, and several times more at exit, which is a sixth of a small run's time.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_owned = False


def own_the_process() -> None:
    """For the command line. If PyTorch is loaded already, another program has called it."""
    global _owned
    _owned = "torch" not in sys.modules


@contextmanager
def loading_libraries() -> Iterator[None]:
    """For advdim's own imports alone: no cycle that exists when this ends is ever freed.

    They must not reach torchvision or timm. Both load Triton, which would list its objects as leaks at exit.
    """
    if not _owned:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
