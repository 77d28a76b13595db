"""Whether a model reads its images at all. One that does not is hard to fool, and of no use."""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import bdtrc, ndtri

LEAST_IMAGES = 10  # on fewer, a good model can look like chance
NEAR_CHANCE = 0.15  # Cohen's kappa: the share of the way from chance to full accuracy
BEYOND_DOUBT = 1e-3  # a p-value that clears a weak model of many classes, whatever its kappa
SIGNIFICANT = float(ndtri(0.95))
ONE_CLASS = 0.95  # a class with more than this share of the predictions leaves too few others to judge


def _shares(labels: ArrayLike, predictions: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Of each class, among the labels and among the predictions."""
    both = np.asarray(labels, int), np.asarray(predictions, int)
    classes = 1 + max(int(values.max()) for values in both)
    true, said = (np.bincount(values, minlength=classes) / len(values) for values in both)
    return true, said


def chance_level(labels: ArrayLike, predictions: ArrayLike, outputs: float = math.inf) -> float:
    """The accuracy of the same predictions, shuffled: a model that always says one class is exactly there.

    Shuffling changes nothing where all photos have one label. There it is a guess among the `outputs`.
    """
    true, said = _shares(labels, predictions)
    return float(true @ said) if true.max() < 1 else 1 / outputs


def near_chance(labels: ArrayLike, predictions: ArrayLike, outputs: float = math.inf) -> bool:
    hits, chance = np.asarray(labels) == np.asarray(predictions), chance_level(labels, predictions, outputs)
    right, count = int(hits.sum()), len(hits)
    if right > max(2, 2 * chance * count) and bdtrc(right - 1, count, chance) < BEYOND_DOUBT:
        return False
    return right / count <= chance + NEAR_CHANCE * (1 - chance)


def at_chance(labels: ArrayLike, predictions: ArrayLike) -> bool:
    """Near chance, or above it by no more than luck gives to shuffled predictions."""
    (true, said), hits = _shares(labels, predictions), np.asarray(labels) == np.asarray(predictions)
    chance = chance_level(labels, predictions)
    variance = max(0.0, chance + chance**2 - float((true * said) @ (true + said))) / len(hits)
    lucky = true.max() < 1 and hits.mean() - chance <= SIGNIFICANT * math.sqrt(variance)
    return bool(lucky) or near_chance(labels, predictions)


def largest_share(classes: ArrayLike) -> float:
    return float(_shares(classes, classes)[0].max())


def favored(rows: pd.DataFrame) -> list[int]:
    """The classes that one network says more often than they occur, by over a standard error.

    Without labels that cannot be known, and the class that it says most is taken for it.
    """
    if rows["label"].isna().any():
        return [int(rows["prediction"].mode()[0])]
    wrong = rows[rows["label"] != rows["prediction"]]
    gained, lost = (wrong[name].astype(int).value_counts() for name in ("prediction", "label"))
    lost = lost.reindex(gained.index, fill_value=0)
    return sorted(gained.index[gained - lost > np.sqrt(gained + lost)].tolist())
