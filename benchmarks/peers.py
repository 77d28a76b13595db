"""Other libraries' attacks, each as a function (model, images, labels, targeted) -> examples.

Install them with `pip install --no-deps adv-lib`; its own dependency visdom no longer builds.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from torch import Tensor

sys.modules.setdefault("visdom", SimpleNamespace(Visdom=None))  # type: ignore[arg-type]

from adv_lib import attacks  # noqa: E402

Peer = Callable[..., Tensor]


def ddn(steps: int, *, levels: int | None = None) -> Peer:
    return partial(attacks.ddn, steps=steps, levels=levels)


def fmn(steps: int, norm: str = "l2") -> Peer:
    return partial(attacks.fmn, steps=steps, norm={"l2": 2, "linf": float("inf"), "l1": 1, "l0": 0}[norm])
