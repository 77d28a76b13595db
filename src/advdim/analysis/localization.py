"""`advdim.localize`: how small a set holds a class. Its volume is exp(-rate * n)."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from advdim import devices
from advdim.analysis import volumes
from advdim.analysis.volumes import Box, Ellipsoid
from advdim.attacks.inputs import checked_images, pixels_and_labels
from advdim.data import augmentation
from advdim.errors import InputError, choose

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

METHODS = ("conformal", "pca-box")
HELD_OUT_SHARE, HELD_OUT_SAMPLES = 0.1, 2000
Read = Callable[[np.ndarray], Any]  # row numbers to images


@dataclass(frozen=True, repr=False)
class Localization:
    """A set that holds most of a class. `coverage` and `noise_rate` may take another fit when first read."""

    method: str
    samples: int
    region: Box | Ellipsoid
    _coverage: Callable[[], float] = field(compare=False)
    _noise: Callable[[], float] = field(compare=False)

    @property
    def dimension(self) -> int:
        return len(self.region.center)

    @property
    def log_volume(self) -> float:
        return self.region.log_volume

    @property
    def rate(self) -> float:
        """Lambda. It is negative if the set is larger than the cube."""
        return -self.log_volume / self.dimension

    @property
    def samples_per_dimension(self) -> float:
        return self.samples / self.dimension

    @cached_property
    def coverage(self) -> float:
        """The share of new images that the set holds: assured for the ellipsoid, and measured for the box."""
        return self._coverage()

    @cached_property
    def noise_rate(self) -> float:
        """The same estimate on as many uniform samples of the cube, whose true rate is 0."""
        return self._noise()

    def contains(self, images: Any) -> Tensor:
        return self.region.contains(_as_samples(images))

    def to_frame(self) -> "pd.DataFrame":
        """One row. It computes `coverage` and `noise_rate`."""
        import pandas as pd

        names = ("method", "samples", "dimension", "log_volume", "rate", "coverage", "noise_rate")
        return pd.DataFrame([{name: getattr(self, name) for name in names}])

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """The set's width along each of its axes, the widest first."""
        from advdim.plots.widths import widths_figure

        region = self.region
        widths = (
            region.high - region.low if isinstance(region, Box) else 2 * region.radius * region.deviations
        )
        return widths_figure(widths.cpu().numpy(), ax)

    def __repr__(self) -> str:
        return (
            f"lambda = {self.rate:.4f} ({self.method}, {self.samples:,} images in {self.dimension:,} "
            "dimensions)"
        )


def _batches(read: Read, rows: np.ndarray, dimension: int) -> Iterator[Tensor]:
    size = max(1, min(volumes.ROWS, 2**24 // dimension))
    for start in range(0, len(rows), size):
        yield torch.as_tensor(read(rows[start : start + size]))


def _uniform(count: int, shape: tuple[int, ...], seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return _batches(
        lambda rows: torch.rand(len(rows), *shape, generator=generator), np.arange(count), math.prod(shape)
    )


def _held(region: Box, batches: Iterable[Tensor]) -> float:
    return float(torch.cat([region.contains(batch) for batch in batches]).double().mean())


def uniform_box_rate(samples: int, dimension: int, device: torch.device, seed: int) -> float:
    return (
        -volumes.fit_box(lambda: _uniform(samples, (dimension,), seed), samples, dimension, device).log_volume
        / dimension
    )


def conformal(read: Read, rows: np.ndarray, coverage: float, seed: int) -> Localization:
    """`rows` must be distinct photos."""
    shape = tuple(read(rows[:1]).shape[1:])
    n, cut = math.prod(shape), volumes.calibration_size(len(rows), coverage)
    rows = np.random.default_rng(seed).permutation(rows)
    region = volumes.fit_ellipsoid(
        _batches(read, rows[cut:], n), _batches(read, rows[:cut], n), coverage, seed
    )

    def noise() -> float:
        parts = _uniform(len(rows) - cut, shape, seed + 1), _uniform(cut, shape, seed + 2)
        return -volumes.fit_ellipsoid(*parts, coverage, seed).log_volume / n

    return Localization("conformal", len(rows), region, lambda: region.coverage, noise)


def held_out_split(rows: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The originals to fit on, and those kept for the coverage."""
    rows, cut = np.random.default_rng(seed).permutation(rows), max(1, int(HELD_OUT_SHARE * len(rows)))
    return rows[cut:], rows[:cut]


def check_originals(originals: int, samples: int, dimension: int, what: str) -> None:
    if samples <= dimension:
        raise InputError(
            f"The PCA box in {dimension:,} dimensions needs at least {dimension + 1:,} samples, got "
            f"{samples:,}."
        )
    if (originals - max(1, int(HELD_OUT_SHARE * originals))) * augmentation.VARIANTS <= dimension:
        least = math.ceil((dimension // augmentation.VARIANTS + 1) / (1 - HELD_OUT_SHARE)) + 1
        raise InputError(
            f"{what} has {originals} photos, too few to span {dimension:,} dimensions even with all "
            f"{augmentation.VARIANTS} variants of each. It takes at least {least}."
        )


def augmented_box(
    read: Read, pairs: np.ndarray, held_out: np.ndarray, device: torch.device, seed: int
) -> Localization:
    """The box around the given (original, variant) `pairs`. Its coverage is taken on `held_out` originals."""
    n = read(pairs[:1, 0])[0].size
    volumes.check_memory(n, device)
    with tempfile.TemporaryFile() as spool:  # the fit reads its samples twice, and they stay out of memory
        for batch in augmentation.augmented(read, pairs):
            spool.write(batch.contiguous().numpy().data)

        def stream() -> Iterator[Tensor]:
            spool.seek(0)
            while content := spool.read(volumes.ROWS * n):
                yield torch.frombuffer(bytearray(content), dtype=torch.uint8).view(-1, n)

        region = volumes.fit_box(stream, len(pairs), n, device)

    def coverage() -> float:
        rng = np.random.default_rng(seed)
        trials = np.stack([rng.choice(source, HELD_OUT_SAMPLES) for source in (held_out, pairs[:, 1])], 1)
        return _held(region, augmentation.augmented(read, np.unique(trials, axis=0)))

    return Localization(
        "pca-box", len(pairs), region, coverage, lambda: uniform_box_rate(len(pairs), n, device, seed)
    )


def _as_samples(images: Any) -> Tensor:
    """Images that lie on the 8-bit grid come back as uint8."""
    samples, _ = pixels_and_labels(images)
    checked_images(samples[:, None, None] if samples.ndim == 2 else samples, box=False)
    if samples.dtype == torch.uint8 or not len(samples):
        return samples
    levels = torch.empty(samples.shape, dtype=torch.uint8)
    for part, out in zip(samples.split(256), levels.split(256), strict=True):
        out.copy_((part * 255).round().clamp(0, 255))
        if (part * 255 - out.to(part.device)).abs().max() > 1e-3:
            return samples if samples.dtype == torch.float64 else samples.float()
    return levels


def localize(
    images: Any,
    method: str = "conformal",
    *,
    coverage: float = 0.95,
    augment: int | None = None,
    device: str | None = None,
    seed: int = 0,
) -> Localization:
    """Estimate the localization rate of one class.

    Args:
        images: (N, C, H, W) or (N, n), in [0,1] or uint8; or a Dataset, a DataLoader and the like.
        method: "conformal", an ellipsoid that holds a share `coverage` of new images; or "pca-box", the
            dimensionality paper's biased estimator, which needs more images than dimensions.
        augment: For the box, first grow the images to this many by the paper's augmentation. A tenth of
            the originals is kept out, to measure the coverage.
    """
    samples, where = _as_samples(images), devices.resolve(device)
    if not len(samples) or not 0 < coverage < 1:
        raise InputError("Expected at least one image, and a coverage between 0 and 1.")
    rows, n = np.arange(len(samples)), samples[0].numel()
    if choose("method", method, METHODS) == "conformal":
        if augment:
            raise InputError("The conformal method needs independent images. augment goes with 'pca-box'.")
        return conformal(samples.__getitem__, rows, coverage, seed)

    fitting, held_out = held_out_split(rows, seed)
    if augment:
        if samples.dtype != torch.uint8 or samples.ndim != 4 or samples.shape[2] != samples.shape[3]:
            raise InputError("Augmentation needs square 8-bit images.")
        check_originals(len(rows), augment, n, "The class")
        return augmented_box(
            samples.cpu().numpy().__getitem__, augmentation.quota(fitting, augment), held_out, where, seed
        )

    def measured() -> float:
        if len(fitting) <= n:
            return math.nan
        smaller = volumes.fit_box(lambda: _batches(samples.__getitem__, fitting, n), len(fitting), n, where)
        return _held(smaller, _batches(samples.__getitem__, held_out, n))

    region = volumes.fit_box(lambda: [samples], len(samples), n, where)
    return Localization(
        "pca-box", len(samples), region, measured, lambda: uniform_box_rate(len(samples), n, where, seed)
    )
