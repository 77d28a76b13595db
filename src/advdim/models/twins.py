"""A differentiable twin for a model that has no gradient. The search uses it; verification never does."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from advdim.models.contract import Classifier, Model, evaluating, modules_of, scores_of
from advdim.models.int8 import Dequantized, is_dynamic, is_quantized

# A smooth twin is the easier to search. Where the rounding that it leaves out moves the scores by more than
# this share of their norm, as in a MobileNetV3, it is another model, and the twin must round too.
SMOOTH_TOLERANCE = 0.1


class Twinned(nn.Module):
    """A pass under `torch.no_grad()` is the real model's. A pass with gradients on is the twin's alone."""

    def __init__(self, real: Model, twin: Model) -> None:
        super().__init__()
        self.real, self.twin = real, twin

    def forward(self, images: Tensor) -> Any:
        return self.twin(images) if torch.is_grad_enabled() else self.real(images)


class Shared:
    """Holds a model outside the module tree, so that no copy, cast or move of the tree touches it."""

    def __deepcopy__(self, memo: object) -> "Shared":
        return self


class OnCpu(Shared):
    """PyTorch's int8 kernels run on the CPU only."""

    def __init__(self, model: Model, *, singly: bool) -> None:
        self.model, self.singly = model, singly

    def __call__(self, images: Tensor) -> Tensor:
        parts = images.cpu().split(1) if self.singly else [images.cpu()]
        with evaluating(self.model):
            scores = [scores_of(self.model(part)) for part in parts]
        return torch.cat([torch.atleast_1d(z.dequantize() if z.is_quantized else z) for z in scores]).to(
            images.device
        )


def agree(scores: Tensor, truth: Tensor, tolerance: float) -> bool:
    return scores.shape == truth.shape and bool((scores.detach() - truth).norm() <= tolerance * truth.norm())


def round_if_needed(model: Model, images: Tensor) -> None:
    """Make the twin of an int8 model round, if on `images` it strays too far without."""
    if isinstance(model, Twinned) and isinstance(model.real, OnCpu):
        twin = model.twin.model if isinstance(model.twin, OnCpu) else model.twin
        assert isinstance(twin, Dequantized)
        with torch.no_grad():
            twin.rounding |= not agree(scores_of(model.twin(images)), model.real(images), SMOOTH_TOLERANCE)


def with_twin(model: Model) -> Model:
    """A PyTorch int8 model with a twin made of its dequantized weights. Any other model, unchanged."""
    if isinstance(model, Classifier):
        network = with_twin(model.network)
        return model if network is model.network else model.rebuilt(list(model.before), network)
    modules = modules_of(model)
    if not any(map(is_quantized, modules)) or any(isinstance(module, Twinned) for module in modules):
        return model
    # Dynamic quantization takes its scales from the batch, so one image would change another's scores.
    real = OnCpu(model, singly=any(map(is_dynamic, modules)))
    if isinstance(model, nn.Module):
        return Twinned(real, Dequantized(copy.deepcopy(model).eval()))
    twin = Dequantized(model)  # what a function calls cannot be copied, so it stays on the CPU
    return Twinned(real, OnCpu(twin, singly=False))
