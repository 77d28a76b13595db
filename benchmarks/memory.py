"""Peak memory against the number of images and of steps, and input past each limit under a cap.

    python benchmarks/memory.py

Each case is a process of its own, on Linux.
"""

import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

MODEL = """
import torch
from torch import nn

def small():
    torch.manual_seed(0)
    layers = nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(192, 16), nn.Tanh(), nn.Linear(16, 3)
    return nn.Sequential(*layers)

def wide():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1_000_000))
"""
STEPS = (
    "import advdim, torch, net; "
    "advdim.attack(net.small(), torch.rand(32, 3, 32, 32), method=advdim.PGD(1e-7, {}))"
)
CAP_BYTES, CAP_SECONDS = 4 * 2**30, 60  # of data, and of processor time


def run(title: str, folder: Path, *arguments: str, capped: bool = False) -> None:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (CAP_SECONDS, CAP_SECONDS))

    start, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, preexec_fn=cap if capped else None, **pipes
    )
    lines = process.stdout.read().splitlines()
    _, status, usage = os.wait4(process.pid, 0)
    said = next((line for line in lines if line.startswith(("advdim:", "Files left out"))), "")
    outcome = f"status {os.waitstatus_to_exitcode(status)}, {time.perf_counter() - start:.0f} s"
    print(f"{title:22}{usage.ru_maxrss / 1024:6.0f} MiB, {outcome}. {said}", flush=True)


def photos(folder: Path, count: int) -> Path:
    folder.mkdir()
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    ):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return folder


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "net.py").write_text(MODEL)
        measure = ("-m", "advdim", "measure")
        for count in (5000, 50_000):
            source = photos(folder / str(count), count).name
            run(
                f"{count:,} images",
                folder,
                *measure,
                "net.py:small",
                source,
                "--no-8bit",
                "--effort",
                "quick",
            )
        for steps in (100, 2000):
            run(f"{steps:,} steps", folder, "-c", STEPS.format(steps))

        header = bytearray((photos(folder / "pixels", 2) / "0.png").read_bytes())
        header[16:24] = struct.pack(">II", 60_000, 60_000)
        header[29:33] = struct.pack(">I", zlib.crc32(header[12:29]))
        (folder / "pixels/0.png").write_bytes(header)
        os.truncate(photos(folder / "bytes", 2) / "0.png", 20 * 2**30)
        run("3.6 billion pixels", folder, *measure, "net.py:small", "pixels", capped=True)
        run("A file of 20 GiB", folder, *measure, "net.py:small", "bytes", capped=True)
        run("50,000 px", folder, *measure, "net.py:small", "1000", "--resolutions", "50000", capped=True)
        run("A million classes", folder, *measure, "net.py:wide", "1000", capped=True)


if __name__ == "__main__":
    main()
