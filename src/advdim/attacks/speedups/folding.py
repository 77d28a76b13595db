"""Copies of a module that compute the same function with fewer, cheaper kernels."""

import copy
import sys
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from advdim.models.contract import Normalize

WEIGHTED = (nn.Conv2d, nn.Linear)


def layers_run(model: nn.Module, image: Tensor) -> list[tuple[nn.Module, bool, int]]:
    """Each convolution, linear layer and batch normalization in the order of a pass, with whether it took
    the output of the one before, and the number of its own outputs.
    """
    calls: list[tuple[nn.Module, bool, int]] = []
    latest: list[Tensor] = []

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append((module, bool(latest and inputs) and inputs[0] is latest[0], output.numel()))
        latest[:] = [output]

    # A model can hold timm's layers only once timm is imported, which takes longer than a small attack.
    norms = (nn.BatchNorm2d, getattr(sys.modules.get("timm.layers"), "BatchNormAct2d", None))
    hooks = [
        m.register_forward_hook(watch) for m in model.modules() if isinstance(m, WEIGHTED) or type(m) in norms
    ]
    try:
        with torch.enable_grad():  # as the search calls it
            model(image.clone())
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def folded(model: nn.Module, image: Tensor) -> nn.Module:
    """A frozen copy, with each batch normalization folded into the convolution before it.

    torchvision's `Normalize` waits for the host in every call, so ours takes its place.
    """
    model = copy.deepcopy(model).requires_grad_(False)
    calls = layers_run(model, image)
    pairs: dict[Any, nn.Conv2d] = {
        norm: conv
        for (conv, _, _), (norm, follows, _) in pairwise(calls)
        if isinstance(conv, nn.Conv2d) and follows and getattr(norm, "running_mean", None) is not None
    }
    for parent in list(model.modules()):
        for name, norm in parent.named_children():
            if conv := pairs.get(norm):
                stats: Any = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
                conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *stats)
                setattr(parent, name, getattr(norm, "act", nn.Identity()))
            elif type(norm) in _their_normalizers():
                mean, std = (torch.as_tensor(v).flatten().tolist() for v in (norm.mean, norm.std))
                setattr(parent, name, Normalize(mean, std).to(image.device))
    return model


def _their_normalizers() -> list[type]:
    modules = map(sys.modules.get, ("torchvision.transforms", "torchvision.transforms.v2"))
    return [module.Normalize for module in modules if module]


def halved(model: nn.Module, image: Tensor, dtype: torch.dtype) -> nn.Module:
    """A copy for autocast, with its weights cast once. The last layer keeps the logits' digits."""
    model = copy.deepcopy(model).requires_grad_(False)
    *body, head = [layer for layer, _, _ in layers_run(model, image) if isinstance(layer, WEIGHTED)]
    for layer in body:
        layer.to(dtype)
    head.float()
    forward = head.forward

    def in_float32(features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return forward(features.float())

    head.forward = in_float32  # type: ignore[method-assign, assignment]
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def multiplications(model: nn.Module, image: Tensor) -> tuple[int, int]:
    """In a forward pass of one image, and the number of values that they produce."""
    layers = [
        (layer, outputs) for layer, _, outputs in layers_run(model, image) if isinstance(layer, WEIGHTED)
    ]
    return sum(layer.weight[0].numel() * outputs for layer, outputs in layers), sum(n for _, n in layers)
