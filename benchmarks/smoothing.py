"""`advdim.certify` beside the plain loop of the paper's CERTIFY.

python benchmarks/smoothing.py DATA [--out runs/robust]
"""

import argparse
from pathlib import Path

import torch
from autoattack import workload
from scipy.stats import beta, norm
from torch import Tensor, nn
from workloads import timed

import advdim

ALPHA, SELECTION = 0.001, 100
CASES = {  # images, sigma and draws
    "certified-0.3": (50, 0.25, 10_000),
    "PGD LeNet": (50, 0.25, 10_000),
    "ResNet-18, adversarial": (6, 0.06, 1000),
}


@torch.no_grad()
def plain(model: nn.Module, image: Tensor, sigma: float, draws: int, batch: int) -> float:
    def votes(count: int) -> Tensor:
        sizes = [min(batch, count - first) for first in range(0, count, batch)]
        noises = (torch.randn(size, *image.shape, device=image.device) for size in sizes)
        return torch.cat([model(image + sigma * noise).argmax(1) for noise in noises])

    hits = int((votes(draws) == votes(SELECTION).mode().values).sum())
    return sigma * norm.ppf(max(0.5, beta.ppf(ALPHA, hits, draws - hits + 1))) if hits else 0.0


def compare(model: nn.Module, images: Tensor, sigma: float, draws: int) -> str:
    batch = min(
        (25, 100, 400, 1000),
        key=lambda b: timed(lambda: plain(model, images[0], sigma, b, b))[1] / (b + SELECTION),
    )
    radii, theirs = timed(lambda: torch.tensor([plain(model, x, sigma, draws, batch) for x in images]))
    whole, ours = timed(lambda: advdim.certify(model, images, sigma=sigma, draws=draws))
    one, early = timed(lambda: advdim.certify(model, images, sigma=sigma, draws=draws, eps=sigma))
    return (
        f"{whole.radius.mean():.3f} | {radii.mean():.3f} | {theirs:.1f} | {theirs / ours:.1f} | "
        f"{int((one.radius >= sigma).sum())} | {int((radii >= sigma).sum())} | {theirs / early:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/robust"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print("Network | Mean radius | The loop's | Its seconds | Speed-up", end="")
    print(" | Certified at sigma | The loop's | Speed-up with eps")
    for name, (count, sigma, draws) in CASES.items():
        work = workload(name, options.data, options.out, count)
        print(f"{name} | {compare(work.model, work.images, sigma, draws)}", flush=True)


if __name__ == "__main__":
    main()
