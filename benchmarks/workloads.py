"""What the attack benchmarks share: a model with its images, and timed attacks on them."""

import argparse
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from peers import ORDERS
from torch import Tensor, nn

import advdim
from advdim import devices

SHIFT = 8  # px


def timed[T](work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def arguments(description: str, count: int) -> argparse.ArgumentParser:
    """Those of the benchmarks on robust networks, which keep the ones that they train in --out."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--only", default="", help="the networks whose name matches this pattern")
    parser.add_argument("--out", type=Path, default=Path("runs/robust"))
    return parser


def geometric_mean(values: Tensor) -> float:
    return float(values.double().log().mean().exp())


def ratio_to(peer: Tensor, distance: Tensor) -> float:
    """On the images that the peer has attacked and fooled."""
    return geometric_mean((distance[: len(peer)] / peer)[peer.isfinite()])


def tightest(ours: Tensor, peers: dict[str, Tensor]) -> str:
    """The peer that does best against these distances."""
    able = [name for name, distance in peers.items() if distance.isfinite().any()] or list(peers)
    return max(able, key=lambda name: ratio_to(peers[name], ours))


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
        """Where `source` has too few such images, shifted and mirrored views of them make up the rest."""
        device = devices.resolve(None)
        model = advdim.load_model(name, weights=weights).requires_grad_(False).to(device)
        data = advdim.load_images(source, resolution, split="all", limit=2 * count, seed=seed)
        photos, truth, kept, answers = data.images.to(device), data.labels.to(device), [], []
        padded = nn.functional.pad(photos, (SHIFT,) * 4, "reflect")
        places = torch.randperm(2 * (2 * SHIFT + 1) ** 2, generator=torch.Generator().manual_seed(seed))
        for place in [None, *places.tolist()]:
            top, left = (SHIFT, SHIFT) if place is None else divmod(place // 2, 2 * SHIFT + 1)
            views = padded[..., top : top + resolution, left : left + resolution]
            views = views.flip(3) if place and place % 2 else views.contiguous()
            with devices.true_float32():
                logits = torch.cat([model(part) for part in views.split(16 if views.is_cpu else 100)])
            kept.append(views[logits.argmax(1) == truth])
            answers.append(truth[logits.argmax(1) == truth].cpu())
            if sum(map(len, kept)) >= count:
                break
        labels, classes = torch.cat(answers)[:count], logits.shape[1]
        shift = torch.randint(1, classes, labels.shape, generator=torch.Generator().manual_seed(seed))
        tensors = (torch.cat(kept)[:count], labels, (labels + shift * targeted) % classes)
        return cls(model, *(tensor.to(device) for tensor in tensors), classes, targeted)

    def first(self, count: int) -> "Workload":
        return replace(self, images=self.images[:count], labels=self.labels[:count], goal=self.goal[:count])

    @cached_property
    def batch(self) -> int:
        """The size at which a peer's gradient is cheapest, with the last, short batch counted."""
        count = len(self.images)

        def seconds(size: int) -> float:
            x = self.images[:size].clone().requires_grad_()
            once = min(timed(lambda: torch.autograd.grad(self.model(x).sum(), x))[1] for _ in range(2))
            return once * -(-count // size)

        sizes = {
            -(-count // parts) for parts in ((1, 2, 3, 4, 8, 16, 32, 64) if self.images.is_cpu else (1, 2))
        }
        most = 2**24 if self.images.is_cpu else 2**28
        return min(sorted(size for size in sizes if size * self.images[0].numel() <= most), key=seconds)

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
        """Its seconds include diagnosis, recording, the audit and verification."""
        target, model = self.goal if self.targeted else None, copy.deepcopy(self.model)  # with no graph kept
        self.result, seconds = timed(
            lambda: advdim.attack(model, self.images, self.labels, target=target, **settings)
        )
        return self.result.distance.cpu(), seconds
