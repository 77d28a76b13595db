"""A function of another framework as one step of PyTorch's autograd, with that framework's own gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advdim.models.twins import Shared

type Pullback = Callable[[np.ndarray], Any]


class Foreign(Shared):
    def scores(self, pixels: np.ndarray) -> Any:
        raise NotImplementedError

    def linearized(self, pixels: np.ndarray) -> tuple[Any, Pullback]:
        """The scores, and the function from a gradient of theirs to that of the pixels."""
        raise NotImplementedError

    def __call__(self, pixels: Tensor) -> Tensor:
        if torch.is_grad_enabled() and pixels.requires_grad:
            return _Step.apply(pixels, self)
        return _tensor(self.scores(_array(pixels)), pixels)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pixels: Tensor, model: Foreign) -> Tensor:
        scores, context.pullback = model.linearized(_array(pixels))
        return _tensor(scores, pixels)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _tensor(context.pullback(_array(gradient)), gradient), None


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy().copy()  # the other side may keep it while we write to ours


def _tensor(array: Any, like: Tensor) -> Tensor:
    return torch.from_numpy(np.array(array, np.float32)).to(like.device)
