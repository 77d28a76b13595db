"""Subspaces that an attacker may be confined to, as operators with an orthonormal basis.

`shape` is always an image's (C, H, W), and n is its number of values.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import scipy.fft
import torch
from torch import Tensor

from advdim.errors import InputError, choose

DENSE_LIMIT = 2**24  # entries in the largest random basis that is drawn as a matrix by default


class Subspace(ABC):
    """k orthonormal directions among n. Subclasses give the two transforms."""

    def __init__(self, dimension: int, k: int) -> None:
        if not 1 <= k <= dimension:
            raise InputError(f"A subspace needs between 1 and {dimension} dimensions, got {k}.")
        self.dimension, self.k = dimension, k

    @abstractmethod
    def reduce(self, vectors: Tensor) -> Tensor:
        """(N, n) to coefficients, (N, k)."""

    @abstractmethod
    def expand(self, coefficients: Tensor) -> Tensor:
        """(N, k) to (N, n)."""

    def project(self, images: Tensor) -> Tensor:
        return self.expand(self.reduce(images.flatten(1))).view(images.shape)

    def to(self, device: torch.device) -> "Subspace":
        moved = object.__new__(type(self))
        vars(moved).update({k: v.to(device) if isinstance(v, Tensor) else v for k, v in vars(self).items()})
        return moved


class Dense(Subspace):
    def __init__(self, basis: Tensor) -> None:
        super().__init__(*basis.shape)
        self.basis = basis.float()

    def reduce(self, vectors: Tensor) -> Tensor:
        return vectors @ self.basis

    def expand(self, coefficients: Tensor) -> Tensor:
        return coefficients @ self.basis.T


class Groups(Subspace):
    """Values move together in disjoint groups; those of group -1 are fixed.

    The box then bounds each coefficient alone, so every norm and the 8-bit grid stay exact.
    """

    def __init__(self, group: Tensor) -> None:
        super().__init__(len(group), int(group.max()) + 1)
        self.bin = group + 1
        self.weight = self.bin.bincount().clamp_min(1).float().rsqrt()[1:]

    def reduce(self, vectors: Tensor) -> Tensor:
        sums = vectors.new_zeros(len(vectors), self.k + 1).index_add_(1, self.bin, vectors)
        return sums[:, 1:] * self.weight

    def expand(self, coefficients: Tensor) -> Tensor:
        return torch.nn.functional.pad(coefficients * self.weight, (1, 0)).index_select(1, self.bin)

    def tightest(self, room: Tensor) -> Tensor:
        """For each value, the least `room` in its group; 0 where it is fixed."""
        flat = room.flatten(1)
        least = flat.new_full((len(flat), self.k + 1), torch.inf)
        least.scatter_reduce_(1, self.bin.expand_as(flat), flat, "amin")
        least[:, 0] = 0
        return least.index_select(1, self.bin).view(room.shape)


class Separable(Subspace):
    """Products of a vertical and a horizontal basis in each channel; `order` picks among them."""

    def __init__(self, channels: int, rows: Tensor, columns: Tensor, order: Tensor | None = None) -> None:
        self.channels, self.rows, self.columns = channels, rows.float(), columns.float()
        self.full = channels * rows.shape[1] * columns.shape[1]
        self.order = torch.arange(self.full) if order is None else order
        super().__init__(channels * len(rows) * len(columns), len(self.order))

    def reduce(self, vectors: Tensor) -> Tensor:
        planes = vectors.reshape(-1, self.channels, len(self.rows), len(self.columns))
        return (self.rows.T @ (planes @ self.columns)).flatten(1)[:, self.order]

    def expand(self, coefficients: Tensor) -> Tensor:
        full = coefficients.new_zeros(len(coefficients), self.full).index_copy_(1, self.order, coefficients)
        planes = full.view(-1, self.channels, self.rows.shape[1], self.columns.shape[1])
        return (self.rows @ planes @ self.columns.T).flatten(1)


class Scrambled(Subspace):
    """Random signs, then a random choice of k among the real and imaginary parts of a Fourier transform."""

    def __init__(self, dimension: int, k: int, generator: torch.Generator) -> None:
        super().__init__(dimension, k)
        self.signs = torch.randint(2, (dimension,), generator=generator) * 2.0 - 1
        # Part 1, and the last for even n, are the imaginary parts that a real signal lacks.
        parts = torch.randperm(dimension, generator=generator)[:k].sort().values
        self.parts = parts + (parts > 0)
        unpaired = (self.parts == 0) | ((self.parts == dimension) & (dimension % 2 == 0))
        self.weight = torch.where(unpaired, 1.0, math.sqrt(2))

    def reduce(self, vectors: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(vectors * self.signs)
        return torch.view_as_real(spectrum).flatten(1)[:, self.parts] * (self.weight / self.dimension**0.5)

    def expand(self, coefficients: Tensor) -> Tensor:
        parts = coefficients.new_zeros(len(coefficients), 2 * (self.dimension // 2 + 1))
        parts.index_copy_(1, self.parts, coefficients / (self.weight * self.dimension**0.5))
        spectrum = torch.view_as_complex(parts.view(len(parts), -1, 2))
        return torch.fft.irfft(spectrum, self.dimension, norm="forward").mul_(self.signs)


def random(shape: Sequence[int], k: int, *, seed: int = 0, exact: bool | None = None) -> Subspace:
    """A random subspace.

    `exact=True` draws it uniformly as a dense matrix, and alignment obeys the Beta law exactly.
    `exact=False` is a fast transform that obeys it nearly. The default is exact while the matrix is small.
    """
    n, generator = math.prod(shape), torch.Generator().manual_seed(seed)
    if exact is None:
        exact = n * k <= DENSE_LIMIT
    if not exact or not 1 <= k <= n:
        return Scrambled(n, k, generator)
    return Dense(torch.linalg.qr(torch.randn(n, k, generator=generator)).Q)


def mask(allowed: Tensor, shape: Sequence[int]) -> Subspace:
    """The values where `allowed`, (H, W) or (C, H, W), is not zero."""
    allowed = torch.as_tensor(allowed) != 0
    if allowed.shape not in (tuple(shape), tuple(shape[1:])):
        raise InputError(f"Expected a mask of shape {tuple(shape[1:])}, got {tuple(allowed.shape)}.")
    flat = allowed.expand(*shape).flatten()
    return Groups(torch.where(flat, flat.cumsum(0) - 1, -1))


def pixels(shape: Sequence[int], k: int, *, seed: int = 0) -> Subspace:
    """k values at random: whole pixels with all their channels, and part of one more if k asks for it."""
    channels, height, width = shape
    if k > math.prod(shape):
        raise InputError(f"A subspace needs between 1 and {math.prod(shape)} dimensions, got {k}.")
    place = torch.randperm(height * width, generator=torch.Generator().manual_seed(seed))
    return mask(place.view(height, width) * channels + torch.arange(channels).view(-1, 1, 1) < k, shape)


def patch(shape: Sequence[int], side: int, *, top: int | None = None, left: int | None = None) -> Subspace:
    """A square of `side` pixels, in the center unless its corner is given."""
    _, height, width = shape
    top = (height - side) // 2 if top is None else top
    left = (width - side) // 2 if left is None else left
    if not (0 <= top <= height - side and 0 <= left <= width - side):
        raise InputError(f"A patch of {side} px at ({top}, {left}) does not fit in {height}x{width}.")
    allowed = torch.zeros(height, width)
    allowed[top : top + side, left : left + side] = 1
    return mask(allowed, shape)


def cosines(length: int, count: int) -> Tensor:
    """The first `count` vectors of the orthonormal DCT-II, as columns."""
    return torch.from_numpy(scipy.fft.idct(torch.eye(length, count).double().numpy(), norm="ortho", axis=0))


def dct(shape: Sequence[int], k: int) -> Subspace:
    """The k lowest frequencies, in growing squares of the spectrum, channel by channel."""
    channels, height, width = shape
    if not 1 <= k <= math.prod(shape):
        raise InputError(f"A subspace needs between 1 and {math.prod(shape)} dimensions, got {k}.")
    planes = math.ceil(k / channels)
    side = max(math.isqrt(planes - 1) + 1, math.ceil(planes / min(height, width)))
    u, v = torch.arange(min(side, height))[:, None], torch.arange(min(side, width))
    ring = (torch.maximum(u, v) * 2 * side + u + v).expand(channels, -1, -1)
    order = ring.flatten().argsort(stable=True)[:k]
    return Separable(channels, cosines(height, len(u)), cosines(width, len(v)), order)


def upsampled(shape: Sequence[int], resolution: int, *, mode: str = "nearest") -> Subspace:
    """Perturbations drawn at `resolution` and enlarged, by repeating pixels or bilinearly."""
    channels, height, width = shape
    if not 1 <= resolution <= min(height, width):
        raise InputError(f"Cannot upsample from {resolution} px to {height}x{width}.")
    if choose("upsampling mode", mode, ["nearest", "bilinear"]) == "nearest":
        coarse = torch.arange(channels * resolution**2).view(channels, resolution, resolution)
        rows, columns = (
            (torch.arange(length) * 2 + 1) * resolution // (2 * length) for length in (height, width)
        )
        return Groups(coarse[:, rows][:, :, columns].flatten())

    def axis(length: int) -> Tensor:
        eye = torch.eye(resolution, dtype=torch.float64)[None]
        return torch.linalg.qr(torch.nn.functional.interpolate(eye, length, mode="linear")[0].T).Q

    return Separable(channels, axis(height), axis(width))


def eigen(gradients: Tensor, k: int) -> Subspace:
    """The top k eigenvectors of the uncentered matrix of unit `gradients`, (N, C, H, W).

    Take the gradients from other images than those to be tested, or from a surrogate model.
    """
    directions = torch.nn.functional.normalize(gradients.flatten(1).float(), eps=1e-20)
    if k > min(directions.shape):
        raise InputError(f"{k} eigenvectors need at least {k} gradients, got {len(directions)}.")
    return Dense(torch.linalg.svd(directions.T, full_matrices=False).U[:, :k].contiguous())


def basis(columns: Tensor) -> Subspace:
    """The span of an (n, k) matrix of orthonormal columns."""
    columns = torch.as_tensor(columns).detach()
    if columns.ndim != 2 or not 1 <= columns.shape[1] <= columns.shape[0]:
        raise InputError(f"Expected a basis of shape (n, k) with k <= n, got {tuple(columns.shape)}.")
    gram = columns.float().T @ columns.float()
    if not torch.allclose(gram, torch.eye(len(gram), device=gram.device), atol=1e-3):
        raise InputError("The basis must have orthonormal columns: pass torch.linalg.qr(basis).Q.")
    if columns.count_nonzero() == columns.shape[1]:
        return mask((columns != 0).any(1).view(1, 1, -1), (1, 1, len(columns)))
    return Dense(columns)
