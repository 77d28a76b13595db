"""The classes that a model gives to noisy copies of an image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.attacker import Attacker
from advdim.attacks.engine.queue import Engine
from advdim.attacks.engine.sizes import batch_sizes

BLOCK = 8  # batches that are drawn at once, so that a GPU waits for the host once for them all
PASSES_OF_AN_ATTACK = 60  # forward passes cost this much, for sizing the engine


@dataclass(frozen=True)
class Voting:
    """The user's own model votes. A faster copy is checked on samples only, which proves nothing."""

    ready: Attacker
    sigma: float

    def noisy(self, images: Tensor) -> Tensor:
        """Not clipped to [0,1], as in the paper."""
        return torch.randn_like(images).mul_(self.sigma).add_(images)

    def __call__(self, images: Tensor, draws: int) -> Tensor:
        """(N, classes) counts of `draws` fresh draws. One with a NaN score counts for no class."""
        ready, count = self.ready, len(images)
        engine = ready.engine
        if ready.diagnosis.random:  # it may draw once for a whole batch, so no batch holds an image twice
            engine = Engine(batch_sizes(images.device, min(engine.slots, count)))
        votes = torch.zeros(count * ready.diagnosis.classes, dtype=torch.long, device=images.device)
        block = BLOCK * engine.slots
        for first in range(0, count * draws, block):
            rows = torch.arange(first, min(first + block, count * draws), device=images.device) % count
            best, winner = engine.map(ready.reference, self.noisy(images[rows])).max(1)
            votes.index_add_(0, rows * ready.diagnosis.classes + winner, (~best.isnan()).long())
        return votes.view(count, -1)
