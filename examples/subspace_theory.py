"""The subspace experiments of Dohmatob, Guo and Goibert (2023), on models with Gaussian inputs.

A linear model, a two-layer ReLU network at initialization, and the same network with its output layer
fitted to linear labels. For each: the fooling rate in random subspaces and along the top eigenvector,
beside the linearized prediction and the lower bound for a linear model.

    python examples/subspace_theory.py subspace_theory.png
"""

import sys

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import advdim
from advdim import bounds, subspaces

SHAPE, N, WIDTH = (1, 28, 28), 784, 100
SIZES, DELTA = (4, 28, 196), 0.05
RADII = np.geomspace(0.02, 100, 200)


def models() -> dict[str, nn.Module]:
    def two_layers() -> nn.Sequential:
        return nn.Sequential(
            nn.Flatten(), nn.Linear(N, WIDTH, bias=False), nn.ReLU(), nn.Linear(WIDTH, 1, bias=False)
        )

    linear, fitted, inputs = (
        nn.Sequential(nn.Flatten(), nn.Linear(N, 1, bias=False)),
        two_layers(),
        torch.randn(10_000, *SHAPE),
    )
    with torch.no_grad():
        fitted[-1].weight.copy_(torch.linalg.lstsq(fitted[:-1](inputs), linear(inputs).sign()).solution.T)
    return {"Linear": linear, "ReLU, at initialization": two_layers(), "ReLU, output layer fitted": fitted}


def positives(model: nn.Module, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs with a positive score, their scores and their gradients."""
    inputs = torch.randn(40 * count, *SHAPE)
    inputs = inputs[model(inputs)[:, 0] > 0][:count].requires_grad_()
    scores = model(inputs)[:, 0]
    return inputs.detach(), scores.detach(), torch.autograd.grad(scores.sum(), inputs)[0]


def main(path: str, count: int = 100, draws: int = 5) -> dict[tuple[str, str], float]:
    """Draws the figure. Returns the largest gap between each curve and its linearized prediction."""
    torch.manual_seed(0)
    figure, gaps = Figure((11, 3.8), layout="constrained"), {}
    for axes, (title, model) in zip(figure.subplots(1, 3, sharey=True), models().items(), strict=True):
        inputs, scores, gradients = positives(model, count)
        slope = gradients.flatten(1).norm(dim=1)
        families = {
            f"random, k = {k}": [subspaces.random(SHAPE, k, seed=draw) for draw in range(draws)]
            for k in SIZES
        }
        families["top eigenvector"] = [subspaces.eigen(positives(model, 1000)[2], 1)]
        for index, (name, spaces) in enumerate(families.items()):
            found = torch.cat(
                [advdim.attack(model, inputs, subspace=space, box=False).distance for space in spaces]
            )
            alignment = torch.cat(
                [space.reduce(gradients.flatten(1)).norm(dim=1) / slope for space in spaces]
            )
            measured = (found.numpy()[:, None] <= RADII).mean(0)
            predicted = bounds.linearized_rate(
                RADII, (scores / slope).repeat(len(spaces)).numpy(), alignment.numpy()
            )
            axes.plot(RADII, measured, color=f"C{index}", label=name)
            axes.plot(RADII, predicted, "--", color=f"C{index}", linewidth=1)
            if name.startswith("random"):
                alpha = float(bounds.viable_alpha(spaces[0].k, N, DELTA))
                axes.plot(
                    RADII,
                    bounds.linear_rate(RADII, (scores / slope).numpy(), alpha, DELTA),
                    ":",
                    color=f"C{index}",
                )
            gaps[title, name] = float(np.abs(measured - predicted).max())
            print(f"{title}, {name}: within {gaps[title, name]:.1%} of the linearized prediction")
        axes.set(title=title, xscale="log", xlabel="L2 radius")
    figure.axes[0].set_ylabel("Fooling rate")
    figure.axes[0].legend(
        title="Dashed: linearized\nDotted: lower bound, if linear", fontsize=8, title_fontsize=8
    )
    figure.savefig(path, dpi=150)
    return gaps


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "subspace_theory.png")
