"""Finding the class scores among the several outputs of a PyTorch model."""

from typing import Any

import torch
from torch import Tensor, nn

from advdim.models.contract import Model

LINEAR_STEPS = ("Addmm", "Mm", "Convolution")  # as autograd names them
PASSED_THROUGH = ("View", "UnsafeView", "Reshape", "Squeeze", "Softmax", "LogSoftmax", "Sigmoid")


class Selected(nn.Module):
    def __init__(self, model: Model, index: int) -> None:
        super().__init__()
        self.model, self.index = model, index

    def forward(self, images: Tensor) -> Any:
        return self.model(images)[self.index]


def scores_index(outputs: Any) -> int:
    """0, unless the first output holds features that a linear layer turns into exactly one other output.

    The outputs must come from a pass with gradients on.
    """
    if not isinstance(outputs, tuple | list) or not outputs or not getattr(outputs[0], "grad_fn", None):
        return 0
    heads = [i for i, output in enumerate(outputs) if i and _is_head_of(output, outputs[0])]
    return heads[0] if len(heads) == 1 else 0


def _is_head_of(output: Any, features: Tensor) -> bool:
    if not isinstance(output, Tensor) or output.ndim < 2 or output[0].numel() < 2:
        return False
    step = output.grad_fn
    while step is not None and step.name().startswith(PASSED_THROUGH):
        step = step.next_functions[0][0]
    if step is None or not step.name().startswith(LINEAR_STEPS):
        return False
    return torch.autograd.grad(output.sum(), features, retain_graph=True, allow_unused=True)[0] is not None
