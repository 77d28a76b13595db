"""What `advdim.load_images` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from advdim.data.class_names import match_classes
from advdim.data.collection import Collection, Photo


@dataclass(frozen=True, repr=False)
class Images:
    images: Tensor  # (N, C, H, W) in [0,1]
    labels: Tensor | None  # (N,) indices into `classes`; None for unlabelled photos
    classes: list[str]
    files: list[str]
    splits: list[str | None]  # as the source gives them
    skipped: dict[str, str]  # why each unreadable file was left out
    preprocessing: str = ""  # in words
    indexed: bool = False  # `classes` are a model's outputs, and not merely the source's labels

    def labels_for(self, classes: Sequence[str]) -> Tensor | None:
        """The labels as the outputs of a model with these `classes`."""
        if self.labels is None or self.indexed:
            return self.labels
        names = [self.classes[label] for label in self.labels.tolist()]
        present = Collection([Photo(name, Path(), name) for name in set(names)], order=self.classes)
        outputs = match_classes(present, len(classes), classes).outputs
        return torch.tensor([outputs[name] for name in names])

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        height, width = self.images.shape[2:]
        size = f"{height}" if height == width else f"{height}x{width}"
        return f"{len(self)} images of {size} px, {len(self.classes)} classes, {len(self.skipped)} left out"
