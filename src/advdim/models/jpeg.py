"""The JPEG defense: the real codec forward, and a differentiable stand-in backward."""

import numpy as np
import scipy.fft
import torch
from torch import Tensor, nn
from torch.nn import functional

from advdim.data.codec import compressed, through_jpeg
from advdim.errors import InputError

TO_YCC = torch.tensor([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
FLOOR = 0.1  # the stand-in's slope at the center of a quantization bin


class JPEG(nn.Module):
    tables: Tensor
    cosines: Tensor
    to_ycc: Tensor
    to_rgb: Tensor

    def __init__(self, quality: int = 75) -> None:
        super().__init__()
        if not 1 <= quality <= 100:
            raise InputError(f"JPEG quality must be between 1 and 100, got {quality}.")
        self.quality = quality
        tables = compressed(np.zeros((8, 8, 3), np.uint8), quality).quantization  # type: ignore[attr-defined]
        cosines = torch.from_numpy(scipy.fft.dct(np.eye(8), norm="ortho", axis=0)).float()
        buffers = {
            "tables": torch.tensor([tables[0], tables[1]]).float(),
            "cosines": torch.kron(cosines, cosines.contiguous()),
            "to_ycc": TO_YCC.clone(),
            "to_rgb": TO_YCC.inverse(),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def extra_repr(self) -> str:
        return f"quality={self.quality}"

    def forward(self, images: Tensor) -> Tensor:
        levels = (images.detach() * 255).round().clamp(0, 255)
        real = through_jpeg(levels.to(torch.uint8), self.quality) / 255
        if not images.requires_grad:
            return real.contiguous()
        with torch.autocast(images.device.type, enabled=False):
            change = self.stand_in(levels + 255 * (images - images.detach())) / 255
        return real + (change - change.detach())

    def stand_in(self, levels: Tensor) -> Tensor:
        """The codec in floating point. Its rounding is steep near a bin's edge, where a nudge pays off."""
        height, width = levels.shape[-2:]
        padded = functional.pad(levels, (0, -width % 16, 0, -height % 16), mode="replicate") - 128
        if levels.shape[1] == 1:
            return self._quantized(padded, self.tables[0])[..., :height, :width] + 128
        ycc = torch.einsum("ij,njhw->nihw", self.to_ycc, padded)
        luma = self._quantized(ycc[:, :1], self.tables[0])
        chroma = self._quantized(functional.avg_pool2d(ycc[:, 1:], 2), self.tables[1])
        ycc = torch.cat([luma, functional.interpolate(chroma, scale_factor=2, mode="bilinear")], 1)
        return torch.einsum("ij,njhw->nihw", self.to_rgb, ycc)[..., :height, :width] + 128

    def _quantized(self, planes: Tensor, table: Tensor) -> Tensor:
        count, channels, height, width = planes.shape
        tiles = planes.reshape(count, channels, height // 8, 8, width // 8, 8).transpose(3, 4)
        bins = tiles.flatten(4) @ self.cosines.T / table
        nearest = bins.detach().round()
        slope = FLOOR + (1 - FLOOR) * 12 * (bins.detach() - nearest) ** 2  # averages to 1 over a bin
        restored = (nearest + slope * (bins - bins.detach())) * table @ self.cosines
        return restored.view(tiles.shape).transpose(3, 4).reshape(planes.shape)
