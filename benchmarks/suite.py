"""The robust networks by name, each with images that it classifies correctly."""

import re
import runpy
from pathlib import Path

import numpy as np
import robust
import torch
from attacks import IMAGENET, MOBILENET, ROBUST
from defended import DEFENDED
from torch import Tensor, nn
from workloads import Workload

from advdim import devices


def workload(name: str, data: Path, out: Path, count: int) -> Workload:
    if name.startswith("MobileNet"):
        return Workload.load(MOBILENET, data / IMAGENET, 96, count)
    if name.startswith("ResNet"):
        folder = data / ROBUST
        return Workload.load(
            "timm:resnet18", folder / "test.csv", 128, count, weights=folder / "model.safetensors"
        )
    if name.startswith("CIFAR-10"):
        return correct(*cifar(name.removeprefix("CIFAR-10 "), data), count)
    if name in DEFENDED:
        base, defend = DEFENDED[name]
        work = workload(base, data, out, 2 * count)
        return correct(defend(work.model).eval(), work.images, work.labels, count)
    work = robust.workloads(data, out, count, re.escape(name))[name]
    return correct(work.model, work.images, work.labels, count)


def cifar(name: str, data: Path) -> tuple[nn.Module, Tensor, Tensor]:
    model = runpy.run_path(str(data / "cifar10/networks.py"))["load"](name).requires_grad_(False)
    arrays = np.load(data / "cifar10/test.npz")
    images = torch.from_numpy(arrays["x"]).permute(0, 3, 1, 2).contiguous() / 255
    return model, images, torch.from_numpy(arrays["y"]).long()


def correct(model: nn.Module, images: Tensor, labels: Tensor, count: int) -> Workload:
    device = devices.resolve(None)
    model, images, labels = model.to(device), images.to(device), labels.to(device)
    torch.manual_seed(0)  # for a random network
    right = (model(images).argmax(1) == labels).nonzero()[:count, 0]
    return Workload(model, images[right], labels[right], labels[right], 10, False)
