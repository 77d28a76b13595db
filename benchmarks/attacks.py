"""advdim beside adversarial-library's DDN and FMN: the same process, model and images.

    python benchmarks/attacks.py timm:resnet18.a1_in1k IMAGES --resolution 224 --count 16 [--targeted]

Only correctly classified images are attacked. A peer's example counts if it fools the model at all,
with no margin, and a failure is an infinite distance. Ratios leave out the images on which the
reference failed, which favors it. advdim's time includes all its preparation.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import peers
import torch
from torch import Tensor

import advdim
from advdim import devices
from advdim.bounds.quantile import quantile


def timed(work: Callable[[], Tensor]) -> tuple[Tensor, float]:
    start = time.perf_counter()
    result = work().cpu()
    return result, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("images")
    parser.add_argument("--weights")
    parser.add_argument("--resolution", type=int, default=224)
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--targeted", action="store_true")
    parser.add_argument("--norms", default="l2", help="any of l2, linf, l1, l0 and 8bit")
    parser.add_argument("--efforts", default="default")
    parser.add_argument("--steps", type=int, default=100, help="of the peers")
    parser.add_argument("--batch", type=int, default=16, help="of the peers")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    device = devices.resolve(None)
    model = advdim.load_model(options.model, weights=options.weights).requires_grad_(False).to(device)
    data = advdim.load_images(options.images, options.resolution, limit=4 * options.count, seed=options.seed)
    logits = torch.cat([model(part.to(device)).cpu() for part in data.images.split(options.batch)])
    right = (logits.argmax(1) == data.labels).nonzero()[: options.count, 0]
    images, labels, classes = data.images[right].to(device), data.labels[right].to(device), logits.shape[1]
    shift = torch.randint(1, classes, labels.shape, generator=torch.Generator().manual_seed(options.seed))
    goal = (labels + shift.to(device)) % classes if options.targeted else labels

    def theirs(peer: peers.Peer, norm: str) -> Tensor:
        distances = []
        for x, y in zip(images.split(options.batch), goal.split(options.batch), strict=True):
            examples = peer(model, x, y, targeted=options.targeted)
            fooled = (model(examples).argmax(1) == y) == options.targeted
            order = {"l2": 2, "linf": torch.inf, "l1": 1, "l0": 0}[norm]
            distances.append((examples - x).flatten(1).norm(order, dim=1).where(fooled, torch.inf))
        return torch.cat(distances)

    def ours(**settings: object) -> Tensor:
        return advdim.attack(
            model, images, labels, target=goal if options.targeted else None, **settings
        ).distance

    print(
        f"{options.model}, {options.resolution} px, {len(images)} images, targeted: {options.targeted}, "
        f"{devices.describe(device)}"
    )
    for name in options.norms.split(","):
        norm = "l2" if name == "8bit" else name
        rivals = (
            {"DDN": peers.ddn(options.steps, levels=256 if name == "8bit" else None)} if norm == "l2" else {}
        )
        rivals |= {} if name == "8bit" else {"FMN": peers.fmn(options.steps, norm)}
        results = {f"{peer}-{options.steps}": timed(partial(theirs, rivals[peer], norm)) for peer in rivals}
        reference, seconds = min(results.values(), key=lambda result: float(result[0].log().mean()))
        for effort in options.efforts.split(","):
            results[f"advdim {effort}"] = timed(
                partial(ours, norm=norm, quantize=name == "8bit", effort=effort)
            )
        for attack, (distance, spent) in results.items():
            ratio = (distance / reference)[reference.isfinite()].log().mean().exp()
            tail = quantile(distance, 0.9).value / quantile(reference, 0.9).value
            print(
                f"  {name:5}{attack:17} distance {distance.log().mean().exp():.4g} ({ratio:.3f} of the "
                "reference), "
                f"at 90% {tail:.3f}, failed {int(distance.isinf().sum())}, {spent:.1f} s "
                f"({seconds / spent:.1f}x)",
                flush=True,
            )


if __name__ == "__main__":
    main()
