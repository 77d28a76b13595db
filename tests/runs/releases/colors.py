"""The model of the stored runs: a linear map of the mean color."""

import torch
from torch import nn


def build():
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    with torch.no_grad():
        net[2].weight.copy_(10 * torch.eye(3).flip(0))
        net[2].bias.zero_()
    net.resolution = 8
    return net


def backbone(classes):
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, classes))
