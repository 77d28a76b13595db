"""`advdim.robust_accuracy` beside standard AutoAttack or MM3, in one process and on the same images.

    python benchmarks/autoattack.py DATA [--effort quick] [--count 100] [--only TEXT] [--out runs/robust]

docs/performance.md describes DATA. Every image is classified correctly when clean. Quick effort stands
beside MM3, and a random network beside PGD on several draws.
"""

import copy
import logging
import re
from typing import Any

import budget_peers
import torch
from peers import ORDERS
from suite import workload
from torch import Tensor
from workloads import Workload, arguments, geometric_mean, timed

import advdim
from advdim import devices
from advdim.bounds.quantile import LOOSE

BUDGETS = {
    "certified-0.1": [("linf", 0.15), ("l2", 1.2)],
    "certified-0.3": [("linf", 0.35), ("l2", 0.8)],
    "fgsm-0.3": [("linf", 0.3), ("linf", 0.32)],
    "PGD LeNet": [("linf", 0.3), ("l2", 1.5)],
    "FGSM perceptron": [("linf", 0.15), ("l2", 1.2)],
    "TRADES SiLU": [("linf", 0.25), ("l2", 1.5)],
    "Thermometer LeNet": [("linf", 0.3)],
    "Median SiLU": [("linf", 0.2)],
    "Dead-zone perceptron": [("linf", 0.15)],
    "Saturating SiLU": [("linf", 0.3)],
    "Opening LeNet": [("linf", 0.2)],
    "Perceptron committee": [("linf", 0.15)],
    "CIFAR-10 certified": [("linf", 8 / 255)],
    "CIFAR-10 small": [("linf", 4 / 255), ("l2", 0.5)],
    "CIFAR-10 pgd": [("linf", 8 / 255), ("l2", 0.5)],
    "CIFAR-10 random": [("linf", 8 / 255)],
    "MobileNet, ImageNet": [("linf", 0.1 / 255), ("l2", 0.04)],
    "ResNet-18, adversarial": [("linf", 1.5 / 255), ("l2", 0.85)],
}
PEERS = {"default": budget_peers.autoattack, "quick": budget_peers.mm3}
CALLS = 101  # of a random network, on each example


def resisting(work: Workload, examples: Tensor, norm: str, eps: float, draws: int) -> Tensor:
    """The share of calls that are right. By one rule for both, an example must fit the box and the budget."""
    fits = (examples - work.images).flatten(1).norm(ORDERS[norm], dim=1) <= eps * 1.0001 + 1e-7
    legal = fits & (examples.clamp(0, 1) == examples).flatten(1).all(1)
    with torch.no_grad(), devices.true_float32():
        right = torch.stack([work.model(examples).argmax(1) == work.labels for _ in range(draws)])
    return right.float().mean(0).where(legal, 1.0)


def compare(work: Workload, norm: str, eps: float, effort: str) -> dict[str, Any]:
    model, images, labels = copy.deepcopy(work.model), work.images, work.labels
    score, ours = timed(
        lambda: advdim.robust_accuracy(model, images, labels, eps=eps, norm=norm, effort=effort)
    )
    random = "random" in score.findings
    peer = budget_peers.pgd_on_draws if random else PEERS[effort]
    batch, draws = work.batch, CALLS if random else 1
    examples, theirs = timed(lambda: peer(work.model, images, labels, norm, eps, work.classes, batch))
    own, other = (resisting(work, found, norm, eps, draws) for found in (score.adversarial, examples))
    left, peer_left = own > 0.5, other > 0.5
    return {
        "Peer": peer.__name__,
        "Images": len(images),
        "Left by advdim": f"{own.sum():.3g}{LOOSE * score.loose}",
        "By the peer": f"{other.sum():.3g}",
        "Fooled by advdim alone": int((peer_left & ~left).sum()),
        "By the peer alone": int((left & ~peer_left).sum()),
        "Passes": round(float(score.steps.float().mean())),
        "advdim, s": round(ours, 2),
        "The peer, s": round(theirs, 2),
        "Speed-up": round(theirs / ours, 2),
    }


def main() -> None:
    parser, speedups = arguments(__doc__, 100), []
    parser.add_argument("--effort", default="default", choices=PEERS)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    print(devices.describe(devices.resolve(None)))
    for name in filter(re.compile(options.only).search, BUDGETS):
        work = workload(name, options.data, options.out, options.count)
        for norm, eps in BUDGETS[name]:
            row = {"Network": name, "Budget": f"{norm} {eps:.3g}"} | compare(work, norm, eps, options.effort)
            if not speedups:
                print(*row, sep=" | ")
            print(*row.values(), sep=" | ", flush=True)
            speedups.append(row["Speed-up"])
    print(f"Geometric mean {geometric_mean(torch.tensor(speedups)):.1f}, least {min(speedups):.1f}")


if __name__ == "__main__":
    main()
