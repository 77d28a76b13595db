"""What the attack benchmarks share: a model with its images, and timed attacks on them."""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

import advdim
from advdim import devices

T = TypeVar("T")
ORDERS = {"l2": 2, "linf": torch.inf, "l1": 1, "l0": 0}


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def geometric_mean(values: Tensor) -> float:
    return float(values.double().log().mean().exp())


@dataclass
class Workload:
    """Correctly classified images. With `targeted`, each has a random other class as its goal."""

    model: nn.Module
    images: Tensor
    labels: Tensor
    goal: Tensor
    classes: int
    targeted: bool

    @classmethod
    def load(
        cls,
        name: str | Path,
        source: str | Path,
        resolution: int,
        count: int,
        *,
        targeted: bool = False,
        weights: str | Path | None = None,
        seed: int = 0,
    ) -> "Workload":
        """Where `source` has too few such images, they repeat."""
        device = devices.resolve(None)
        model = advdim.load_model(name, weights=weights).requires_grad_(False).to(device)
        data = advdim.load_images(source, resolution, limit=4 * count, seed=seed)
        logits = torch.cat([model(part.to(device)).cpu() for part in data.images.split(16)])
        right, classes = (logits.argmax(1) == data.labels).nonzero()[:, 0], logits.shape[1]
        right = right[torch.arange(count) % len(right)]
        labels = data.labels[right]
        shift = torch.randint(1, classes, labels.shape, generator=torch.Generator().manual_seed(seed))
        tensors = (data.images[right], labels, (labels + shift * targeted) % classes)
        return cls(model, *(tensor.to(device) for tensor in tensors), classes, targeted)

    @cached_property
    def batch(self) -> int:
        """The size at which a peer's gradient is cheapest, with the last, short batch counted."""
        count = len(self.images)

        def seconds(size: int) -> float:
            x = self.images[:size].clone().requires_grad_()
            once = min(timed(lambda: torch.autograd.grad(self.model(x).sum(), x))[1] for _ in range(2))
            return once * -(-count // size)

        sizes = {-(-count // parts) for parts in (1, 2, 3, 4, 8, 16, 32, 64)}
        return min(sorted(size for size in sizes if size * self.images[0].numel() <= 2**26), key=seconds)

    def theirs(self, peer: Callable[..., Tensor], norm: str = "l2") -> tuple[Tensor, float]:
        """Distances and seconds. An example counts if it fools the model at all, and checking it is free."""
        distances, seconds = [], 0.0
        for x, y in zip(self.images.split(self.batch), self.goal.split(self.batch), strict=True):
            examples, spent = timed(
                lambda x=x, y=y: peer(self.model, x.clone(), y, targeted=self.targeted).detach()
            )
            fooled = (self.model(examples).argmax(1) == y) == self.targeted
            distances.append((examples - x).flatten(1).norm(ORDERS[norm], dim=1).where(fooled, torch.inf))
            seconds += spent
        return torch.cat(distances).cpu(), seconds

    def ours(self, **settings: object) -> tuple[Tensor, float]:
        """Its seconds include diagnosis, speed trials, the spot check and verification."""
        target = self.goal if self.targeted else None
        with tempfile.TemporaryDirectory() as cache:
            os.environ["ADVDIM_CACHE"] = cache  # so that no speed trial is remembered
            result, seconds = timed(
                lambda: advdim.attack(self.model, self.images, self.labels, target=target, **settings)
            )
        return result.distance.cpu(), seconds
