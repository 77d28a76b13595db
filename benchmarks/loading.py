"""Each way to hand advdim its images, beside the DataLoader that a user would write for the same pixels.

    python benchmarks/loading.py IMAGES [COUNT]

IMAGES are class folders. Beside a path the DataLoader gets its best number of workers, and beside a
DataLoader it is that same one. Its batches are kept wherever advdim keeps the images. Each time is the best
of three.
"""

import io
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import datasets
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import advdim
from advdim.data.decoding import inspected, read_all
from advdim.data.listing import list_images
from advdim.data.preprocessing import Preprocessing
from advdim.data.spooling import listed
from advdim.loading import in_memory

SIDE, BATCH, REPEATS = 224, 64, 3
WORKERS = (0, min(16, os.cpu_count() or 1))
PLAIN = T.Compose([T.Resize((SIDE, SIDE)), T.ToTensor()])


class Rows(Dataset):
    """A label file or a Parquet file, as users read them."""

    def __init__(self, files: list, labels: list[int]) -> None:
        self.files, self.labels = files, labels

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        file = self.files[index]
        image = Image.open(io.BytesIO(file["bytes"]) if isinstance(file, dict) else file)
        return PLAIN(image.convert("RGB")), self.labels[index]


def best(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def drain(batches: object) -> None:
    for _ in batches:
        pass


def theirs(dataset: Callable[[], Dataset], *, keep: bool, workers: tuple[int, ...] = WORKERS) -> float:
    def load(count: int) -> object:
        loader = DataLoader(dataset(), BATCH, num_workers=count)
        return torch.cat([images for images, _ in loader]) if keep else drain(loader)

    return min(best(lambda count=count: load(count)) for count in workers)


def as_measure_reads(source: object, preprocessing: Preprocessing) -> None:
    with listed(source) as collection:
        photos = inspected(collection).photos
        for start in range(0, len(photos), BATCH):
            read_all(photos[start : start + BATCH], preprocessing)


def main(images: str, count: str = "1000") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ADVDIM_CACHE"] = str(Path(scratch, "cache"))
        root, table, parquet = (Path(scratch, name) for name in ("photos", "val.txt", "test.parquet"))
        for photo in list_images(images).sample(int(count), 0).photos:
            (root / photo.name).parent.mkdir(parents=True, exist_ok=True)
            (root / photo.name).symlink_to(photo.path.resolve())
        folder = ImageFolder(root, PLAIN)
        table.write_text("".join(f"{os.path.relpath(file, scratch)} {y}\n" for file, y in folder.samples))
        cells = [{"bytes": Path(file).read_bytes(), "path": None} for file, _ in folder.samples]
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=folder.classes))
        datasets.disable_progress_bars()
        datasets.Dataset.from_dict({"image": cells, "label": folder.targets}, features).to_parquet(parquet)
        compare(root, table, parquet)


def compare(root: Path, table: Path, parquet: Path) -> None:
    import timm

    weights = root.parent / "weights.pth"
    network = timm.create_model("resnet18", num_classes=len(ImageFolder(root).classes))
    torch.save(network.state_dict(), weights)
    model = advdim.load_model("timm:resnet18", weights=weights)
    own = T.Compose(
        timm.data.create_transform(**timm.data.resolve_model_data_config(network)).transforms[:-1]
    )

    def from_table() -> Dataset:
        rows = [line.rsplit(" ", 1) for line in table.read_text().splitlines()]
        return Rows([table.parent / name for name, _ in rows], [int(label) for _, label in rows])

    def from_parquet() -> Dataset:
        rows = pd.read_parquet(parquet)
        return Rows(rows["image"].tolist(), rows["label"].tolist())

    def plain() -> Dataset:
        return Subset(folder := ImageFolder(root, PLAIN), range(len(folder)))

    def loader() -> DataLoader:
        return DataLoader(plain(), BATCH, num_workers=WORKERS[-1])

    squash, recipe = Preprocessing((SIDE, SIDE)), Preprocessing((SIDE, SIDE), recipe=model.recipe)
    kept, streamed = theirs(plain, keep=True), theirs(plain, keep=False, workers=WORKERS[-1:])
    alone = theirs(plain, keep=False, workers=(0,))
    routes = {
        "load_images(folder)": (lambda: advdim.load_images(root, SIDE), kept),
        "load_images(folder, model=)": (
            lambda: advdim.load_images(root, model=model),
            theirs(lambda: ImageFolder(root, own), keep=True),
        ),
        "load_images(folder, transform=)": (lambda: advdim.load_images(root, transform=PLAIN), kept),
        "load_images(val.txt)": (lambda: advdim.load_images(table, SIDE), theirs(from_table, keep=True)),
        "load_images(Parquet)": (lambda: advdim.load_images(parquet, SIDE), theirs(from_parquet, keep=True)),
        "measure(timm model, folder)": (
            lambda: as_measure_reads(root, recipe),
            theirs(lambda: ImageFolder(root, own), keep=False),
        ),
        "measure(Dataset), beside no workers": (lambda: as_measure_reads(plain(), squash), alone),
        "measure(DataLoader)": (lambda: as_measure_reads(loader(), squash), streamed),
        "attack(Dataset), beside no workers": (
            lambda: in_memory(plain()),
            theirs(plain, keep=True, workers=(0,)),
        ),
        "attack(DataLoader)": (lambda: in_memory(loader()), theirs(plain, keep=True, workers=WORKERS[-1:])),
    }
    print(f"{len(ImageFolder(root))} photos to {SIDE} px, on {os.cpu_count()} cores")
    print(f"{'Route':38}{'advdim':>8}{'DataLoader':>12}{'Ratio':>7}")
    for name, (ours, seconds) in routes.items():
        took = best(ours)
        print(f"{name:38}{took:7.2f}s{seconds:11.2f}s{took / seconds:7.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
