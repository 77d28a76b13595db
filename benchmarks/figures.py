"""Whether the figures of the default attack hold, and whether it fools what is proved robust.

    python benchmarks/figures.py DATA [--count 100] [--only TEXT] [--out runs/robust]

The median and MSE90 are attacked again at 0.98 of their radius, by `robust_accuracy` with another seed. They
hold if it fools fewer images than they stand for. The worst image is set beside the least distance that any
of these finds: DDN and FMN at 1,000 steps, plain PGD, quick and thorough effort, and another seed.
"""

import re
from pathlib import Path

import peers
import torch
from suite import cifar, workload
from workloads import Workload, arguments, ratio_to, tightest

import advdim

CASES = [
    ("certified-0.1", "l2"),
    ("fgsm-0.3", "linf"),
    ("PGD LeNet", "l2"),
    ("FGSM perceptron", "l2"),
    ("TRADES SiLU", "linf"),
    ("Thermometer LeNet", "l2"),
    ("Median SiLU", "l2"),
    ("Dead-zone perceptron", "l2"),
    ("Saturating SiLU", "l2"),
    ("Opening LeNet", "l2"),
    ("Perceptron committee", "l2"),
    ("CIFAR-10 small", "linf"),
    ("CIFAR-10 certified", "l2"),
]
AGAIN, PEER_STEPS = 0.98, 1000
PROVED = 0.0312  # the L-infinity radius of cifar10/certified.txt


def holds(work: Workload, norm: str, result: advdim.AttackResult, rate: float) -> str:
    eps = AGAIN * result.distance_at(rate).value
    score = advdim.robust_accuracy(work.model, work.images, work.labels, eps=eps, norm=norm, seed=1)
    fooled, needed = int((~score.robust).sum()), rate * len(work.images)
    return f"{'holds' if fooled < needed else 'FALLS'}: {fooled}"


def row(work: Workload, norm: str) -> list[str]:
    distance, seconds = work.ours(norm=norm)
    result = work.result
    rivals = {"FMN": peers.fmn(PEER_STEPS, norm)} | ({"DDN": peers.ddn(PEER_STEPS)} if norm == "l2" else {})
    if "blocked" in result.findings or "bypassed" in result.findings:
        rivals = {}  # they need a gradient
    theirs = {name: work.theirs(peer, norm) for name, peer in rivals.items()}
    others = [found for found, _ in theirs.values()]
    others += [
        work.ours(norm=norm, **options)[0]
        for options in ({"effort": "quick"}, {"effort": "thorough"}, {"seed": 1})
    ]
    if norm == "l2":
        others.append(work.ours(method=advdim.PGD(steps=PEER_STEPS))[0])
    cells = [holds(work, norm, result, rate) for rate in (0.5, 0.9)]
    cells.append(f"{(distance / torch.stack(others).amin(0)).max():.2f}")
    cells.append(f"{result.steps.float().mean():.0f}" + (" (loose)" if result.loose else ""))
    if theirs:
        found, spent = theirs[tightest(distance, {name: found for name, (found, _) in theirs.items()})]
        cells += [f"{ratio_to(found, distance):.3f}", f"{spent / seconds:.1f}"]
    return cells


def proved(data: Path) -> str:
    model, images, labels = cifar("certified", data)
    rows = list(map(int, (data / "cifar10/certified.txt").read_text().split()))
    score = advdim.robust_accuracy(model, images[rows], labels[rows], eps=PROVED, norm="linf")
    least = advdim.attack(model, images[rows], labels[rows], norm="linf", eps=PROVED).distance
    fooled = ~score.robust | (least <= PROVED)
    return f"Of {len(rows)} images that are proved robust, {int(fooled.sum())} are fooled."


def main() -> None:
    options = arguments(__doc__, 100).parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print(proved(options.data))
    print("Network | Norm | Median | MSE90 | Worst image | Passes | Distance over the peer's | Speed-up")
    for name, norm in CASES:
        if re.search(options.only, name):
            cells = row(workload(name, options.data, options.out, options.count), norm)
            print(" | ".join([name, norm, *cells]), flush=True)


if __name__ == "__main__":
    main()
