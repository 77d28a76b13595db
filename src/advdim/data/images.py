"""What `advdim.load_images` returns."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, repr=False)
class Images:
    images: Tensor  # (N, C, H, W) in [0,1]
    labels: Tensor | None  # (N,) indices into `classes`; None for unlabelled photos
    classes: list[str]
    files: list[str]
    splits: list[str | None]  # as the source gives them
    skipped: dict[str, str]  # why each unreadable file was left out
    preprocessing: str = ""  # in words
    indexed: bool = False  # `classes` are a model's outputs, and not merely the labels in sorted order

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        height, width = self.images.shape[2:]
        size = f"{height}" if height == width else f"{height}x{width}"
        return f"{len(self)} images of {size} px, {len(self.classes)} classes, {len(self.skipped)} left out"
