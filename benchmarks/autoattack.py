"""`advdim.robust_accuracy` beside standard AutoAttack, in one process and on the same images.

    python benchmarks/autoattack.py DATA [--count 100] [--only TEXT] [--out runs/robust]

docs/performance.md describes DATA. Every image is classified correctly when clean.
"""

import copy
import logging
import re

import torch
from peers import ORDERS
from pyautoattack import AutoAttack
from suite import workload
from torch import Tensor
from workloads import Workload, arguments, geometric_mean, timed

import advdim
from advdim import devices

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
    "CIFAR-10 certified": [("linf", 8 / 255)],
    "CIFAR-10 small": [("linf", 4 / 255), ("l2", 0.5)],
    "CIFAR-10 pgd": [("linf", 8 / 255)],
    "MobileNet, ImageNet": [("linf", 0.1 / 255), ("l2", 0.04)],
    "ResNet-18, adversarial": [("linf", 1.5 / 255), ("l2", 0.85)],
}
MOST_TARGETS = 9  # AutoAttack's own number


def resisting(work: Workload, examples: Tensor, norm: str, eps: float) -> Tensor:
    """By one rule for both: an example counts if it is in the box, fits the budget and fools the model."""
    fits = (examples - work.images).flatten(1).norm(ORDERS[norm], dim=1) <= eps * 1.0001 + 1e-7
    legal = fits & (examples.clamp(0, 1) == examples).flatten(1).all(1)
    with torch.no_grad(), devices.true_float32():
        return (work.model(examples).argmax(1) == work.labels) | ~legal


def compare(work: Workload, norm: str, eps: float) -> tuple[Tensor, Tensor, float, float, str]:
    """The images that advdim and AutoAttack leave, the seconds of each, and advdim's passes."""
    model, batch = copy.deepcopy(work.model), work.batch
    score, ours = timed(lambda: advdim.robust_accuracy(model, work.images, work.labels, eps=eps, norm=norm))
    passes = f"{score.steps.float().mean():.0f}" + (" (loose)" if score.loose else "")
    peer = AutoAttack(work.model, norm=norm.title(), eps=eps, seed=0, device=work.images.device)
    peer.apgd_targeted.n_target_classes = peer.fab.n_target_classes = min(MOST_TARGETS, work.classes - 1)
    examples, theirs = timed(
        lambda: peer.run_standard_evaluation(work.images, work.labels, batch_size=batch)[0]
    )
    return (
        resisting(work, score.adversarial, norm, eps),
        resisting(work, examples, norm, eps),
        ours,
        theirs,
        passes,
    )


def main() -> None:
    options, speedups = arguments(__doc__, 100).parse_args(), []
    options.out.mkdir(parents=True, exist_ok=True)
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    print(
        "Network | Budget | Left by advdim | By AutoAttack | Fooled by advdim alone | By AutoAttack alone",
        end="",
    )
    print(" | advdim, s | AutoAttack, s | Speed-up | Passes")
    for name in filter(re.compile(options.only).search, BUDGETS):
        work = workload(name, options.data, options.out, options.count)
        for norm, eps in BUDGETS[name]:
            left, peer_left, ours, theirs, passes = compare(work, norm, eps)
            counts = (int(images.sum()) for images in (left, peer_left, peer_left & ~left, left & ~peer_left))
            speedups.append(theirs / ours)
            print(
                f"{name} | {norm} {eps:.3g} | {' | '.join(map(str, counts))} | {ours:.1f} | {theirs:.1f} | "
                f"{speedups[-1]:.1f} | {passes}",
                flush=True,
            )
    print(f"Geometric mean {geometric_mean(torch.tensor(speedups)):.1f}, least {min(speedups):.1f}")


if __name__ == "__main__":
    main()
