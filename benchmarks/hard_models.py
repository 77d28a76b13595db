"""Models that mask their gradients: advdim unaided, against DDN at 1,000 steps given a working gradient.

    python benchmarks/hard_models.py [CASE...]

The networks are trained here on scikit-learn's 8x8 digits.
"""

import sys
import time
from collections.abc import Callable

import peers
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

import advdim

COUNT, NOISE, DRAWS = 32, 0.1, 32
Model = Callable[[Tensor], Tensor]


def trained(
    images: Tensor, targets: Tensor, *, temperature: float = 1, radius: float = 0, steps: int = 500
) -> nn.Module:
    """With a `radius`, on L-infinity PGD examples."""
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(steps):
        rows = torch.randint(len(images), (64,))
        clean, reach = images[rows], radius * min(1, 3 * step / steps)
        x = (clean + reach * (2 * torch.rand_like(clean) - 1)).clamp(0, 1)
        for _ in range(5 if radius else 0):
            (gradient,) = torch.autograd.grad(
                functional.cross_entropy(model(x.requires_grad_()), targets[rows]), x
            )
            x = (x + 0.4 * reach * gradient.sign()).clamp(clean - reach, clean + reach).clamp(0, 1).detach()
        optimizer.zero_grad()
        functional.cross_entropy(model(x) / temperature, targets[rows]).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def median(x: Tensor) -> Tensor:
    return functional.unfold(functional.pad(x, (1,) * 4, mode="replicate"), 3).median(1).values.view(x.shape)


def cases(images: Tensor, labels: Tensor) -> dict[str, tuple[Model, Model]]:
    """Each hard model, and the same model with a gradient that works."""
    net = trained(images, labels)
    teacher = trained(images, labels, temperature=30)
    student = trained(images, (teacher(images) / 30).softmax(1), temperature=30)
    robust, filtered = trained(images.round(), labels, radius=0.3, steps=900), trained(median(images), labels)

    def stairs(levels: int) -> tuple[Model, Model]:
        return (lambda x: net((x * levels).round() / levels)), lambda x: net(
            x + ((x * levels).round() / levels - x).detach()
        )

    fixed = NOISE * torch.randn(DRAWS, 1, 1, 8, 8)  # with fresh draws, DDN would keep whichever was luckiest

    def noisy(x: Tensor) -> Tensor:
        return net(x + NOISE * torch.randn_like(x))

    return {
        "input rounding": stairs(255),
        "3-bit depth": stairs(7),
        "median filter": ((lambda x: filtered(median(x))),) * 2,
        "added noise": (noisy, lambda x: net((x + fixed).flatten(0, 1)).view(DRAWS, len(x), -1).mean(0)),
        "distilled": ((lambda x: student(x).softmax(1)), lambda x: student(x) / 30),
        "L-infinity trained": (robust, robust),
    }


def held(model: Model, clean: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
    """A lucky draw is no example, so each one is lengthened until it meets advdim's 60% of draws."""
    for _ in range(150):
        short = torch.stack([model(examples).argmax(1) != labels for _ in range(256)]).float().mean(0) < 0.6
        if not short.any():
            break
        examples = (clean + (examples - clean) * (1 + 0.01 * short.view(-1, 1, 1, 1))).clamp(0, 1)
    return examples


def main(*only: str) -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = (
        (torch.tensor(digits.images[:, None] / 16 * 255).round() / 255).float(),
        torch.tensor(digits.target),
    )
    for name, (hard, working) in cases(images[300:], labels[300:]).items():
        if only and name not in only:
            continue
        pool = images[:300].round() if name == "L-infinity trained" else images[:300]
        right = (working(pool).argmax(1) == labels[:300]).nonzero()[:COUNT, 0]
        x, y = pool[right], labels[right]
        start = time.perf_counter()
        examples = peers.ddn(1000)(working, x, y)
        middle = time.perf_counter()
        ours = advdim.attack(hard, x, y)
        end = time.perf_counter()
        fooled = hard(examples).argmax(1) != y
        if name == "added noise":
            examples, fooled = held(hard, x, examples, y), torch.ones_like(fooled)
        theirs = (examples - x).flatten(1).norm(dim=1).where(fooled, torch.inf)
        print(
            f"{name:19} {(ours.distance / theirs).log().mean().exp():.3f} of DDN's distance (worst "
            f"{(ours.distance / theirs).max():.2f}), failed {int((~ours.success).sum())} against "
            f"{int((~fooled).sum())}, {end - middle:.1f} s against {middle - start:.1f} s, {ours.findings}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
