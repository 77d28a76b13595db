"""Resampling by image, with the same draws for every resolution, network and target."""

import numpy as np
import pandas as pd

from advdim.bounds.quantile import TAIL, Estimate

DRAWS = 1000
LEAST_IMAGES = 20  # with fewer, a bootstrap interval would be far too narrow
BLOCK = 2**22  # weights held at once


class Resampling:
    """Each result has the value on the real sample first, and then one for each draw."""

    def __init__(self, files: pd.Series) -> None:
        self.files = pd.Index(np.sort(files.unique()))
        count, rng = len(self.files), np.random.default_rng(0)
        self.counts = np.ones((1 + min(DRAWS, max(200, 2**27 // max(1, count))), count), np.uint8)
        for draw in self.counts[1:]:
            draw[:] = np.bincount(rng.integers(count, size=count), minlength=count)

    def quantile(
        self, rows: pd.DataFrame, rate: float, column: str = "mse", *, by: str | None = None
    ) -> np.ndarray:
        """With `by`, each value of that column weighs the same: the crossing of the mean of their curves."""
        if not len(rows):
            return np.full(len(self.counts), np.nan)
        rows = rows.sort_values(column)
        values, images = rows[column].to_numpy(float), self.files.get_indexer(rows["file"])
        group = pd.factorize(rows[by])[0] if by else None
        results = []
        for counts in np.array_split(
            self.counts, min(len(self.counts), 1 + len(self.counts) * len(rows) // BLOCK)
        ):
            weights = counts[:, images]
            if group is not None:
                sizes = np.stack([np.bincount(group, weight) for weight in weights])
                weights = weights / sizes.clip(1)[:, group]
            running = weights.cumsum(1, dtype=np.int32 if group is None else float)
            total = running[:, -1:]
            results.append(
                np.where(total[:, 0] > 0, values[(running >= rate * total - 1e-9).argmax(1)], np.nan)
            )
        return _trusted(np.concatenate(results), images)

    def mean(self, rows: pd.DataFrame, values: np.ndarray) -> np.ndarray:
        images = self.files.get_indexer(rows["file"])
        sums, sizes = (np.bincount(images, weights, len(self.files)) for weights in (values, None))
        with np.errstate(invalid="ignore"):
            return _trusted(np.array([draw @ sums / (draw @ sizes) for draw in self.counts]), images)


def _trusted(results: np.ndarray, images: np.ndarray) -> np.ndarray:
    if len(np.unique(images)) < LEAST_IMAGES:
        results[1:] = np.nan
    return results


def estimate(results: np.ndarray) -> Estimate:
    """A draw with no result counts against both ends of the interval."""
    draws = results[1:]
    low = np.quantile(np.where(np.isnan(draws), -np.inf, draws), TAIL, method="lower")
    high = np.quantile(np.where(np.isnan(draws), np.inf, draws), 1 - TAIL, method="higher")
    return Estimate(float(results[0]), float(low), float(high))
