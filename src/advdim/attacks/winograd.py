"""Frozen 3x3 convolutions by Winograd's method F(4, 3) (Lavin and Gray, 2016).

It takes a quarter of the multiplications. Its two transforms are sparse matrices over pixels, and
`embedding_bag` is PyTorch's fast product of a sparse and a dense matrix.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from advdim.attacks.kernels import Affine, Map, untouched

SIDE, SPAN = 4, 6  # of a tile, without and with its border
POINTS = (0, 1, -1, 2, -2)  # at which a tile is interpolated, besides infinity
NARROWEST = 48  # harmonic mean of the channels in and out; under it, the transforms cost more than they save
MOST_BYTES = 2**30  # of transformed weights


def suits(layer: nn.Module) -> bool:
    return (
        isinstance(layer, nn.Conv2d)
        and untouched(layer, nn.Conv2d)
        and (layer.kernel_size, layer.stride, layer.padding, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and 2 / (1 / layer.in_channels + 1 / layer.out_channels) >= NARROWEST
    )


def transform(model: nn.Module) -> nn.Module:
    """Give this kernel to those layers of a frozen float32 copy that it suits."""
    room, tilings = MOST_BYTES, cache(_Tiling)
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d) and suits(conv):
            room -= 4 * conv.weight.nbytes
            if room >= 0:
                conv.forward = _winograd(conv, tilings)  # type: ignore[method-assign, assignment]
    return model


def _winograd(conv: nn.Conv2d, tilings: Callable[..., "_Tiling"]) -> Map:
    at, taps = _powers(3).to(conv.weight), conv.weight.permute(2, 3, 1, 0)
    weights = (torch.kron(at, at) @ taps.reshape(9, -1)).view(SPAN**2, *taps.shape[2:])

    def forward(images: Tensor) -> Tensor:
        convolve = tilings(*images.shape[2:], images.device).convolve
        return Affine.apply(
            images, partial(convolve, 0, weights, conv.bias), partial(convolve, 1, weights.mT, None)
        )

    return forward


def _powers(degree: int) -> Tensor:
    """Evaluates a polynomial of `degree` coefficients at a tile's points."""
    points = torch.tensor(POINTS, dtype=torch.float64)
    return torch.cat([points[:, None] ** torch.arange(degree), torch.eye(degree)[-1:]])


class _Sparse:
    """One image's sparse matrix, applied to a batch. Each of its `planes` of columns holds all images."""

    def __init__(
        self, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int], planes: int
    ) -> None:
        rows, order = rows.sort(stable=True)
        self.starts = torch.searchsorted(rows, torch.arange(shape[0], device=rows.device)).int()
        self.columns, self.values = columns[order].int(), values[order].float()
        self.width, self.plane = shape[1], shape[1] // planes
        self.tables: tuple[int, Tensor, Tensor, Tensor] | None = None  # for the latest size of batch

    def __matmul__(self, dense: Tensor) -> Tensor:
        count, plane = len(dense) // self.width, self.plane
        if not self.tables or self.tables[0] != count:
            image = torch.arange(count, dtype=torch.int32, device=dense.device)[:, None]
            columns = self.columns + self.columns // plane * (plane * (count - 1)) + image * plane
            starts = self.starts + image * len(self.columns)
            self.tables = count, columns.flatten(), starts.flatten(), self.values.repeat(count)
        _, columns, starts, values = self.tables
        return functional.embedding_bag(columns, dense, starts, mode="sum", per_sample_weights=values)


class _Tiling:
    """The transforms for one size of image, shared by all layers of that size."""

    def __init__(self, height: int, width: int, device: torch.device) -> None:
        tiles, frequencies = math.ceil(height / SIDE) * math.ceil(width / SIDE), SPAN**2
        shape, scales = (tiles * frequencies, height * width), (math.ceil(width / SIDE), SPAN, width)
        self.spread, self.gather = [], []
        # The first matrix reads a tile with its border, and the second writes the tile.
        for matrix, border in ((_powers(SPAN).inverse().T, 1), (_powers(SIDE), 0)):
            down, across = (_along(matrix.to(device), length, border) for length in (height, width))
            tile, frequency, pixel = ((down[i][:, None] * scales[i] + across[i]).flatten() for i in range(3))
            values = torch.outer(down[3], across[3]).flatten()
            self.spread.append(_Sparse(tile * frequencies + frequency, pixel, values, shape, 1))
            self.gather.append(_Sparse(pixel, frequency * tiles + tile, values, shape[::-1], frequencies))

    def convolve(self, way: int, weights: Tensor, bias: Tensor | None, images: Tensor) -> Tensor:
        """`way` is 0 for the convolution, and 1 for its adjoint. `weights` are (frequencies, in, out)."""
        count, channels, height, width = images.shape
        spectra = self.spread[way] @ images.permute(0, 2, 3, 1).reshape(-1, channels).contiguous()
        spectra = torch.bmm(spectra.view(-1, SPAN**2, channels).transpose(0, 1), weights)
        if bias is not None:
            spectra[SPAN + 1] += bias  # the point (1, 1) adds to all pixels of its tile alike
        pixels = self.gather[1 - way] @ spectra.flatten(0, 1)
        return pixels.view(count, height, width, -1).permute(0, 3, 1, 2)


def _along(matrix: Tensor, length: int, border: int) -> tuple[Tensor, ...]:
    """The tile, frequency, pixel and value of each entry of a transform along one axis."""
    tile, frequency, offset = (matrix.abs() > 1e-12).expand(math.ceil(length / SIDE), -1, -1).nonzero().T
    pixel = tile * SIDE + offset - border
    inside = (pixel >= 0) & (pixel < length)
    return tile[inside], frequency[inside], pixel[inside], matrix[frequency, offset][inside]
