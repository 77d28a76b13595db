"""What one gradient of a network costs: timed on the device at hand, and foretold for a GPU."""

import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advdim.attacks.diagnostics.diagnosis import traced
from advdim.attacks.goal import linearize

# Fitted to the float32 gradients of MobileNetV3-Small and ResNet-18 on an H200, in docs/performance.md.
GPU_BYTES_A_SECOND, GPU_FLOPS = 2.9e11, 2e14
CPU_BATCH, GPU_BATCH = 32, 64  # that are timed
CPU_FLOPS = 10**10  # in a timed batch at most: a fraction of a second


class Price(NamedTuple):
    """For one image."""

    seconds: float
    gpu_seconds: float
    activations: int  # bytes
    weights: int  # bytes

    def behind(self, defense: "Price") -> "Price":
        """A defense is not trained, and so takes time alone."""
        return self._replace(
            seconds=self.seconds + defense.seconds, gpu_seconds=self.gpu_seconds + defense.gpu_seconds
        )


def _gradient(model: nn.Module, batch: Tensor) -> float:
    """Returns its seconds."""
    start = time.perf_counter()
    outputs, pullback = linearize(model, batch)
    float(pullback(torch.ones_like(outputs)).sum())  # reading the sum waits for the device
    return time.perf_counter() - start


def _gradient_flops(model: nn.Module, image: Tensor) -> int:
    """Of its convolutions and dense layers: a multiplication and an addition, forward and back."""
    products = []

    def count(layer: Any, _inputs: object, output: Tensor) -> None:
        products.append(output.numel() * layer.weight[0].numel())

    with ExitStack() as hooks, torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(count))
        model(image)
    return 4 * sum(products)


def price_of(model: nn.Module, shape: tuple[int, int, int], device: torch.device, *, timed: bool) -> Price:
    """`shape` is an image's (C, H, W). Unless it is `timed`, its seconds are the foretold ones."""
    model.eval().requires_grad_(False).to(device)
    image = torch.rand(1, *shape, device=device)
    activations, flops = traced(model, image)[1], _gradient_flops(model, image)
    seconds = foretold = activations / GPU_BYTES_A_SECOND + flops / GPU_FLOPS
    if timed:
        on_a_cpu = max(1, min(CPU_BATCH, CPU_FLOPS // max(1, flops)))
        batch = torch.rand(on_a_cpu if device.type == "cpu" else GPU_BATCH, *shape, device=device)
        seconds = min(_gradient(model, batch) for _ in range(2)) / len(batch)
    weights = sum(tensor.nbytes for tensor in model.parameters())
    return Price(seconds, seconds if device.type == "cuda" else foretold, activations, weights)
