"""What each command costs, in units of `python -c "import torch"`, and how much of that its jobs take.

    python benchmarks/commands.py [--only TEXT]

It makes its own photos and trains a small network on them. Each command runs in a new process, into a new
folder. Times are wall times, since jobs record those, so use an idle machine. Bytecode is cached.
"""

import argparse
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

SIZES = {"small": (30, 16), "larger": (100, 32)}  # photos in each class, and the resolution in px
SIDE = 48  # of a photo, in px
CLASSES = ("blue", "green", "red")
TRAINING_STEPS = 60  # enough to tell three tints apart
IMPORTS = 3  # of PyTorch, of which the fastest is the unit
COMMANDS = {
    "measure": "{model} {photos} --resolutions {px} --out {out}",
    "study": "{photos} --backbones net.py:untrained --resolutions {half},{px} --out {out}",
    "harden": "{model} {photos} --eps 0.5 --norm l2 --resolution {px} --out {out}",
    "export": "{model} --resolution {px} --images {photos} --out {out}.pt2",
    "subspace": "{model} {photos} --resolutions {px} --families dct,random --k 48 --draws 1 --out {out}",
    "localize": "{photos} --resolutions {half},{px} --out {out}",
    "bounds": "--resolutions {half},{px}",
    "report": "measure-{size} --out {out}",
}
NETWORK = """
from torch import nn

def untrained(classes=3):
    layers = [nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, classes))
"""
MODEL = "net.py:untrained --weights net.pt"


def tinted(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy gray squares, (N, H, W, 3), with `count` in each class, and their labels."""
    rng, labels = np.random.default_rng(0), np.arange(len(CLASSES)).repeat(count)
    pixels = rng.normal(110, 12, (len(labels), SIDE, SIDE, 3))
    for image, label in zip(pixels, labels, strict=True):
        image[..., 2 - label] += rng.uniform(15, 50)
    return pixels.clip(0, 255).astype(np.uint8), labels


def write_photos(root: Path, count: int) -> None:
    for index, (pixels, label) in enumerate(zip(*tinted(count), strict=True)):
        folder = root / CLASSES[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")


def write_network(folder: Path) -> None:
    (folder / "net.py").write_text(NETWORK)
    torch.manual_seed(0)
    network = runpy.run_path(str(folder / "net.py"))["untrained"]()
    pixels, labels = map(torch.from_numpy, tinted(SIZES["small"][0]))
    images, optimizer = pixels.permute(0, 3, 1, 2) / 255, torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(TRAINING_STEPS):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    torch.save(network.state_dict(), folder / "net.pt")


def seconds(folder: Path, *arguments: str) -> float:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "ADVDIM_CACHE": str(folder / "cache")}
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - start


def seconds_of_jobs(run: Path) -> float:
    records = (json.loads(path.read_text()) for path in run.glob("work/*/done.json"))
    return sum(record["notes"]["seconds"] for record in records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="a pattern, such as 'small'; report needs measure")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_network(folder)
        unit = min(seconds(folder, "-c", "import torch") for _ in range(IMPORTS))
        print(f"Importing PyTorch takes {unit:.2f} s.")
        print("Command | Input | Seconds | In imports of PyTorch | Of which jobs | The rest")
        for size, (count, px) in SIZES.items():
            write_photos(folder / size, count)
            for command, typed in COMMANDS.items():
                out = f"{command}-{size}"
                if not re.search(only, out):
                    continue
                typed = typed.format(model=MODEL, photos=size, size=size, px=px, half=px // 2, out=out)
                whole = seconds(folder, "-m", "advdim", command, *typed.split())
                jobs = seconds_of_jobs(folder / out)
                ratios = (f"{part / unit:.1f}" for part in (whole, jobs, whole - jobs))
                print(" | ".join([command, size, f"{whole:.1f}", *ratios]), flush=True)


if __name__ == "__main__":
    main()
