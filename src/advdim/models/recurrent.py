"""Recurrent layers on a GPU, where cuDNN has a backward pass only in training mode."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from advdim.models.contract import Model

OPERATORS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class TrainingKernels(TorchFunctionMode):
    """Runs a recurrent layer that is in eval mode as in training with no dropout, which computes the same.

    The call is amended and the layer is not, since a subclass may read its mode, and an exported program has
    no layer.
    """

    def __init__(self) -> None:
        super().__init__()
        self.needed = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in OPERATORS and not kwargs and args[0].is_cuda and torch.is_grad_enabled():
            # A packed sequence has one more argument in front, so these are found from the first flag.
            has_biases = next(place for place, value in enumerate(args) if isinstance(value, bool))
            layers, _dropout, training, *rest = args[has_biases + 1 :]
            if not training:
                self.needed = True
                args = (*args[: has_biases + 1], layers, 0.0, True, *rest)
        return func(*args, **(kwargs or {}))


class Recurrent(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        with TrainingKernels():
            return self.model(images)


def differentiable(model: nn.Module) -> nn.Module:
    """`model`, such that it has a gradient in eval mode too. Only its registered layers are looked at."""
    return Recurrent(model) if any(isinstance(layer, nn.RNNBase) for layer in model.modules()) else model
