"""Everything that needs a real GPU, in under ten minutes, from a checkout and with no download.

    python benchmarks/on_gpu.py KIT [--only TEXT] [--out runs/gpu]

gpu_kit.py packs KIT. The CUDA tests and the commands run side by side. Then each benchmark has the card to
itself. As each part ends, its output is added to log.txt in --out, so a run that is cut short loses little.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
MOBILENET, RESNET = "timm:mobilenetv3_small_100.lamb_in1k", "timm:resnet18.a1_in1k"
PHOTOS = "{kit}/imagenet-sample --resolutions 96"
TRASH = "{kit}/trashnet --resolutions 64"
NETWORK = "{scratch}/study/networks/mobilenet-standard-64.safetensors"

# Arguments of Python. The lines of one part run in order, each on what the one before has written.
CHECKS = {
    "CUDA tests": [
        "-m pytest tests/test_cuda.py tests/test_cuda_commands.py -n6 --dist=load -p no:cacheprovider"
    ],
    "demo": ["-m advdim demo --out {scratch}/demo"],
    "measure": [
        f"-m advdim measure {RESNET} {PHOTOS} --limit 64 --targets 2 --compare-pgd --save-examples -v"
        " --out {scratch}/measure",
        "-m advdim report {scratch}/measure",
    ],
    "measure at a budget": [
        f"-m advdim measure {MOBILENET} {PHOTOS} --limit 32 --eps 0.25/255 --norm linf --certify --sigma 0.05"
        " --draws 500 --out {scratch}/budget",
        "-m advdim rerun {scratch}/budget --out {scratch}/rerun",
    ],
    "study, harden and export": [
        f"-m advdim study {TRASH} --epochs 4 --limit 16 --effort quick --out {{scratch}}/study",
        f"-m advdim harden {NETWORK} {TRASH} --eps 0.5 --norm l2 --epochs 2 --limit 16"
        " --out {scratch}/harden",
        f"-m advdim export {NETWORK} --out {{scratch}}/network.pt2",
    ],
    "study of defenses": [
        f"-m advdim study {TRASH} --regimes adversarial,jpeg --epochs 3 --limit 8 --effort quick"
        " --out {scratch}/defenses"
    ],
    "subspace": [
        f"-m advdim subspace {MOBILENET} {PHOTOS} --limit 8 --k 768 --draws 1 --effort quick"
        " --out {scratch}/subspace"
    ],
    "localize": [
        "-m advdim localize {kit}/trashnet --resolutions 16,32 --method pca-box --samples 4000"
        " --whole-samples 4000 --subsamples 2 --out {scratch}/localize"
    ],
}
ATTACKS = "benchmarks/attacks.py {kit} --out {scratch}"
BENCHMARKS = {
    "quick effort": [
        f"{ATTACKS} --effort quick --count 200 2000 20000"
        " --only '^(MobileNet, ImageNet, (small|medium)|ResNet-18, ImageNet)$'"
    ],
    "default effort": [f"{ATTACKS} --count 2000 --peer-count 500 --only 'ImageNet, small'"],
    "AutoAttack": ["benchmarks/autoattack.py {kit} --out {scratch} --only 'CIFAR-10 pgd'"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kit", type=Path)
    parser.add_argument("--only", default="", help="the parts whose name matches this pattern")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    kit, scratch = options.kit.resolve(), tempfile.TemporaryDirectory()
    places = {"kit": shlex.quote(str(kit)), "scratch": shlex.quote(scratch.name)}
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(CHECKOUT / "src"), *filter(None, [os.getenv("PYTHONPATH")])]),
        "HF_HUB_CACHE": str(kit / "hub"),
        "HF_HUB_OFFLINE": "1",
        "ADVDIM_CACHE": f"{scratch.name}/cache",
    }

    def passes(name: str, line: str) -> bool:
        command, start = [sys.executable, *shlex.split(line.format(**places))], time.perf_counter()
        done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
        verdict = f"{name}: {'FAILED' if done.returncode else 'ok'} in {time.perf_counter() - start:.0f} s"
        print(verdict, flush=True)
        with (options.out / "log.txt").open("a") as log:
            log.write(f"=== {verdict}\npython {line}\n{done.stderr}{done.stdout}\n")
        return not done.returncode

    def run(name: str) -> bool:
        return all(passes(name, line) for line in (CHECKS | BENCHMARKS)[name])

    wanted = re.compile(options.only).search
    with scratch, ThreadPoolExecutor(len(CHECKS)) as side_by_side:
        outcomes = list(side_by_side.map(run, filter(wanted, CHECKS)))
        outcomes += map(run, filter(wanted, BENCHMARKS))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
