"""What a subspace of 12,288 dimensions adds to a step of the search, at 400 px.

    python benchmarks/subspaces.py [MODEL]

The images stay clear of 0 and 1. Where the box binds, a dense subspace needs further transforms.
"""

import sys
import time

import torch

import advdim
from advdim import subspaces

SHAPE, K = (3, 400, 400), 12_288


def main(name: str = "timm:mobilenetv3_small_100.lamb_in1k") -> None:
    torch.manual_seed(0)
    model = advdim.load_model(name)
    images = 0.2 + 0.6 * torch.nn.functional.interpolate(torch.rand(4, 3, 25, 25), SHAPE[1:], mode="bilinear")
    spaces = {
        "whole space": None,
        "random": subspaces.random(SHAPE, K),
        "pixels": subspaces.pixels(SHAPE, K),
        "dct": subspaces.dct(SHAPE, K),
        "upsampled": subspaces.upsampled(SHAPE, 64),
    }
    target, base = model(images).argsort(1, descending=True)[:, 20], None
    advdim.attack(model, images, effort="quick")
    for family, space in spaces.items():
        start = time.perf_counter()
        steps = int(advdim.attack(model, images, target=target, subspace=space).steps.sum())
        each = (time.perf_counter() - start) / steps
        base = base or each
        print(f"{family:12} {1000 * each:.1f} ms a step ({each / base - 1:+.0%}), {steps} steps", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
