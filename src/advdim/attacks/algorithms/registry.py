"""The attacks by name."""

from collections.abc import Callable

from torch import Tensor

from advdim.attacks.algorithms.base import Attack
from advdim.attacks.algorithms.hopskipjump import HopSkipJump
from advdim.attacks.algorithms.outside import Outside
from advdim.attacks.algorithms.pgd import PGD
from advdim.attacks.algorithms.simba import SimBA
from advdim.attacks.algorithms.square import Square
from advdim.attacks.constraints.feasible import Constraints
from advdim.errors import choose

Method = str | Attack | Callable[..., Tensor]
NAMED: dict[str, Method] = {
    "auto": "auto",
    "pgd": PGD(),
    "simba": SimBA(),
    "square": Square(),
    "hopskipjump": HopSkipJump(),
}


def resolve_method(method: Method, constraints: Constraints) -> Attack | None:
    """The attack, once it is known to support the constraints. None stands for the default strategy."""
    if isinstance(method, str):
        method = NAMED[choose("method", method, NAMED)]
    if isinstance(method, str):
        return None
    attack = method if isinstance(method, Attack) else Outside(method)
    attack.check(constraints)
    return attack
