"""advdim beside other attacks, in one process and on the same images, on whatever device is there.

    python benchmarks/attacks.py DATA NETWORKS... [--effort quick] [--count N...] [--only TEXT]

docs/performance.md describes DATA and NETWORKS. A failure is an infinite distance. Ratios leave out the
images on which a peer failed, which favors it, and the reference is the peer that then does best against
advdim. A peer takes the same time for every image, so it attacks only the first
--peer-count, after a warm-up, and its time is scaled. advdim attacks them all, with no warm-up.
Quick effort stands beside peers of 100 steps, and the other efforts beside peers of 1,000.
"""

import argparse
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import peers
import torch
from torch import Tensor
from workloads import Workload, geometric_mean, ratio_to, tightest

from advdim import devices
from advdim.bounds.quantile import quantile

IMAGENET, TRASHNET, ROBUST = "imagenet-sample", "trashnet", "robust-resnet18"
MOBILENET, RESNET18 = "timm:mobilenetv3_small_100.lamb_in1k", "timm:resnet18.a1_in1k"
SEED = 31  # the search was tuned with others
CPU_PEERS, GPU_VALUES = 100, 5 * 10**7  # a peer's images; on a GPU, their values
PEER_STEPS = {"quick": 100, "default": 1000, "thorough": 1000}


class Case(NamedTuple):
    model: str
    images: str
    px: int
    targeted: bool = False
    norm: str = "l2"
    quantize: bool = False


SUITE = {
    "MobileNet, TrashNet": Case("mobilenet-standard-128", TRASHNET, 128),
    "MobileNet, adversarial": Case("mobilenet-adversarial-256", TRASHNET, 256),
    "MobileNet, adversarial, targeted": Case("mobilenet-adversarial-128", TRASHNET, 128, True),
    "MobileNet, ImageNet": Case(MOBILENET, IMAGENET, 400),
    "MobileNet, ImageNet, small": Case(MOBILENET, IMAGENET, 96),
    "MobileNet, ImageNet, medium": Case(MOBILENET, IMAGENET, 224),
    "ResNet-18, ImageNet, small": Case(RESNET18, IMAGENET, 64),
    "EfficientNet, ImageNet": Case("timm:tf_efficientnetv2_s.in21k_ft_in1k", IMAGENET, 96),
    "ResNet-50, ImageNet, targeted": Case("timm:resnet50.a1_in1k", IMAGENET, 64, True),
    "ResNet-18, ImageNet": Case(RESNET18, IMAGENET, 224),
    "ResNet-18, ImageNet, targeted": Case(RESNET18, IMAGENET, 224, True),
    "ResNet-18, adversarial": Case("timm:resnet18", f"{ROBUST}/test.csv", 128),
    "CLIP, TrashNet": Case("clip-standard-64", TRASHNET, 64),
    "ResNet-18, 8-bit": Case(RESNET18, IMAGENET, 160, quantize=True),
    **{f"ResNet-18, {norm}": Case(RESNET18, IMAGENET, 160, norm=norm) for norm in ("linf", "l1", "l0")},
    "MobileNet, small, targeted": Case(MOBILENET, IMAGENET, 96, True),
    "MobileNet, small, 8-bit": Case(MOBILENET, IMAGENET, 96, quantize=True),
    **{
        f"MobileNet, small, {norm}": Case(MOBILENET, IMAGENET, 96, norm=norm) for norm in ("linf", "l1", "l0")
    },
}


def compared(results: dict[str, tuple[Tensor, float]], among: list[str]) -> list[dict[str, Any]]:
    best = tightest(results["advdim"][0], {name: results[name][0] for name in among})
    reference, seconds = results[best]
    least = torch.stack([distance[: len(reference)] for distance, _ in results.values()]).amin(0)
    return [
        {
            "attack": name,
            "reference": best,
            "failed": int(distance.isinf().sum()),
            "distance": ratio_to(reference, distance),
            "worst": float((distance[: len(reference)] / least).nan_to_num(1, torch.inf).max()),
            "mse90": (quantile(distance[: len(reference)], 0.9).value / quantile(reference, 0.9).value) ** 2,
            "seconds": spent,
            "speedup": seconds / spent,
        }
        for name, (distance, spent) in results.items()
    ]


def rivals_of(case: Case, classes: int, steps: int, everyone: bool) -> dict[str, peers.Peer]:
    if case.quantize:
        return {"DDN": peers.ddn(steps, levels=256)}
    if everyone and case.norm == "l2":
        return peers.for_l2(steps, classes, targeted=case.targeted)
    return peers.in_norm(steps, case.norm)


def run(case: Case, options: argparse.Namespace) -> Iterator[pd.DataFrame]:
    """A table for each count."""
    files = {path.stem: path for folder in options.networks[::-1] for path in folder.glob("*.safetensors")}
    weights = options.data / ROBUST / "model.safetensors" if ROBUST in case.images else None
    about = {"targeted": case.targeted, "weights": weights, "seed": options.seed}
    whole = Workload.load(
        files.get(case.model, case.model), options.data / case.images, case.px, max(options.count), **about
    )
    most = options.peer_count or (CPU_PEERS if whole.images.is_cpu else GPU_VALUES // whole.images[0].numel())

    @cache
    def theirs(count: int) -> dict[str, tuple[Tensor, float]]:
        """Each peer's distances, and its seconds for one image."""
        some = whole.first(count)
        for peer in rivals_of(case, whole.classes, 2, False).values():
            some.theirs(peer, case.norm)
        rivals = rivals_of(case, whole.classes, PEER_STEPS[options.effort], options.all_peers)
        found = {name: some.theirs(peer, case.norm) for name, peer in rivals.items()}
        return {name: (distance, seconds / count) for name, (distance, seconds) in found.items()}

    for count in options.count:
        work, rivals = whole.first(count), theirs(min(count, most))
        results = {"advdim": work.ours(norm=case.norm, quantize=case.quantize, effort=options.effort)}
        results |= {name: (distance, count * seconds) for name, (distance, seconds) in rivals.items()}
        table = pd.DataFrame(compared(results, list(rivals)))
        passes = table["attack"].map({"advdim": float(work.result.steps.float().mean())})
        yield table.assign(passes=passes.fillna(PEER_STEPS[options.effort]), attacks=count, px=case.px)


def main() -> None:
    on_cpu = devices.resolve(None).type == "cpu"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("networks", type=Path, nargs="*")
    parser.add_argument("--effort", default="default", choices=PEER_STEPS)
    parser.add_argument("--count", type=int, nargs="+", default=[200 if on_cpu else 2000])
    parser.add_argument("--peer-count", type=int, help="by default 100, and on a GPU enough to fill it")
    parser.add_argument("--only", default="", help="the workloads whose title matches this pattern")
    parser.add_argument("--all-peers", action="store_true", help="ALMA, Foolbox, ART and torchattacks too")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print(devices.describe(devices.resolve(None)))

    tables = []
    for title in filter(re.compile(options.only).search, SUITE):
        for table in run(SUITE[title], options):
            print(f"\n{title}\n{table.to_string(index=False, float_format='{:.3f}'.format)}", flush=True)
            tables.append(table.assign(workload=title))
            pd.concat(tables).to_csv(options.out / f"attacks-{options.effort}.csv", index=False)
    for count, own in pd.concat(tables).query("attack == 'advdim'").groupby("attacks"):
        speedup, distance = (
            geometric_mean(torch.tensor(own[name].tolist())) for name in ("speedup", "distance")
        )
        print(f"Geometric means on {count} attacks: speed-up {speedup:.2f}, distance {distance:.3f}")


if __name__ == "__main__":
    main()
