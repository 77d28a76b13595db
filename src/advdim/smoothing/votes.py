"""The classes that a model gives to noisy copies of an image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.attacker import Attacker
from advdim.attacks.engine.queue import Engine
from advdim.attacks.engine.sizes import batch_sizes

BLOCK = 8  # batches that are drawn at once, so that a GPU waits for the host once for them all
DOUBT = 3.0  # times half precision's largest error on the first draws: a narrower win is counted in float32
CALIBRATION = 256  # draws that are counted both ways, for that error
PASSES_OF_AN_ATTACK = 60  # forward passes cost this much, for sizing the engine


@dataclass
class Voting:
    ready: Attacker
    sigma: float
    error: float = 0.0  # the largest seen in a gap between two scores of the fast copy
    compared: int = 0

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
            best, winner = self._scores(engine, self.noisy(images[rows])).max(1)
            votes.index_add_(0, rows * ready.diagnosis.classes + winner, (~best.isnan()).long())
        return votes.view(count, -1)

    def _scores(self, engine: Engine, points: Tensor) -> Tensor:
        ready = self.ready
        if not ready.diagnosis.ordinary or ready.diagnosis.surrogate:
            return engine.map(ready.reference, points)
        fast, exact = ready.copies.fast, ready.copies.exact
        if fast.precision == "float32":
            return engine.map(exact, points)
        scores = engine.map(fast, points).float()
        if self.compared < CALIBRATION:
            true = engine.map(exact, points)
            errors = (scores - true).nan_to_num(0, 0, 0)
            self.error = max(self.error, float((errors.amax(1) - errors.amin(1)).max()))
            self.compared += len(points)
            return true
        first, second = scores.topk(2).values.T
        narrow = (~((first - second > DOUBT * self.error) & first.isfinite())).nonzero()[:, 0]
        return scores.index_copy_(0, narrow, engine.map(exact, points[narrow])) if len(narrow) else scores
