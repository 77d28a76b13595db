"""Cheaper CPU kernels for frozen layers, where only the input's gradient is wanted.

PyTorch packs a layer's weights into oneDNN's layout on every call, and that is most of a small batch's cost.
These pack them once, with the operators that its own compiler uses.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from timm.layers import Conv2dSame, pad_same
from torch import Tensor, nn
from torch.nn import functional

LEAST_WEIGHTS = 2**15  # under it, packing costs less than a backward pass through Python
MOST_BYTES = 2**31  # of extra weights
Map = Callable[[Tensor], Tensor]
onednn: Any = torch.ops.mkldnn


class Affine(torch.autograd.Function):
    """An affine map, given with its adjoint."""

    @staticmethod
    def forward(context: Any, values: Tensor, apply: Map, adjoint: Map) -> Tensor:
        context.adjoint = adjoint
        return apply(values).detach()  # no longer a view, so the next layer may write into it

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.adjoint(gradient), None, None


def untouched(layer: nn.Module, *kinds: type) -> bool:
    """Whether `layer` computes just what one of these classes does."""
    if type(layer) not in kinds or "forward" in vars(layer):
        return False
    return not isinstance(layer, nn.Conv2d) or (
        layer.padding_mode == "zeros" and layer.dilation == (1, 1) and not isinstance(layer.padding, str)
    )


def pack(model: nn.Module) -> nn.Module:
    """Give these kernels to those layers of a frozen copy that gain from them."""
    room, layers = MOST_BYTES, list[Any](model.modules())
    for layer in layers:
        if not untouched(layer, nn.Linear, nn.Conv2d, Conv2dSame):
            continue
        linear = isinstance(layer, nn.Linear)
        if layer.weight.numel() >= LEAST_WEIGHTS or (not linear and layer.stride != (1, 1)):
            room -= 2 * layer.weight.nbytes
            if room >= 0:
                layer.forward = _linear(layer) if linear else _convolution(layer)
    return model


def _linear(layer: nn.Linear) -> Map:
    @cache
    def packed(adjoint: bool) -> Tensor:
        return onednn._reorder_linear_weight(layer.weight.T.contiguous() if adjoint else layer.weight, 256)

    def product(adjoint: bool, values: Tensor) -> Tensor:
        values, bias = values.to(layer.weight.dtype).contiguous(), None if adjoint else layer.bias
        return onednn._linear_pointwise(values, packed(adjoint), bias, "none", [], "")

    return lambda values: Affine.apply(values, partial(product, False), partial(product, True))


def _convolution(conv: Any) -> Map:
    @cache
    def maps(size: tuple[int, int]) -> tuple[Map, Map]:
        layout = (conv.padding, conv.stride, conv.dilation, conv.groups)
        weight = onednn._reorder_convolution_weight(conv.weight, *layout, [8, conv.in_channels, *size])

        def apply(images: Tensor) -> Tensor:
            images = images.to(weight.dtype, memory_format=torch.channels_last)
            return onednn._convolution_pointwise(images, weight, conv.bias, *layout, "none", [], "")

        stem = conv.in_channels <= 4 and conv.groups == 1 and conv.stride[0] == conv.stride[1]
        return apply, (_stem_adjoint if stem else _adjoint)(conv, size)

    def forward(images: Tensor) -> Tensor:
        if isinstance(conv, Conv2dSame):
            images = pad_same(images, list(conv.kernel_size), list(conv.stride))
        return Affine.apply(images, *maps(tuple(images.shape[2:])))

    return forward


def _adjoint(conv: Any, size: tuple[int, int]) -> Map:
    sides = zip(size, conv.padding, conv.kernel_size, conv.stride, strict=True)
    spare = [(side + 2 * padding - kernel) % stride for side, padding, kernel, stride in sides]
    # In bfloat16, oneDNN has only a reference kernel for this: a hundred times slower.
    weight = conv.weight.float() if conv.groups > 1 and conv.stride != (1, 1) else conv.weight
    return _transposed(weight, conv.padding, spare, conv.stride, conv.groups)


def _stem_adjoint(conv: Any, size: tuple[int, int]) -> Map:
    """Three channels cannot fill a vector register, so each phase of the stride is given its own."""
    stride, (down, across), (top, left) = conv.stride[0], conv.kernel_size, conv.padding
    whole = functional.pad(conv.weight, (0, -across % stride, 0, -down % stride))
    phases = _transposed(functional.pixel_unshuffle(whole, stride), (0, 0), (0, 0), (1, 1), 1)

    def adjoint(gradient: Tensor) -> Tensor:
        padded = functional.pixel_shuffle(phases(gradient).contiguous(), stride)
        height, width = padded.shape[2:]
        return functional.pad(padded, (-left, size[1] + left - width, -top, size[0] + top - height))

    return adjoint


def _transposed(weight: Tensor, padding: Any, spare: Any, stride: Any, groups: int) -> Map:
    layout = (padding, spare, stride, (1, 1), groups)

    @cache
    def packed(shape: torch.Size) -> Tensor:
        return onednn._reorder_convolution_transpose_weight(weight, *layout, [8, *shape])

    def apply(values: Tensor) -> Tensor:
        values = values.to(weight.dtype, memory_format=torch.channels_last)
        return onednn._convolution_transpose_pointwise(
            values, packed(values.shape[1:]), None, *layout, "none", [], ""
        )

    return apply
