"""Images of one shape as the rows of a file, so that training reads a batch and holds no more."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from advdim.data.pixels import as_levels, as_unit


@dataclass(frozen=True)
class Store:
    path: Path
    shape: tuple[int, ...]  # (C, H, W)
    deep: bool  # its rows are float32 in [0,1], and not uint8

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.shape)) * (4 if self.deep else 1)

    def encoded(self, pixels: np.ndarray) -> bytes:
        """What to write for an image, or for several."""
        return (as_unit(pixels) if self.deep else as_levels(pixels)).tobytes()

    def __getitem__(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        pixels = np.memmap(self.path, np.float32 if self.deep else np.uint8, "r").reshape(-1, *self.shape)
        return np.array(pixels[np.asarray(rows, dtype=int)])
