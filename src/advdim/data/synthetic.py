"""The demo's synthetic images: soft dots, and stripes that lie or stand, in any colors and gently warped.

All of a pattern's detail is there at the lowest resolution. A higher one adds dimensions and leaves the task
as it is, so that no gain in accuracy hides what dimension does to robustness.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from advdim import storage
from advdim.progress import bar

SIDE = 64
REPEATS = (2.5, 4.0)  # of the pattern, across the image: a period is at least 4 px of 16
TILT = 0.25  # radians: well short of the angle at which lying stripes would stand
WARP = 0.015  # deviation of the shift, as a share of the side
# Positive where there is ink, at the phases u and v.
PATTERNS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "dots": lambda u, v: np.cos(u) + np.cos(v) - 0.9,
    "lying stripes": lambda u, v: np.sin(v),
    "standing stripes": lambda u, v: np.sin(u),
}


def _clouds(rng: np.random.Generator, count: int, falloff: float) -> np.ndarray:
    """(count, SIDE, SIDE) of unit variance. At a `falloff` near 1, its spectrum is that of natural images."""
    frequency = np.hypot(np.fft.fftfreq(SIDE)[:, None], np.fft.rfftfreq(SIDE)) + 1 / SIDE
    white = np.fft.rfft2(rng.standard_normal((count, SIDE, SIDE), np.float32))
    noise = np.fft.irfft2(white / (frequency**falloff).astype(np.float32))
    return noise / noise.std()


def render(pattern: str, rng: np.random.Generator) -> Image.Image:
    center, angle = rng.uniform(0.3, 0.7, (2, 1, 1)), rng.uniform(-TILT, TILT)
    y, x = np.indices((SIDE, SIDE)) / SIDE - center + WARP * _clouds(rng, 2, 3.0)
    phase = 2 * np.pi * rng.uniform(*REPEATS) * (x + 1j * y) * np.exp(1j * angle)
    ink = np.tanh(PATTERNS[pattern](phase.real, phase.imag))
    ground, contrast = rng.uniform(90, 165, (3, 1, 1)), rng.choice([-1, 1]) * rng.uniform(30, 60, (3, 1, 1))
    pixels = ground + contrast * ink + 10 * _clouds(rng, 3, 2.0)
    return Image.fromarray(pixels.transpose(1, 2, 0).clip(0, 255).astype(np.uint8))


def render_set(folder: Path, per_class: int, seed: int) -> None:
    with bar("Rendering synthetic images", per_class * len(PATTERNS)) as advance:
        for label, pattern in enumerate(PATTERNS):
            for index in range(per_class):
                path = folder / pattern / f"{index:03d}.png"
                if not path.exists():
                    with storage.atomic(path) as scratch:
                        image = render(pattern, np.random.default_rng([seed, label, index]))
                        image.save(scratch, compress_level=1)
                advance(1)
