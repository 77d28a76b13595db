"""Defenses that mask or bend the gradient, in front of trained networks. None was used for tuning."""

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


# The network that each defends, and how.
DEFENDED: dict[str, tuple[str, Callable[[nn.Module], nn.Module]]] = {
    "Thermometer LeNet": ("PGD LeNet", lambda network: nn.Sequential(Thermometer(), network)),
    "Median SiLU": ("TRADES SiLU", lambda network: nn.Sequential(Median(), network)),
    "Dead-zone perceptron": ("FGSM perceptron", with_dead_zones),
}
