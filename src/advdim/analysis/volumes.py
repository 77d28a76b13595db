"""Two sets that enclose a class: the paper's PCA box, and a conformal ellipsoid.

Both are fitted from a stream of batches, so memory does not grow with the number of images. A batch is
uint8 or floating point, with one row for each image.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import scipy.fft
import torch
from torch import Tensor

from advdim import devices
from advdim.errors import InputError

Stream = Callable[[], Iterable[Tensor]]
ROWS = 1024  # products of 8-bit values around 128 then sum exactly in float32: 1024 * 128**2 = 2**24
STRIP = 384
LEAST_FITTING = 5
BYTES_PER_ENTRY = 36  # of the n x n matrices: covariance, eigenvectors and the solver's workspace


def check_memory(dimension: int, device: torch.device) -> None:
    need, free = BYTES_PER_ENTRY * dimension**2, devices.free_memory(device)
    if need > free:
        raise InputError(
            f"The PCA box in {dimension:,} dimensions needs {need / 2**30:,.1f} GiB of memory, and "
            f"{free / 2**30:.1f} GiB are free. Use a lower resolution, or the conformal method."
        )


def _values(batch: Tensor, device: torch.device) -> Tensor:
    return batch.to(device) / 255 if batch.dtype == torch.uint8 else batch.to(device)


@dataclass(frozen=True)
class Box:
    center: Tensor
    axes: Tensor  # (n, n), one in each column
    low: Tensor
    high: Tensor

    @property
    def log_volume(self) -> float:
        return float((self.high - self.low).double().log().sum())

    def coordinates(self, batch: Tensor) -> Tensor:
        with devices.true_float32():
            return (_values(batch.flatten(1), self.axes.device).to(self.axes.dtype) - self.center) @ self.axes

    def contains(self, batch: Tensor) -> Tensor:
        coordinates, slack = self.coordinates(batch), 1e-4 * (self.high - self.low)
        return ((coordinates >= self.low - slack) & (coordinates <= self.high + slack)).all(1)


def _blocks(stream: Stream) -> Iterator[Tensor]:
    for batch in stream():
        yield from batch.flatten(1).split(ROWS)


def _moments(
    stream: Stream, dimension: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor, bool]:
    """The mean, the lower triangle of the covariance, and whether the sums were exact."""
    gram = torch.zeros(dimension, dimension, dtype=torch.float64, device=device)
    total, count, shift, unit = gram[0].clone(), 0, None, 1.0
    for block in _blocks(stream):
        unit = 1 / 255 if block.dtype == torch.uint8 else 1.0
        block = block.to(device, dtype)
        if shift is None:
            shift = block.mean(0) if unit == 1 else torch.full_like(block[0], 128)
        block = block - shift
        total, count = total + block.sum(0), count + len(block)
        for start in range(0, dimension, STRIP):  # the matrix is symmetric, so half of it is enough
            gram[start : start + STRIP, : start + STRIP] += (
                block[:, start : start + STRIP].T @ block[:, : start + STRIP]
            )
    assert shift is not None
    mean = total / count
    return (mean + shift) * unit, gram.div_(count).addr_(mean, mean, alpha=-1).mul_(unit**2), unit != 1


def fit_box(stream: Stream, samples: int, dimension: int, device: torch.device) -> Box:
    """Eq. 10-11: the bounding box along all principal axes."""
    if samples <= dimension:
        raise InputError(
            f"The PCA box needs more images than dimensions: at least {dimension + 1:,}, got {samples:,}. "
            "Augment them, lower the resolution, or use the conformal method."
        )
    check_memory(dimension, device)
    with devices.true_float32():
        for dtype in (torch.float32, torch.float64):
            mean, covariance, exact = _moments(stream, dimension, device, dtype)
            variances, axes = torch.linalg.eigh(covariance)
            del covariance
            if exact or variances[0] > 1e-4 * variances.mean():  # float32 sums cannot resolve a flatter axis
                break
    # Under this lies the rounding of the solver, or that of float32 pixels.
    noise = max(1e-13 * float(variances[-1]), 1e-13 * float(mean.square().mean() + variances.mean()))
    if (rank := int((variances > noise).sum())) < dimension:
        raise InputError(
            f"These {samples:,} images span only {rank:,} of {dimension:,} dimensions, so the box has no "
            f"volume. It takes at least {dimension + 1:,} distinct images that vary in every direction."
        )
    dtype = torch.float32 if exact else dtype
    edge = torch.full((dimension,), torch.inf, dtype=dtype, device=device)
    box = Box(mean.to(dtype), axes.to(dtype), edge, -edge)
    del axes
    for block in _blocks(stream):
        coordinates = box.coordinates(block)
        torch.minimum(box.low, coordinates.amin(0), out=box.low)
        torch.maximum(box.high, coordinates.amax(0), out=box.high)
    return box


def spectrum(batch: Tensor, generator: torch.Generator) -> Tensor:
    """Coordinates in a fixed orthonormal basis: the DCT of an image, or a plain vector as it is.

    Discrete data have no volume, so whole levels are first spread over their bins.
    """
    values = batch.cpu()
    if not values.is_floating_point():
        white = torch.iinfo(values.dtype).max
        values = torch.rand(values.shape, generator=generator).sub_(0.5).add_(values.float()).div_(white)
    if values.ndim > 2:
        axes = tuple(range(1, values.ndim))
        values = torch.from_numpy(
            scipy.fft.dctn(values.numpy(), axes=axes, norm="ortho", workers=torch.get_num_threads())
        )
    return values.flatten(1)


@dataclass(frozen=True)
class Ellipsoid:
    center: Tensor
    deviations: Tensor
    radius: float
    coverage: float  # its expected mass, by exchangeability
    generator: torch.Generator

    @property
    def log_volume(self) -> float:
        n = len(self.center)
        ball = n / 2 * math.log(math.pi) - math.lgamma(n / 2 + 1) + n * math.log(self.radius)
        return ball + float(self.deviations.double().log().sum())

    def norms(self, batch: Tensor) -> Tensor:
        return ((spectrum(batch, self.generator) - self.center) / self.deviations).square().sum(1).sqrt()

    def contains(self, batch: Tensor) -> Tensor:
        return self.norms(batch) <= self.radius


def least_samples(coverage: float) -> int:
    return math.ceil(coverage / (1 - coverage) - 1e-9) + LEAST_FITTING


def calibration_size(samples: int, coverage: float) -> int:
    """How many of `samples` images calibrate the ellipsoid; the others fit it."""
    if samples < (least := least_samples(coverage)):
        raise InputError(f"A coverage of {coverage:g} needs at least {least} distinct images, got {samples}.")
    return max(least - LEAST_FITTING, samples // 2)


def fit_ellipsoid(
    fitting: Iterable[Tensor], calibration: Iterable[Tensor], coverage: float, seed: int
) -> Ellipsoid:
    generator, count = torch.Generator().manual_seed(seed), 0
    shift = total = squares = torch.zeros((), dtype=torch.float64)
    for batch in fitting:
        values = spectrum(batch, generator)
        shift = shift if count else values.mean(0)
        values = values - shift
        total, squares, count = (
            total + values.sum(0).double(),
            squares + values.square().sum(0).double(),
            count + len(values),
        )
    center, deviations = (
        shift + total / count,
        ((squares - total**2 / count) / (count - 1)).clamp_min(0).sqrt(),
    )
    if (
        flat := int((deviations <= 1e-6 * (center.square().mean() + deviations.square().mean()).sqrt()).sum())
    ) > 0:
        raise InputError(
            f"These images do not vary along {flat:,} of {len(center):,} directions, so they have no volume."
        )
    center, deviations = center.to(shift.dtype), deviations.to(shift.dtype)
    unit = Ellipsoid(center, deviations, 1.0, coverage, generator)
    norms = torch.cat([unit.norms(batch) for batch in calibration]).sort().values
    rank = math.ceil((len(norms) + 1) * coverage - 1e-9)
    return Ellipsoid(center, deviations, float(norms[rank - 1]), rank / (len(norms) + 1), generator)
