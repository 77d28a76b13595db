"""A linear classifier on pixels, and its exact distances to the boundary."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.rowwise import bisect
from advdim.training.examples import Examples

# Times the mean squared length of a centered image, and so free of resolution.
PENALTIES = (0.1, 1.0, 10.0, 100.0)
BLOCK_VALUES = 2**27


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # (classes, n)
    bias: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        with devices.true_float32():
            return images.flatten(1) @ self.weight.T + self.bias

    def distance(self, image: Tensor) -> float:
        """The least L2 change inside [0,1] that changes the prediction.

        Toward one rival the optimum is a clipped multiple of the difference of their weights. Rivals are
        taken in the order of their distance without the box, which the box can only lengthen.
        """
        x, weight = image.flatten().double(), self.weight.double()
        logits = weight @ x + self.bias
        own, best = int(logits.argmax()), torch.inf
        directions, gaps = weight - weight[own], logits[own] - logits
        free = (gaps / directions.norm(dim=1)).nan_to_num(torch.inf, torch.inf)
        for rival in free.argsort().tolist():
            if free[rival] >= best:
                break
            best = min(best, _clipped_distance(x, directions[rival], gaps[rival]))
        return best


def _clipped_distance(x: Tensor, direction: Tensor, gap: Tensor) -> float:
    if gap <= 0:
        return 0.0
    start = (gap / direction.square().sum()).log()

    def change(log_scale: Tensor) -> Tensor:
        return (direction * log_scale.exp()).clamp_(-x, 1 - x)

    if direction @ change(start + 30) < gap:
        return torch.inf
    return float(change(bisect(lambda scale: direction @ change(scale) >= gap, start, start + 30, 26)).norm())


def fit_linear(train: Examples, validation: Examples, classes: int) -> Linear:
    """Class-weighted ridge regression on one-hot labels, solved over images since they are fewer than pixels.

    The penalty is the one with the best balanced accuracy on `validation`.
    """
    n = train.batch(np.arange(1))[0].numel()
    size = max(1, BLOCK_VALUES // n)
    mean = sum(images.sum(0) for images, _ in train.batches(size)) / len(train)

    def blocks(stop: int) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, stop, size):
            rows = np.arange(start, min(start + size, len(train)))
            yield (
                slice(start, start + len(rows)),
                (train.batch(rows)[0] - mean).flatten(1),
            )

    gram = torch.zeros(len(train), len(train), dtype=torch.float64, device=train.device)
    labels = torch.as_tensor(train.labels, device=train.device)
    weights = len(train) / classes / labels.bincount(minlength=classes)[labels].double()
    with devices.true_float32():
        for rows, left in blocks(len(train)):
            for columns, right in blocks(rows.stop):
                gram[rows, columns] = left @ right.T
                gram[columns, rows] = gram[rows, columns].T.clone()
        targets = torch.nn.functional.one_hot(labels, classes) - 1 / classes
        ridge = gram.diagonal().mean().clamp_min(1e-12) / weights
        duals = torch.cat(
            [torch.linalg.solve(gram + torch.diag(p * ridge), targets.double()) for p in PENALTIES], 1
        ).float()
        stacked = sum(duals[rows].T @ block for rows, block in blocks(len(train)))
    candidates = [
        Linear(w, -w @ torch.as_tensor(mean).flatten()) for w in torch.as_tensor(stacked).split(classes)
    ]
    counts = np.bincount(validation.labels, minlength=classes)

    def accuracy(model: Linear) -> float:
        right = (
            torch.cat([model(images).argmax(1) == y for images, y in validation.batches(size)]).cpu().numpy()
        )
        return float((right / counts[validation.labels]).sum())

    return max(reversed(candidates), key=accuracy)
