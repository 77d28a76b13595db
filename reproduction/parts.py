"""The runs of the reproduction. Each part is a run folder of its own, with its own report."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

import advdim
from advdim.analysis.curves import most_robust
from advdim.runs.run import SUMMARY, WORK, Run

# The first ten of Food-101, and the photos taken of each. The paper does not name its thirty.
CLASSES = (
    "apple_pie,baby_back_ribs,baklava,beef_carpaccio,beef_tartare,beet_salad,beignets,bibimbap,"
    "bread_pudding,breakfast_burrito"
)
PER_CLASS = 160
OTHER_BACKBONES = ["efficientnet", "resnet50", "clip"]
REGIMES = ["standard", "adversarial", "jpeg", "denoise"]
FEWER_PHOTOS = 100  # of the 160 test photos, where each costs ten attacks or goes through a large network
BOXED = "beignets"  # the one of our classes that the paper's Table II names
BOX_SAMPLES = 20_000  # about all the variants of its photos; the paper has 30,000 of 500 photos
RANKING_PHOTOS = 64  # validation photos, on which the most robust network is chosen


@dataclass(frozen=True)
class Reproduction:
    images: Path
    out: Path
    selection: dict[str, Any]  # which photos of `images`
    whole_grid: bool = False  # every backbone and regime up to 400 px, which needs a GPU

    @property
    def small(self) -> list[int]:
        """The resolutions at which every kind of network is run."""
        return [64, 128, 256, 400] if self.whole_grid else [64, 128]

    @property
    def ladder(self) -> list[int]:
        return sorted({*self.small, 256})

    @property
    def photos(self) -> Path:
        """A folder of the chosen photos alone."""
        if not self.selection:
            return self.images
        chosen = self.out / "photos"
        if not chosen.exists():
            for name in pd.read_parquet(self.out / "shared" / "split.parquet")["file"]:
                (chosen / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.images / "food-101" / "images" / name, chosen / name)
        return chosen

    def finished(self) -> dict[str, Run]:
        return {
            path.parent.name: advdim.open_run(path.parent) for path in self.out.glob(f"parts/*/{SUMMARY}")
        }

    def study(self, part: str, **options: Any) -> None:
        """All studies run in one folder, so that they share their networks and attacks."""
        options = {"validation_limit": RANKING_PHOTOS, "localize": False} | self.selection | options
        run = advdim.run_study(self.images, out=self.out / "shared", **options)
        if not run.ok:
            raise SystemExit(f"Jobs of the part {part} failed: {run.summary['failures']}")
        shutil.rmtree(self.out / "parts" / part, ignore_errors=True)
        shutil.copytree(
            run.folder, self.out / "parts" / part, ignore=shutil.ignore_patterns(WORK, "networks")
        )


def regimes(plan: Reproduction) -> None:
    plan.study("regimes", resolutions=plan.small, regimes=REGIMES)


def large(plan: Reproduction) -> None:
    plan.study("large", resolutions=[256], regimes=["standard", "adversarial"])


def backbones(plan: Reproduction) -> None:
    regimes = REGIMES if plan.whole_grid else ["standard"]
    options = {"backbones": OTHER_BACKBONES, "regimes": regimes, "limit": FEWER_PHOTOS}
    plan.study("backbones", resolutions=plan.small, **options)


def targets(plan: Reproduction) -> None:
    """On the most robust network at each resolution, among those of the three parts above."""
    runs = [run for part, run in plan.finished().items() if part in ("regimes", "large", "backbones")]
    validation, test = (pd.concat([run.tables[name] for run in runs]) for name in ("validation", "samples"))
    for resolution, (backbone, regime) in most_robust(validation, test).items():
        # The lowest rung is the one that the denoiser is trained on.
        rungs = sorted({plan.small[0], resolution}) if regime == "denoise" else [resolution]
        options = {"backbones": [backbone], "regimes": [regime], "limit": FEWER_PHOTOS}
        plan.study(f"targets-{resolution}", resolutions=rungs, targets="all", **options)


def seeds(plan: Reproduction) -> None:
    plan.study("seeds", resolutions=plan.ladder, seeds=3)


def pgd(plan: Reproduction) -> None:
    plan.study("pgd", resolutions=plan.small, regimes=["standard", "adversarial"], method="pgd", step="tune")


def controls(plan: Reproduction) -> None:
    plan.study("controls", resolutions=plan.small, explain=True)


def localization(plan: Reproduction) -> None:
    folder = plan.out / "parts"
    advdim.run_localize(plan.images, out=folder / "ellipsoid", **plan.selection)
    options = {"method": "pca-box", "resolutions": [32, 48], "samples": BOX_SAMPLES, "subsamples": 0}
    advdim.run_localize(plan.images, out=folder / "box", **plan.selection | {"classes": [BOXED]}, **options)


def subspaces(plan: Reproduction) -> None:
    """The network knows its classes and its test photos."""
    network = plan.out / "shared" / "networks" / "mobilenet-standard-64.safetensors"
    options = {
        "families": ["random", "eigen"],
        "k": [12, 48, 192],
        "draws": 1,
        "limit": FEWER_PHOTOS,
        "unbounded": True,
    }
    advdim.run_subspace(network, plan.photos, out=plan.out / "parts" / "subspaces", **options)


PARTS: dict[str, Callable[[Reproduction], None]] = {
    part.__name__: part
    for part in (regimes, large, backbones, targets, seeds, pgd, controls, localization, subspaces)
}
