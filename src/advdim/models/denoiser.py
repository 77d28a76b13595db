"""DnCNN (Zhang et al., 2017): a plain stack of convolutions that predicts the noise."""

import re
from pathlib import Path

from torch import Tensor, nn

from advdim.errors import InputError
from advdim.models.contract import clamped
from advdim.models.weights import load_into, read_weights


class DnCNN(nn.Module):
    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.layers = layers
        self.gray = layers[0].in_channels == 1

    @classmethod
    def untrained(cls, depth: int, width: int) -> "DnCNN":
        layers: list[nn.Module] = [nn.Conv2d(3, width, 3, padding=1), nn.ReLU()]
        for _ in range(depth - 2):
            layers += [nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        last = nn.Conv2d(width, 3, 3, padding=1, bias=False)
        nn.init.zeros_(last.weight)
        return cls(nn.Sequential(*layers, last))

    @classmethod
    def from_state(cls, state: dict[str, Tensor], path: Path) -> "DnCNN":
        """Any numbered stack of convolutions, with or without batch normalization, gray or color."""
        stages: dict[int, dict[str, Tensor]] = {}
        for name, tensor in state.items():
            if not (match := re.search(r"(\d+)\.(\w+)$", name)):
                raise InputError(f"{path} is not a DnCNN: it has no place for {name!r}.")
            stages.setdefault(int(match[1]), {})[match[2]] = tensor
        layers: list[nn.Module] = []
        for _, stage in sorted(stages.items()):
            shape = stage["weight"].shape if "weight" in stage else ()
            layer: nn.Module
            if len(shape) == 4:
                layers += [nn.ReLU()] * bool(layers)
                layer = nn.Conv2d(shape[1], shape[0], shape[2], padding=shape[2] // 2, bias="bias" in stage)
            elif layers and "running_mean" in stage:
                layer = nn.BatchNorm2d(len(stage["running_mean"]))
            else:
                raise InputError(f"{path} is not a DnCNN: it has layers other than convolutions.")
            load_into(layer, stage, path)
            layers.append(layer)
        if layers[0].in_channels not in (1, 3) or layers[0].in_channels != getattr(
            layers[-1], "out_channels", 0
        ):
            raise InputError(f"{path} is not a DnCNN: it does not map an image to an image.")
        return cls(nn.Sequential(*layers)).eval()

    def noise(self, images: Tensor) -> Tensor:
        planes = images.reshape(-1, 1, *images.shape[2:]) if self.gray else images
        return self.layers(planes).reshape(images.shape)

    def forward(self, images: Tensor) -> Tensor:
        return clamped(images - self.noise(images), 0, 1)


def load_denoiser(path: str | Path) -> DnCNN:
    return DnCNN.from_state(read_weights(Path(path)), Path(path))
