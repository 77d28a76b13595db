"""`advdim study` beside the same study written plainly, with torchvision and the paper's two recipes.

    python benchmarks/whole_study.py IMAGES [RESOLUTION] [PER_CLASS]

Both train MobileNet on the same split for the same epochs, then adversarially, and attack both networks.
advdim runs at default and at quick effort, and it alone validates and writes a report. Afterwards, and
untimed, advdim's default attack judges the plain networks too, so that no network looks robust for having
met the weaker attack.
"""

import copy
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import peers
import timm
import torch
from torch import Tensor, nn
from torchvision import transforms
from torchvision.datasets.folder import default_loader
from workloads import timed

import advdim
from advdim import devices
from advdim.bounds.budget import share_of
from advdim.bounds.quantile import quantile
from advdim.models.backbones import BACKBONES

EPOCHS, FURTHER_EPOCHS = 8, 2


class Photos(torch.utils.data.Dataset):
    def __init__(self, root: Path, split: pd.DataFrame, part: str, px: int) -> None:
        chosen = split.assign(index=pd.factorize(split["label"], sort=True)[0]).query("split == @part")
        self.files, self.labels = [root / file for file in chosen["file"]], chosen["index"].tolist()
        flip = [transforms.RandomHorizontalFlip()] * (part == "train")
        self.transform = transforms.Compose([transforms.Resize((px, px)), *flip, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(default_loader(str(self.files[index]))), self.labels[index]


def plain_study(root: Path, split: pd.DataFrame, px: int) -> list[tuple[nn.Module, Tensor, Tensor, Tensor]]:
    """Each network, the test images, their labels, and their MSE: 0 where misclassified."""
    device, found = devices.resolve(None), []
    train, test = (Photos(root, split, part, px) for part in ("train", "test"))
    counts = torch.tensor(train.labels).bincount().to(device)
    network = timm.create_model(BACKBONES["mobilenet"], pretrained=True, num_classes=len(counts))
    config = network.pretrained_cfg
    model = nn.Sequential(transforms.Normalize(config["mean"], config["std"]), network).to(device)
    nn.init.zeros_(network.classifier.weight)
    for adversarial, epochs in ((False, EPOCHS), (True, FURTHER_EPOCHS)):
        loader = torch.utils.data.DataLoader(train, 32, shuffle=True, drop_last=True)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 1.5e-4 if adversarial else 6e-4, epochs * len(loader)
        )
        for x, y in (batch for _ in range(epochs) for batch in loader):
            x, y = x.to(device), y.to(device)
            model.train(not adversarial)
            if adversarial:
                x, y = torch.cat([x, peers.plain_pgd(model, x, y, False, steps=200)]), y.repeat(2)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y, 1 / counts).backward()
            optimizer.step()
            schedule.step()
        x, y = (part.to(device) for part in next(iter(torch.utils.data.DataLoader(test, len(test)))))
        mse = (peers.plain_pgd(model.eval(), x, y, False) - x).square().flatten(1).mean(1)
        found.append((copy.deepcopy(model), x, y, mse))
    return found


def described(mse: Tensor) -> str:
    median, most = (quantile(mse[mse > 0].cpu(), rate) for rate in (0.5, 0.9))
    return f"accuracy {share_of(int((mse > 0).sum()), len(mse))}, median MSE {median}, MSE90 {most}"


def main(images: str, px: str = "64", per_class: str | None = None) -> None:
    torch.manual_seed(0)
    options = {
        "resolutions": int(px),
        "per_class": per_class and int(per_class),
        "regimes": "standard,adversarial",
        "epochs": EPOCHS,
        "further_epochs": FURTHER_EPOCHS,
        "localize": False,
    }
    ours = {}
    for effort in ("quick", "default"):
        with tempfile.TemporaryDirectory() as out:
            run, ours[effort] = timed(partial(advdim.run_study, images, out=out, effort=effort, **options))
    found, theirs = timed(lambda: plain_study(Path(images), run.tables["split"], int(px)))
    for effort, seconds in ours.items():
        print(f"{effort} effort {seconds:.0f} s, plain {theirs:.0f} s: {theirs / seconds:.1f} times faster")
    for (regime, rows), (model, x, y, mse) in zip(
        run.samples.groupby("regime", sort=False), found, strict=True
    ):
        print(f"{regime}\n  advdim's network: {described(torch.tensor(rows['mse'].tolist()))}")
        print(f"  the plain network: {described(advdim.attack(model, x, y).mse)}")
        print(f"  the plain network, as plain PGD sees it: {described(mse)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
