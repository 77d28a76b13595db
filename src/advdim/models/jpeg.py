"""The JPEG defense.

A pass with no gradient, as every verification is, goes through the real codec. A pass with one repeats
libjpeg's integer arithmetic in tensors, bit for bit, so that a GPU does not wait for the host.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from advdim.data.codec import compressed, through_jpeg
from advdim.errors import InputError

# The fixed-point constants are those of the Independent JPEG Group's codec.
TO_YCC = ((19595, 38470, 7471), (-11059, -21709, 32768), (32768, -27439, -5329))  # in 2^-16
TO_RGB = ((65536, 0, 91881), (65536, -22554, -46802), (65536, 116130, 0))
HALF_COSINES = (  # the left half of the DCT's matrix times the root of 8, in 2^-13
    (8192, 8192, 8192, 8192),
    (11363, 9633, 6437, 2260),
    (10703, 4433, -4433, -10703),
    (9633, -2259, -11362, -6436),
    (8192, -8192, -8192, 8192),
    (6437, -11362, 2261, 9633),
    (4433, -10704, 10704, -4433),
    (2260, -6436, 9633, -11363),
)
FLOOR = 0.1  # the surrogate's slope at the center of a quantization bin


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
        half = torch.tensor(HALF_COSINES)
        buffers = {  # integers, which a change of the model's precision leaves alone
            "tables": torch.tensor([tables[0], tables[1]]).view(2, 8, 8),
            "cosines": torch.cat([half, half.flip(1) * (-1) ** torch.arange(8)[:, None]], 1),
            "to_ycc": torch.tensor(TO_YCC),
            "to_rgb": torch.tensor(TO_RGB),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def extra_repr(self) -> str:
        return f"quality={self.quality}"

    def forward(self, images: Tensor) -> Tensor:
        levels = (images.detach() * 255).round().clamp(0, 255)
        if not torch.is_grad_enabled():
            return (through_jpeg(levels.to(torch.uint8), self.quality) / 255).contiguous()
        return _Surrogate.apply(images, levels, self)

    def round_trip(self, levels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The decoded levels, and how far each coefficient lay from the center of its bin."""
        height, width = levels.shape[2:]
        planes = levels.to(torch.float64, memory_format=torch.contiguous_format) - 128
        if levels.shape[1] == 1:
            gray, offsets = self._quantized(planes, 0)
            return gray + 128, [offsets]
        ycc = _mixed(_exact(self.to_ycc, planes) / 2**16, planes)
        luma, luma_offsets = self._quantized(ycc[:, :1].add_(0.5).floor_(), 0)
        chroma = functional.pad(
            ycc[:, 1:].add_(0.5 - 2**-16).floor_(), (0, -width % 16, 0, height % 2), "replicate"
        )
        chroma = functional.avg_pool2d(chroma, 2)
        # Both ways, the codec rounds ties up in every other column.
        odd = torch.arange(max(width, chroma.shape[3]), device=levels.device) % 2
        chroma, chroma_offsets = self._quantized(chroma.add_((1 + odd[: chroma.shape[3]]) / 4).floor_(), 1)
        smooth = "bilinear" if width > 4 else "nearest"
        chroma = functional.interpolate(chroma[..., : (width + 1) // 2], scale_factor=2, mode=smooth)
        chroma = chroma[..., :height, :width].add_((8 - odd[:width]) / 16).floor_()
        rgb = _mixed(_exact(self.to_rgb, planes) / 2**16, torch.cat([luma, chroma], 1))
        return rgb.add_(128.5).floor_().clamp_(0, 255), [luma_offsets, chroma_offsets]

    def _quantized(self, planes: Tensor, table: int) -> tuple[Tensor, Tensor]:
        height, width = planes.shape[2:]
        padded, cosines = (
            functional.pad(planes, (0, -width % 8, 0, -height % 8), "replicate"),
            _exact(self.cosines, planes),
        )
        values = _across(cosines / 2**11, padded).add_(0.5).floor_()
        values = _down(cosines / 2**15, values).add_(0.5).floor_()
        steps = _exact(self.tables[table], planes).repeat(padded.shape[2] // 8, padded.shape[3] // 8)
        bins = values.div_(8 * steps)
        nearest = (bins * (1 + 1e-12)).round_()  # ties go away from zero
        values = _down(cosines.T / 2**11, nearest * steps).add_(0.5).floor_()
        values = _across(cosines.T / 2**18, values).add_(0.5).floor_()
        return values.clamp_(-128, 127)[..., :height, :width], bins.sub_(nearest).float()

    def pulled_back(self, gradient: Tensor, offsets: list[Tensor]) -> Tensor:
        """The gradient through a codec whose rounding is steep near a bin's edge, where a nudge pays off."""
        cosines = self.cosines / (2**13 * 8**0.5)

        def through_bins(planes: Tensor, offset: Tensor) -> Tensor:
            height, width = planes.shape[2:]
            padded = functional.pad(planes, (0, offset.shape[3] - width, 0, offset.shape[2] - height))
            slope = FLOOR + (1 - FLOOR) * 12 * offset**2  # averages to 1 over a bin
            values = _down(cosines, _across(cosines, padded)) * slope
            return _down(cosines.T, _across(cosines.T, values))[..., :height, :width]

        if gradient.shape[1] == 1:
            return through_bins(gradient, offsets[0])
        height, width = gradient.shape[2:]
        ycc = _mixed(self.to_rgb.T / 2**16, gradient)
        half = ((height + 1) // 2, (width + 1) // 2)
        chroma = through_bins(
            functional.interpolate(ycc[:, 1:], half, mode="bilinear", antialias=True), offsets[1]
        )
        chroma = functional.interpolate(chroma, scale_factor=2)[..., :height, :width]
        return _mixed(self.to_ycc.T / 2**16, torch.cat([through_bins(ycc[:, :1], offsets[0]), chroma], 1))


class _Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, levels: Tensor, codec: JPEG) -> Tensor:
        # The codec's sums need float64, which Apple's GPUs lack.
        decoded, offsets = codec.round_trip(levels.cpu() if levels.device.type == "mps" else levels)
        context.codec, context.offsets = codec, [offset.to(levels.device) for offset in offsets]
        return decoded.float().to(levels.device) / 255

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.codec.pulled_back(gradient.contiguous(), context.offsets), None, None


def _exact(constants: Tensor, planes: Tensor) -> Tensor:
    return constants.to(planes.device).double()


def _mixed(matrix: Tensor, planes: Tensor) -> Tensor:
    """A change of color space. Matrix kernels are slow at this shape."""
    columns = matrix.T[..., None, None]
    return (
        (planes[:, :1] * columns[0]).addcmul_(planes[:, 1:2], columns[1]).addcmul_(planes[:, 2:], columns[2])
    )


def _across(matrix: Tensor, planes: Tensor) -> Tensor:
    """`matrix` applied to each row of each 8x8 block."""
    return (planes.reshape(-1, 8) @ matrix.T).view(planes.shape)


def _down(matrix: Tensor, planes: Tensor) -> Tensor:
    strips = planes.reshape(-1, 8, planes.shape[3])
    return torch.bmm(matrix.expand(len(strips), 8, 8), strips).view(planes.shape)
