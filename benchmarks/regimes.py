"""The two recipes of adversarial training from one standard network, and attacks through the defenses.

    python benchmarks/regimes.py STUDY_RUN RESOLUTION [TRAINING_IMAGES] [EPOCHS] [DENOISER]

STUDY_RUN is a finished study of class folders, with a standard MobileNet at that resolution.
Every network is attacked at quick effort.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import advdim
from advdim import devices
from advdim.training.adversarial import Recipe
from advdim.training.examples import Examples
from advdim.training.finetune import finetune


def main(
    folder: str, resolution: str, count: str = "640", epochs: str = "2", denoiser: str | None = None
) -> None:
    run, device = advdim.open_run(folder), devices.resolve(None)
    checkpoint = run.folder / "networks" / f"mobilenet-standard-{resolution}.safetensors"
    data = advdim.load_images(run.summary["data"]["source"], int(resolution))
    split = run.tables["split"].set_index("file")["split"].reindex(data.files).to_numpy()
    pixels, labels = (data.images * 255).round().byte().numpy(), data.labels.numpy()

    def examples(part: str, most: int | None = None) -> Examples:
        rows = np.random.default_rng(0).permutation(np.flatnonzero(split == part))[:most]
        return Examples(pixels[rows].__getitem__, labels[rows], device)

    def report(name: str, model: object, seconds: float = 0) -> None:
        test = split == "test"
        result = advdim.attack(model.to(device), pixels[test], labels[test], effort="quick")
        print(
            f"{name:9} {seconds:4.0f} s of training, accuracy {result.attacked.float().mean():.3f}, fooled "
            f"{int(result.success[result.attacked].sum())} of {int(result.attacked.sum())}, median MSE "
            f"{result.mse_at(0.5).value:.2e}, MSE90 {result.mse_at(0.9)}",
            flush=True,
        )

    report("standard", advdim.load_model(checkpoint))
    for name in ("fast", "paper"):
        model, start = advdim.load_model(checkpoint), time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            options = {
                "epochs": int(epochs),
                "further": True,
                "recipe": Recipe(name),
                "rate": None,
                "seed": 0,
            }
            finetune(
                model,
                examples("train", int(count)),
                examples("validation"),
                progress_file=Path(scratch, "p"),
                **options,
            )
        report(name, model, time.perf_counter() - start)
    if denoiser:
        for name in ("jpeg", "denoise"):
            report(name, advdim.defend(advdim.load_model(checkpoint), name, denoiser=denoiser))


if __name__ == "__main__":
    main(*sys.argv[1:])
