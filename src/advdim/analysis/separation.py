"""How far each image lies from the other classes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.inputs import checked_classes, checked_images, pixels_and_labels
from advdim.errors import InputError

BLOCK_VALUES = 2**27


def nearest_neighbors(
    read: Callable[[np.ndarray], Any], labels: np.ndarray, queries: np.ndarray, device: torch.device
) -> pd.DataFrame:
    """For each of the rows `queries`, its neighbors among all other rows, in L2.

    `distance` runs to the nearest image of another class, `neighbor`. A nearest-neighbor classifier that
    knows the image is stable within half of it. `stable_radius` is for one that does not know the image:
    by the triangle inequality it stays right within half the gap to the nearest image of the same class.
    """

    def load(rows: np.ndarray) -> Tensor:
        batch = torch.as_tensor(read(rows)).flatten(1).to(device)
        # Centered, so that squared distances are not small differences of large numbers.
        return batch.float().div_(255).sub_(0.5) if batch.dtype == torch.uint8 else batch.float() - 0.5

    size = max(1, min(4096, BLOCK_VALUES // load(queries[:1]).numel()))
    classes, parts = torch.as_tensor(labels, device=device), []
    for first in range(0, len(queries), size):
        own = queries[first : first + size]
        x, index = load(own), torch.as_tensor(own, device=device)
        least = x.new_full((2, len(x)), torch.inf)
        nearest = torch.zeros_like(least, dtype=torch.long)
        for start in range(0, len(labels), size):
            rows = torch.arange(start, min(start + size, len(labels)), device=device)
            others = load(rows.cpu().numpy())
            with devices.true_float32():
                scores = torch.linalg.vector_norm(others, dim=1) ** 2 - 2 * x @ others.T
            alike = classes[index, None] == classes[rows]
            score, place = torch.stack(
                [
                    scores.masked_fill(hidden, torch.inf)
                    for hidden in (alike, ~alike | (index[:, None] == rows))
                ]
            ).min(2)
            nearest, least = rows[place].where(score < least, nearest), least.minimum(score)
        other, same = (
            load(rows.cpu().numpy()).sub_(x).square_().sum(1).sqrt().where(found.isfinite(), torch.inf)
            for rows, found in zip(nearest, least, strict=True)
        )
        columns = {
            "distance": other,
            "neighbor": nearest[0],
            "same_class_distance": same,
            "stable_radius": ((other - same) / 2).clamp_min(0),
        }
        parts.append(pd.DataFrame({name: values.cpu().numpy() for name, values in columns.items()}))
    return pd.concat(parts, ignore_index=True)


def separation(images: Any, labels: Any = None, *, device: str | None = None) -> pd.DataFrame:
    """A row for each image, with its L2 `distance` to the nearest image of another class.

    A Dataset or the like may bring its own labels.
    """
    images, labels = pixels_and_labels(images, labels)
    images = checked_images(images)
    classes = checked_classes("labels", labels, len(images), None).numpy()
    if len(set(classes)) < 2:
        raise InputError("Separation needs images of at least two classes.")
    return nearest_neighbors(images.__getitem__, classes, np.arange(len(images)), devices.resolve(device))
