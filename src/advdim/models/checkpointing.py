"""Models that use reentrant activation checkpointing, which refuses `torch.autograd.grad`.

It also runs its part under `no_grad`, where a diagnosis could not see what blocks a gradient. So that part
is simply called. An attack sizes its batches by the memory that this takes.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from advdim.models.contract import Model

# PyTorch has no switch for it, so one is set on its class. Other threads get the same results meanwhile.
_switch = threading.RLock()


@contextmanager
def without_checkpoints() -> Iterator[list[Callable[..., Any]]]:
    """Gives a list of the parts that would have been checkpointed."""
    parts = []

    def call(part: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
        parts.append(part)
        return part(*arguments)

    function: Any = CheckpointFunction
    with _switch:
        outer = vars(function).get("apply")
        function.apply = staticmethod(call)
        try:
            yield parts
        finally:
            if outer is None:
                del function.apply
            else:
                function.apply = outer


class Uncheckpointed(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        with without_checkpoints():
            return self.model(images)
