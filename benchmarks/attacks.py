"""advdim beside eight other attacks, in one process and on the same images.

    python benchmarks/attacks.py DATA NETWORKS... [--scale 1] [--only TEXT] [--out runs/benchmark]

DATA holds trashnet/, imagenet-sample/ and robust-resnet18/, and NETWORKS are folders of study checkpoints;
docs/performance.md describes them. A failure is an infinite distance. The reference is the peer with the
fewest failures and then the smallest geometric-mean distance. Ratios leave out the images on which it
failed, which favors it.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd
import peers
from matplotlib.figure import Figure
from torch import Tensor
from workloads import Workload, geometric_mean

from advdim import devices
from advdim.bounds.quantile import quantile
from advdim.report import style

IMAGENET, TRASHNET, ROBUST = "imagenet-sample", "trashnet", "robust-resnet18"
STRONGEST = ("DDN", "FMN", "ALMA")
# Title: model, images, px, number of images on a CPU, targeted, and whether all peers run or the strongest.
SUITE = {
    "MobileNet, TrashNet": ("mobilenet-standard-128", TRASHNET, 128, 64, False, True),
    "MobileNet, adversarial": ("mobilenet-adversarial-256", TRASHNET, 256, 32, False, False),
    "MobileNet, adversarial, targeted": ("mobilenet-adversarial-128", TRASHNET, 128, 48, True, True),
    "MobileNet, ImageNet": ("timm:mobilenetv3_small_100.lamb_in1k", IMAGENET, 400, 16, False, False),
    "EfficientNet, ImageNet": ("timm:tf_efficientnetv2_s.in21k_ft_in1k", IMAGENET, 96, 12, False, False),
    "ResNet-50, ImageNet, targeted": ("timm:resnet50.a1_in1k", IMAGENET, 64, 16, True, True),
    "ResNet-18, ImageNet": ("timm:resnet18.a1_in1k", IMAGENET, 224, 12, False, False),
    "ResNet-18, ImageNet, targeted": ("timm:resnet18.a1_in1k", IMAGENET, 224, 10, True, False),
    "ResNet-18, adversarial": ("timm:resnet18", f"{ROBUST}/test.csv", 128, 24, False, False),
    "CLIP, TrashNet": ("clip-standard-64", TRASHNET, 64, 4, False, False),
}
SEED = 11  # the search was tuned with others


def compared(results: dict[str, tuple[Tensor, float]], among: list[str]) -> list[dict[str, Any]]:
    def rank(name: str) -> tuple[int, float]:
        distance = results[name][0]
        return int(distance.isinf().sum()), geometric_mean(distance[distance.isfinite()])

    best = min(among, key=rank)
    reference, seconds = results[best]
    return [
        {
            "attack": name,
            "reference": best,
            "failed": int(distance.isinf().sum()),
            "distance": geometric_mean((distance / reference)[reference.isfinite()]),
            "mse90": (quantile(distance, 0.9).value / quantile(reference, 0.9).value) ** 2,
            "seconds": spent,
            "speedup": seconds / spent,
        }
        for name, (distance, spent) in results.items()
    ]


def figure_of(table: pd.DataFrame) -> Figure:
    figure, attacks = Figure((11.5, 5.6), layout="constrained"), list(table["attack"].unique())
    panels, handles = figure.subplots(2, 5, sharex=True, sharey=True).flatten(), {}
    for axes, (title, rows) in zip(panels, table.groupby(["workload", "px"], sort=False), strict=False):
        for row in rows.to_dict("records"):
            place = attacks.index(row["attack"])
            look = {"marker": "*osD^vP<>Xph"[place], "color": style.color(place), "ms": 6 if place else 13}
            look |= {"mfc": "none"} if row["failed"] else {}
            point = (row["seconds"], min(row["distance"], 1.6))
            (handles[row["attack"]],) = axes.plot(*point, linestyle="", clip_on=False, **look)
        axes.axhline(1, color="gray", linewidth=0.6)
        axes.set(xscale="log", ylim=(min(0.85, table["distance"].min() - 0.03), 1.6))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", labelbottom=False)
        axes.set_title(f"{title[0]}\n{title[1]} px", fontsize=9)
    low, high = panels[0].get_xlim()
    panels[0].set_xticks([tick for tick in (1, 3, 10, 30, 100, 300, 1000) if low < tick < high])
    figure.supxlabel(
        "Seconds. Hollow marks failed on some images; marks on the top edge lie beyond it.", fontsize=9
    )
    figure.supylabel("Geometric-mean distance over the reference's", fontsize=9)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=6, frameon=False, fontsize=9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("networks", type=Path, nargs="+")
    parser.add_argument("--scale", type=float, default=1, help="times as many images")
    parser.add_argument(
        "--count", type=int, help="the same number of images everywhere, such as 2000 on a GPU"
    )
    parser.add_argument("--only", default="", help="the workloads whose title holds this text")
    parser.add_argument("--all-peers", action="store_true", help="on the costly workloads too")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    checkpoints = {
        path.stem: path for folder in options.networks[::-1] for path in folder.glob("*.safetensors")
    }
    print(devices.describe(devices.resolve(None)))

    tables = []
    for title, (name, source, px, count, targeted, everyone) in SUITE.items():
        if options.only not in title:
            continue
        weights = next((options.data / ROBUST).glob("*.safetensors")) if ROBUST in source else None
        count = options.count or max(1, round(count * options.scale))
        about = {"targeted": targeted, "weights": weights, "seed": SEED}
        work = Workload.load(checkpoints.get(name, name), options.data / source, px, count, **about)
        rivals = peers.for_l2(100, work.classes, targeted=targeted)
        rivals = rivals if everyone or options.all_peers else {name: rivals[name] for name in STRONGEST}
        results = {"advdim": work.ours(), "advdim quick": work.ours(effort="quick")}
        results |= {"advdim PGD": work.ours(method="pgd")} if "plain PGD" in rivals else {}
        results |= {name: work.theirs(peer) for name, peer in rivals.items()}
        table = pd.DataFrame(compared(results, list(rivals)))
        print(f"\n{title}, {px} px, {count} images, peers in batches of {work.batch}")
        print(table.to_string(index=False, float_format="{:.3f}".format), flush=True)
        tables.append(table.assign(workload=title, px=px, images=count))
        pd.concat(tables).to_csv(options.out / "attacks.csv", index=False)
    table = pd.concat(tables)
    figure_of(table).savefig(options.out / "attacks.png", dpi=120)
    own = table[table["attack"] == "advdim"]
    print(f"\nGeometric mean of the speed-ups: {own['speedup'].prod() ** (1 / len(own)):.2f}")


if __name__ == "__main__":
    main()
