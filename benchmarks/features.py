"""Each feature on a small and a large input, beside its floor: the model's own passes, or the decoder's.

    python benchmarks/features.py RUN IMAGES [WORD,WORD]

RUN is a finished study of MobileNet under all regimes, at 64 and 256 px, and IMAGES are its class folders.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from workloads import Workload, timed

import advdim
from advdim.analysis.scaling import scaling_table
from advdim.attacks.attacker import Attacker
from advdim.attacks.goal import linearize
from advdim.data.decoding import inspected
from advdim.data.ladder import build_ladder
from advdim.data.listing import list_images
from advdim.runs.run import write_run
from advdim.training.adversarial import FAST_STEPS, Recipe
from advdim.training.examples import Examples
from advdim.training.finetune import BATCH, finetune

Row = tuple[str, str, float, float | None]  # feature, input, seconds, floor


def fastest(work: Callable[[], object]) -> float:
    return min(timed(work)[1] for _ in range(2))


def command(*arguments: object) -> float:
    words = [sys.executable, "-m", "advdim", *map(str, arguments)]
    return timed(lambda: subprocess.run(words, check=True, capture_output=True))[1]


def start_up(run: Path, images: Path, scratch: Path) -> Iterator[Row]:
    yield "--help", "", command("--help"), None
    floor = timed(lambda: subprocess.run([sys.executable, "-c", "import timm"], check=True))[1]
    network = run / "networks/mobilenet-standard-64.safetensors"
    for count in (1, 100):
        seconds = command("measure", network, images, "--limit", count, "--out", scratch / f"measure{count}")
        yield "measure, with its report", f"{count} at 64 px", seconds, floor if count == 1 else None
    seconds = command("measure", network, images, "--limit", 25, "--targets", "all", "--out", scratch / "all")
    yield "measure --targets all", "25 at 64 px", seconds, None


def decoding(run: Path, images: Path, scratch: Path) -> Iterator[Row]:
    photos = list_images(images).photos
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        floor = timed(lambda: list(pool.map(lambda photo: Image.open(photo.path).load() and None, photos)))[1]
    for rungs in ([64], [64, 128, 256, 384]):
        build = partial(
            build_ladder, resolutions=rungs, folder=scratch / str(len(rungs)), fit="squash", seed=0
        )
        seconds = timed(lambda build=build: build(inspected(list_images(images))))[1]
        yield "Decoding and the ladder", f"{len(photos)} photos, {len(rungs)} rungs", seconds, floor


def attacks(run: Path, images: Path, scratch: Path) -> Iterator[Row]:
    for px, count in ((64, 48), (256, 8)):
        cases: dict[str, tuple[str, int, dict[str, object]]] = {
            "L2": ("standard", 2 * count, {}),
            "Targeted": ("standard", count, {"target": torch.arange(count) % 5}),
            "8-bit": ("standard", count, {"quantize": True}),
            "L-infinity": ("standard", count // 2, {"norm": "linf"}),
            "L1": ("standard", count // 2, {"norm": "l1"}),
            "L0": ("standard", count // 2, {"norm": "l0"}),
            "DCT subspace": ("standard", count // 2, {"subspace": advdim.subspaces.dct((3, px, px), 3072)}),
            "JPEG": ("jpeg", count // 2, {}),
            "Denoiser": ("denoise", count // 2, {}),
            "Square": ("standard", count // 2, {"method": advdim.Square(100)}),
            "SimBA": ("standard", count // 2, {"method": advdim.SimBA(100)}),
            "HopSkipJump": ("standard", count // 2, {"method": advdim.HopSkipJump(100)}),
        }
        for name, (regime, size, settings) in cases.items():
            work = Workload.load(run / f"networks/mobilenet-{regime}-{px}.safetensors", images, px, size)
            result, seconds = timed(partial(advdim.attack, work.model, work.images, work.labels, **settings))
            floor = int(result.steps.sum()) * price(work, gradient="method" not in settings)
            yield f"Attack: {name}", f"{size} at {px} px", seconds, floor


def price(work: Workload, *, gradient: bool) -> float:
    """Seconds for one image's pass through the model that the attack uses, in a full batch."""
    attacker = Attacker(work.model, work.images[:1], attacks=len(work.images))
    model, x = attacker.copies.fast, work.images[: attacker.engine.slots]

    def one_pass() -> torch.Tensor:
        if not gradient:
            return work.model(x)
        logits, pullback = linearize(model, x)
        return pullback(torch.ones_like(logits))

    return fastest(one_pass) / len(x)


def training(run: Path, images: Path, scratch: Path) -> Iterator[Row]:
    for px, count in ((64, 10 * BATCH), (256, 2 * BATCH)):
        network, data = (
            run / f"networks/mobilenet-standard-{px}.safetensors",
            advdim.load_images(images, px, limit=count),
        )
        work = Workload.load(network, images, px, BATCH)
        pixels, labels, device = (
            (data.images * 255).round().byte().numpy(),
            data.labels.numpy(),
            work.images.device,
        )
        parts = [Examples(pixels.__getitem__, chosen, device) for chosen in (labels, labels[: count // 8])]
        model = advdim.load_model(network).to(device).train()
        step = fastest(lambda model=model, work=work: model(work.images).sum().backward()) / BATCH
        for name, recipe in (("standard", None), ("adversarial", Recipe())):
            options = {"epochs": 1, "further": True, "recipe": recipe, "rate": None, "seed": 0}
            train = partial(
                finetune, advdim.load_model(network), *parts, progress_file=scratch / f"{name}{px}", **options
            )
            floor = 2 * step + FAST_STEPS * price(work, gradient=True) if recipe else step
            yield f"Training: {name}", f"{count} at {px} px", timed(train)[1], count * floor


def reports(run: Path, images: Path, scratch: Path) -> Iterator[Row]:
    real = advdim.open_run(run)
    yield "report", f"{len(real.samples):,} rows", command("report", run, "--out", scratch / "small"), None
    copies = -(-(10**6) // len(real.samples))
    rows = real.samples.loc[real.samples.index.repeat(copies)].reset_index(drop=True)
    rows["file"] += pd.Series(np.arange(len(rows)) % copies).astype(str)
    rows["mse"] *= np.random.default_rng(0).lognormal(0, 0.1, len(rows))
    (scratch / "large/.advdim").mkdir(parents=True)
    write_run(scratch / "large", "study", real.summary | {"tables": ["samples"]}, {"samples": rows})
    yield "report", f"{len(rows):,} rows", command("report", scratch / "large"), None
    for table in (real.samples, rows):
        yield (
            "Bootstrap of the exponents",
            f"{len(table):,} rows",
            timed(partial(scaling_table, table))[1],
            None,
        )


def main(run: str, images: str, which: str = "start_up,decoding,attacks,training,reports") -> None:
    groups = {group.__name__: group for group in (start_up, decoding, attacks, training, reports)}
    for name in which.split(","):
        with tempfile.TemporaryDirectory() as scratch:
            for feature, given, seconds, floor in groups[name](Path(run), Path(images), Path(scratch)):
                beside = f"{seconds / floor:5.2f} times its floor" if floor else ""
                print(f"{feature:28}{given:24}{seconds:7.2f} s  {beside}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
