"""The smoothed classifier as a module, so that a graph can hold it."""

import torch
from torch import Tensor, nn


class Smoothed(nn.Module):
    """Each class's share of the votes of noisy copies. The noise is drawn anew in each call."""

    def __init__(self, model: nn.Module, sigma: float, draws: int) -> None:
        super().__init__()
        self.model, self.sigma, self.draws = model, sigma, draws

    def forward(self, images: Tensor) -> Tensor:
        copies = images[:, None].expand(-1, self.draws, -1, -1, -1).flatten(0, 1)
        scores = self.model(copies + self.sigma * torch.randn_like(copies))
        votes = scores.argmax(1, keepdim=True) == torch.arange(scores.shape[1], device=scores.device)
        return votes.float().unflatten(0, (-1, self.draws)).mean(1)
