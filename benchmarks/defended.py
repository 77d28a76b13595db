"""Defenses that mask or bend the gradient, in front of trained networks.

The last three were built after the strategy was tuned.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


class Thermometer(nn.Module):
    """Pixels on a few levels, through thresholds that pass no gradient (Buckman et al., 2018)."""

    def forward(self, images: Tensor) -> Tensor:
        edges = (torch.arange(7, device=images.device) + 0.5) / 7
        return (images[..., None] > edges).float().mean(-1) + 0 * images  # the peers need some gradient


class Median(nn.Module):
    """Feature squeezing's 3x3 filter (Xu et al., 2018)."""

    def forward(self, images: Tensor) -> Tensor:
        patches = functional.unfold(functional.pad(images, (1,) * 4, mode="replicate"), 3)
        return patches.view(*images.shape[:2], 9, *images.shape[2:]).median(2).values


class DeadZone(nn.Module):
    """Activations under a threshold are dropped, so the scores jump where one crosses it."""

    def forward(self, values: Tensor) -> Tensor:
        return functional.threshold(values, 0.25, 0.0)


def with_dead_zones(network: nn.Module) -> nn.Module:
    layers = (
        DeadZone() if isinstance(layer, nn.ReLU) else layer for layer in copy.deepcopy(network).children()
    )
    return nn.Sequential(*layers)


class Saturating(nn.Module):
    """Contrast so steep that black and white pixels pass almost no gradient (Nayebi and Ganguli, 2017)."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.sigmoid(40 * (images - 0.5))


class Opening(nn.Module):
    """An erosion and then a dilation, which wipe out bright specks. Few pixels get a gradient."""

    def forward(self, images: Tensor) -> Tensor:
        eroded = -functional.max_pool2d(-functional.pad(images, (0, 1, 0, 1)), 2, 1)
        return functional.max_pool2d(functional.pad(eroded, (1, 0, 1, 0)), 2, 1)


class Committee(nn.Module):
    """The mean of sharp votes on four shifted views, whose probabilities are flat far from a tie."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        views = (images.roll((down, right), (2, 3)) for down in (0, 1) for right in (0, 1))
        return torch.stack([(5 * self.network(view)).softmax(1) for view in views]).mean(0)


# The network that each defends, and how.
DEFENDED: dict[str, tuple[str, Callable[[nn.Module], nn.Module]]] = {
    "Thermometer LeNet": ("PGD LeNet", lambda network: nn.Sequential(Thermometer(), network)),
    "Median SiLU": ("TRADES SiLU", lambda network: nn.Sequential(Median(), network)),
    "Dead-zone perceptron": ("FGSM perceptron", with_dead_zones),
    "Saturating SiLU": ("TRADES SiLU", lambda network: nn.Sequential(Saturating(), network)),
    "Opening LeNet": ("PGD LeNet", lambda network: nn.Sequential(Opening(), network)),
    "Perceptron committee": ("FGSM perceptron", Committee),
}
