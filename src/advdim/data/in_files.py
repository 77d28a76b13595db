"""The sources whose photos lie in files, and so can be listed without reading any."""

import sys
from pathlib import Path
from typing import Any

from advdim.data.collection import Collection, Photo, with_labels
from advdim.data.depth import with_one_white
from advdim.data.hub import list_dataset
from advdim.data.listing import list_images


def in_files(source: Any, label_column: str | None = None) -> Collection | None:
    """None for a source whose images must be drawn from it one by one."""
    if isinstance(source, str | Path):
        return list_images(source, label_column)
    if _is_hugging_face(source):
        return with_one_white(list_dataset(source, label_column))
    return list_image_folder(source) if is_plain_image_folder(source) else None


def list_image_folder(source: Any) -> Collection:
    photos = [Photo(Path(p).relative_to(source.root).as_posix(), Path(p)) for p, _ in source.samples]
    return with_one_white(with_labels(photos, [label for _, label in source.samples], source.classes))


def _is_hugging_face(source: Any) -> bool:
    """With its images still encoded, and no transform of the user's."""
    datasets = sys.modules.get("datasets")
    if not datasets or not hasattr(datasets, "DatasetDict"):
        return False
    if isinstance(source, datasets.DatasetDict):
        return all(map(_is_hugging_face, source.values()))
    return (
        isinstance(source, datasets.Dataset)
        and source.format["type"] != "custom"
        and "pixel_values" not in source.features
        and any(isinstance(feature, datasets.Image) for feature in source.features.values())
    )


def is_plain_image_folder(source: Any) -> bool:
    """torchvision's, with no transform or loader of the user's. Whoever made one has imported its module."""
    module = sys.modules.get("torchvision.datasets.folder")
    if not module or type(source) is not module.ImageFolder:
        return False
    transformed = source.transform is not None or source.target_transform is not None
    return not transformed and source.loader is module.default_loader
