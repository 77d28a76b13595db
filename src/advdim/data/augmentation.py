"""The augmentation behind the dimensionality paper's localization estimates, in batches.

A variant is a number under `VARIANTS`, in the order in which the paper's augmenter emits them: nine
geometric changes under each of eight filter chains, each first lossless and then as JPEG.

torchvision takes seconds to import and only the PCA box augments, so each change imports it when called.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from advdim.data.codec import through_jpeg

QUALITY = 60
CROPS = {32: (26, 26), 48: (46, 36), 64: (46, 46), 96: (62, 66)}  # width and height
BATCH = 1024
type Change = Callable[[Tensor], Tensor]


def _rotated(images: Tensor, degrees: float) -> Tensor:
    from torchvision.transforms.v2 import functional

    return functional.rotate(images, degrees)


def _equalized(images: Tensor) -> Tensor:
    from torchvision.transforms.v2 import functional

    return functional.equalize(images)


def _cropped(images: Tensor) -> Tensor:
    from torchvision.transforms.v2 import InterpolationMode, functional

    height, width = images.shape[-2:]
    across, down = CROPS.get(width, (max(1, round(0.75 * width)), max(1, round(0.75 * height))))
    return functional.resize(images[..., -down:, :across], [height, width], InterpolationMode.BICUBIC)


def _padded(images: Tensor, by: int) -> Tensor:
    return torch.nn.functional.pad(images, (by,) * 4, mode="replicate")


def median(images: Tensor) -> Tensor:
    """Of each 3x3 window: sort its columns, then take the median of three candidates."""

    def middle(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return a.minimum(b).maximum(a.maximum(b).minimum(c))

    def across(plane: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return plane[..., :-2], plane[..., 1:-1], plane[..., 2:]

    padded = _padded(images, 1)
    a, b, c = padded[..., :-2, :], padded[..., 1:-1, :], padded[..., 2:, :]
    low, mid, high = across(a.minimum(b).minimum(c)), across(middle(a, b, c)), across(a.maximum(b).maximum(c))
    return middle(
        low[0].maximum(low[1]).maximum(low[2]), middle(*mid), high[0].minimum(high[1]).minimum(high[2])
    )


def _filtered(images: Tensor, kernel: Tensor) -> Tensor:
    weight = (kernel / kernel.sum()).expand(images.shape[1], 1, -1, -1)
    smooth = torch.nn.functional.conv2d(
        _padded(images, len(kernel) // 2).float(), weight, groups=images.shape[1]
    )
    return smooth.add_(0.5).clamp_(0, 255).to(torch.uint8)


def blur(images: Tensor) -> Tensor:
    return _filtered(images, torch.nn.functional.pad(torch.zeros(3, 3), (1,) * 4, value=1.0))  # Pillow's BLUR


def sharpen(images: Tensor) -> Tensor:
    kernel = torch.nn.functional.pad(torch.tensor([[32.0]]), (1,) * 4, value=-2.0)  # Pillow's SHARPEN
    return _filtered(images, kernel)


GEOMETRY: tuple[Change, ...] = (
    lambda images: images,
    lambda images: images.flip(-1),
    lambda images: images.flip(-2),
    lambda images: images.rot90(1, (-2, -1)),
    lambda images: images.rot90(2, (-2, -1)),
    lambda images: images.rot90(3, (-2, -1)),
    lambda images: _rotated(images, 5),
    lambda images: _rotated(images, -5),
    _cropped,
)
FILTERS: tuple[tuple[Change, ...], ...] = (
    (),
    (median,),
    (_equalized,),
    (_equalized, median),
    (blur,),
    (median, blur),
    (sharpen,),
    (median, sharpen),
)
VARIANTS = 2 * len(GEOMETRY) * len(FILTERS)


def variant(images: Tensor, number: int) -> Tensor:
    """`images` are square, (N, C, r, r) uint8."""
    chain, geometry = divmod(number // 2, len(GEOMETRY))
    for change in (GEOMETRY[geometry], *FILTERS[chain]):
        images = change(images)
    return through_jpeg(images, QUALITY) if number % 2 else images


def quota(originals: np.ndarray, samples: int) -> np.ndarray:
    """The first `samples` pairs of original and variant, (N, 2); fewer if the variants run out."""
    index = np.arange(min(samples, VARIANTS * len(originals)))
    return np.stack([originals[index % len(originals)], index // len(originals)], 1)


def augmented(read: Callable[[np.ndarray], np.ndarray], pairs: np.ndarray) -> Iterator[Tensor]:
    for number in np.unique(pairs[:, 1]):
        originals = pairs[pairs[:, 1] == number, 0]
        for start in range(0, len(originals), BATCH):
            yield variant(torch.from_numpy(read(originals[start : start + BATCH])), int(number))
