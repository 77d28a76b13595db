"""Stores the runs of a release here, for test_earlier_releases.py. From this folder:

PYTHONPATH=CHECKOUT_OF_THE_RELEASE/src:../.. python store.py 0.3.0
"""

import json
import shutil
import sys
from pathlib import Path

import tiny  # noqa: F401
import torch

import advdim

MODEL, BACKBONE, PHOTOS = "colors.py:build", "colors.py:backbone", "photos"
REBUILT = ("work", "figures", "tables")  # with the page, these are most of a folder's size


def run_everything(out):
    advdim.measure(MODEL, PHOTOS, out=out / "measure", resolutions=8, effort="quick", fail_under=1e-9)
    training = {"backbones": "tiny_backbone", "epochs": 12, "learning_rate": 0.01, "localize": False}
    advdim.run_study(PHOTOS, out=out / "study", resolutions=8, effort="quick", **training)
    inside = {"families": "dct", "k": 12, "limit": 4, "effort": "quick"}
    advdim.run_subspace(MODEL, PHOTOS, out=out / "subspace", resolutions=8, **inside)
    advdim.run_localize(PHOTOS, out=out / "localize", resolutions="4,8", coverage=0.8)
    advdim.build_report(out / "measure", out / "measure", out=out / "comparison")
    if hasattr(advdim, "run_harden"):
        advdim.run_harden(MODEL, PHOTOS, out=out / "harden", eps="8/255", norm="linf", epochs=2)
        study_of_own_code(out)


def study_of_own_code(out):
    """Its checkpoint has format 2."""
    training = {"backbones": BACKBONE, "epochs": 40, "learning_rate": 0.01, "localize": False}
    advdim.run_study(PHOTOS, out=out / "own", resolutions=8, effort="quick", **training)


def store_logits(out):
    images, logits = advdim.load_images(PHOTOS, 8).images[::6], {}
    for path in out.glob("*/networks/*"):
        code = {"harden": MODEL, "own": BACKBONE}.get(path.parts[-3])
        model = advdim.load_model(code, weights=path) if code else advdim.load_model(path)
        with torch.no_grad():
            logits[path.relative_to(out).as_posix()] = model(images).tolist()
    (out / "logits.json").write_text(json.dumps(logits) + "\n")


if __name__ == "__main__":
    out = Path(sys.argv[1])
    run_everything(out)
    store_logits(out)
    for run in filter(Path.is_dir, out.iterdir()):
        (run / "report.html").unlink()
        for name in REBUILT:
            shutil.rmtree(run / name, ignore_errors=True)
