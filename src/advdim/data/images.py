"""What `advdim.load_images` returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from advdim.data.class_names import match_classes
from advdim.data.collection import Collection, Photo
from advdim.data.pixels import for_the_eye

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

SHOWN = 12  # images in a plot


@dataclass(frozen=True, repr=False)
class Images:
    """What `load_images` returns. Every function that takes images takes it.

    Attributes:
        images: (N, C, H, W) in [0,1].
        labels: (N,) indices into `classes`, or None for unlabelled photos.
        classes: The names of the classes.
        files: Where each image came from.
        splits: Each image's split, as the source gives it.
        skipped: Why each unreadable file was left out.
        preprocessing: The resize and crop, in words.
    """

    images: Tensor
    labels: Tensor | None
    classes: list[str]
    files: list[str]
    splits: list[str | None]
    skipped: dict[str, str]
    preprocessing: str = ""
    indexed: bool = False  # `classes` are a model's outputs, and not merely the source's labels
    # Where the held-out split was taken unasked, this loads every split, for what trains.
    whole: "Callable[[], Images] | None" = field(default=None, compare=False)

    def for_training(self) -> "Images":
        return self.whole() if self.whole else self

    def labels_for(self, classes: Sequence[str]) -> Tensor | None:
        """The labels as the outputs of a model with these `classes`."""
        if self.labels is None or self.indexed:
            return self.labels
        names = [self.classes[label] for label in self.labels.tolist()]
        present = Collection([Photo(name, Path(), name) for name in set(names)], order=self.classes)
        outputs = match_classes(present, len(classes), classes).outputs
        return torch.tensor([outputs[name] for name in names])

    def to_frame(self) -> "pd.DataFrame":
        """A row for each image: its file, its split and, if it has one, its label and class."""
        import pandas as pd

        table = pd.DataFrame({"file": self.files, "split": self.splits})
        if self.labels is None:
            return table
        labels = self.labels.tolist()
        return table.assign(label=labels, **{"class": [self.classes[label] for label in labels]})

    def plot(self) -> "Figure":
        """Images from all over the set, after resizing and cropping."""
        from advdim.plots.photos import photos_figure

        rows = torch.linspace(0, len(self) - 1, min(SHOWN, len(self))).long().tolist()
        table = self.to_frame().iloc[rows]
        return photos_figure(
            [for_the_eye(x)[0] for x in self.images[rows].cpu().numpy()],
            list(table.get("class", table["file"])),
        )

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        height, width = self.images.shape[2:]
        size = f"{height}" if height == width else f"{height}x{width}"
        return f"{len(self)} images of {size} px, {len(self.classes)} classes, {len(self.skipped)} left out"
