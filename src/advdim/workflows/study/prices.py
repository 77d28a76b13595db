"""What one gradient of a network costs: timed on the device at hand, and foretold for a GPU."""

import time
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from advdim.attacks.diagnostics.diagnosis import traced
from advdim.attacks.goal import linearize

# Fitted to the float32 gradients of MobileNetV3-Small and ResNet-18 on an H200, in docs/performance.md.
GPU_BYTES_A_SECOND, GPU_FLOPS = 2.9e11, 2e14
TIMED_PIXELS = 2**17  # in a batch on a CPU, where a larger one is no faster for each image
GPU_BATCH = 64


class Price(NamedTuple):
    """For one image."""

    seconds: float
    gpu_seconds: float
    activations: int  # bytes
    weights: int  # bytes

    def plus(self, other: "Price") -> "Price":
        return Price(*(mine + its for mine, its in zip(self, other, strict=True)))  # type: ignore[arg-type]


def _gradient(model: nn.Module, batch: Tensor) -> float:
    """Returns its seconds."""
    start = time.perf_counter()
    outputs, pullback = linearize(model, batch)
    float(pullback(torch.ones_like(outputs)).sum())  # reading the sum waits for the device
    return time.perf_counter() - start


def price_of(model: nn.Module, shape: tuple[int, int, int], device: torch.device) -> Price:
    """`shape` is an image's (C, H, W)."""
    model.eval().requires_grad_(False).to(device)
    image = torch.rand(1, *shape, device=device)
    activations = traced(model, image)[1]
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(image)
    flops = 2 * counter.get_total_flops()  # the way back costs as much again
    count = max(1, min(32, TIMED_PIXELS // (shape[1] * shape[2]), int(1e10 // max(1, flops))))
    batch = torch.rand(count if device.type == "cpu" else GPU_BATCH, *shape, device=device)
    seconds = min(_gradient(model, batch) for _ in range(2)) / len(batch)
    foretold = activations / GPU_BYTES_A_SECOND + flops / GPU_FLOPS
    weights = sum(tensor.nbytes for tensor in model.parameters())
    return Price(seconds, seconds if device.type == "cuda" else foretold, activations, weights)
