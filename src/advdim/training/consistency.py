"""Training for randomized smoothing, with the consistency loss of Jeong and Shin (2020)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.models.contract import Logits

COPIES = 2  # noisy ones of each image: the fewest that can disagree
AGREEMENT, CONFIDENCE = 5.0, 0.5  # the weights of the two extra terms; more agreement costs clean accuracy


@dataclass(frozen=True)
class Noise:
    sigma: float

    def losses(self, model: Logits, images: Tensor, labels: Tensor, strength: float) -> Tensor:
        """(N,). A radius grows with the share of noisy copies that agree, so they are asked to."""
        copies = images.repeat(COPIES, 1, 1, 1)
        logs = model(copies + self.sigma * torch.randn_like(copies)).log_softmax(1).unflatten(0, (COPIES, -1))
        logs = logs.clamp(min=torch.finfo().min / COPIES)  # a masked class would give 0 times infinity
        cross_entropy = -logs.mean(0).gather(1, labels[:, None])[:, 0]
        log_mean = logs.logsumexp(0) - math.log(COPIES)
        disagreement = (log_mean.exp() * (log_mean - logs.mean(0))).sum(1)
        entropy = -(log_mean.exp() * log_mean).sum(1)
        return cross_entropy + strength * (AGREEMENT * disagreement + CONFIDENCE * entropy)
