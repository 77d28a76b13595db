"""Pack the weights and photos that on_gpu.py needs, for a machine with no way to the internet.

    python benchmarks/gpu_kit.py DATA KIT

KIT is laid out as DATA is, which docs/performance.md describes. It comes to under 50 MB: the photos are made
smaller, and the pretrained weights are in half precision.
"""

import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

PRETRAINED = ("timm/mobilenetv3_small_100.lamb_in1k", "timm/resnet18.a1_in1k")
IMAGENET_SIDE, TRASHNET_SIDE, PER_CLASS = 256, 128, 60


def pack_weights(name: str, hub: Path) -> None:
    """Into a cache of Hugging Face's own layout, so that the networks keep their names."""
    original = Path(hf_hub_download(name, "model.safetensors"))
    revision, folder = original.parent.name, hub / f"models--{name.replace('/', '--')}"
    snapshot = folder / "snapshots" / revision
    snapshot.mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(revision)
    weights = load_file(original)
    # A batch normalization's variances lie outside the range of float16, so vectors stay as they are.
    save_file({key: w.half() if w.ndim > 1 else w for key, w in weights.items()}, snapshot / original.name)


def pack_photos(photos: list[Path], folder: Path, side: int) -> None:
    folder.mkdir(parents=True)
    for photo in photos:
        ImageOps.cover(Image.open(photo).convert("RGB"), (side, side)).save(folder / photo.name, quality=90)


def main(data: Path, kit: Path) -> None:
    for name in PRETRAINED:
        pack_weights(name, kit / "hub")
    pack_photos(sorted((data / "imagenet-sample").glob("*.JPEG")), kit / "imagenet-sample", IMAGENET_SIDE)
    shutil.copyfile(data / "imagenet-sample/labels.csv", kit / "imagenet-sample/labels.csv")
    for folder in filter(Path.is_dir, (data / "trashnet").iterdir()):
        pack_photos(sorted(folder.iterdir())[:PER_CLASS], kit / "trashnet" / folder.name, TRASHNET_SIDE)
    for name in ("cifar10", "robust-mnist"):
        shutil.copytree(data / name, kit / name, ignore=shutil.ignore_patterns("train.npz"))
    print(f"{sum(path.stat().st_size for path in kit.rglob('*') if path.is_file()) / 1e6:.1f} MB in {kit}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
