"""The demo's synthetic images: a faint shape among strokes, on a cloudy background."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from advdim import storage
from advdim.progress import bar

SIDE = 256
# Corners, and how far every second one is drawn in.
SHAPES = {"disc": (48, 1.0), "square": (4, 1.0), "star": (10, 0.55), "triangle": (3, 1.0)}


def _clouds(rng: np.random.Generator) -> np.ndarray:
    """Noise with the 1/f spectrum of natural images, (SIDE, SIDE, 3)."""
    frequency = np.hypot(np.fft.fftfreq(SIDE)[:, None], np.fft.rfftfreq(SIDE)) + 1 / SIDE
    noise = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((3, SIDE, SIDE), np.float32)) / frequency**1.2)
    return (noise / noise.std()).transpose(1, 2, 0)


def render(shape: str, rng: np.random.Generator) -> Image.Image:
    base = rng.uniform(80, 175, 3)
    image = Image.fromarray((base + 17 * _clouds(rng)).clip(0, 255).astype(np.uint8))
    draw = ImageDraw.Draw(image, "RGBA")

    def color(opacity: int) -> tuple[int, ...]:
        return (*(base + rng.choice([-1, 1], 3) * rng.uniform(40, 80, 3)).astype(int).tolist(), opacity)

    corners, dent = SHAPES[shape]
    radius = rng.uniform(0.17, 0.32) * SIDE
    angles = rng.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
    lengths = radius * np.where(np.arange(corners) % 2, dent, 1.0)
    points = rng.uniform(radius, SIDE - radius, 2) + lengths[:, None] * np.stack(
        [np.cos(angles), np.sin(angles)], 1
    )
    draw.polygon(points.flatten().tolist(), fill=color(int(rng.uniform(120, 240))))
    for _ in range(6):
        draw.line(rng.uniform(0, SIDE, 4).tolist(), fill=color(150), width=int(rng.integers(1, 4)))
    return image


def render_set(folder: Path, per_class: int, seed: int) -> None:
    with bar("Rendering synthetic images", per_class * len(SHAPES)) as advance:
        for label, shape in enumerate(SHAPES):
            for index in range(per_class):
                path = folder / shape / f"{index:03d}.png"
                if not path.exists():
                    with storage.atomic(path) as scratch:
                        render(shape, np.random.default_rng([seed, label, index])).save(
                            scratch, compress_level=1
                        )
                advance(1)
