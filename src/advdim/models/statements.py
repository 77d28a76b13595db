"""What a model's file says of its input and its classes, beside the weights. None of it is passed over."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from advdim.errors import InputError
from advdim.limits import check_resolution
from advdim.models.contract import Classifier, Resolution, resolution_of
from advdim.models.normalizing import Statistic, in_bgr, normalized

PREFIXES = ("", "img_", "image_", "input_", "pixel_", "norm_", "normalize_", "data_")
KEYS = {
    "mean": [f"{prefix}mean" for prefix in PREFIXES],
    "std": [f"{prefix}std" for prefix in PREFIXES],
    "resolution": ["img_size", "image_size", "input_size", "imgsz", "resolution"],
    "classes": ["classes", "class_names", "classnames", "names", "class_to_idx", "idx_to_class", "id2label"],
}


@dataclass(frozen=True)
class Statement:
    mean: list[float] | None = None  # of pixels in [0,1]
    std: list[float] | None = None
    resolution: Resolution | None = None
    classes: list[str] | None = None
    bgr: bool = False

    def applied_to(self, model: Classifier, path: Path) -> Classifier:
        if self.mean or self.std:
            model = normalized(model, self.mean, self.std)
        model = in_bgr(model) if self.bgr else model
        model.resolution, model.classes = self.resolution or model.resolution, self.classes or model.classes
        if said := [name for name, value in vars(self).items() if value]:
            model.notes.append(f"These are as {path.name} states them: {', '.join(said)}.")
        return model


def statement_in(
    entries: Mapping[Any, Any], path: Path, **told: Statistic | Resolution | list[str] | None
) -> Statement:
    """From the entries beside some weights, or a graph's metadata. What the user has `told` wins."""
    by_name = {str(key).lower(): value for key, value in entries.items() if value is not None}
    readers = {"mean": _numbers, "std": _numbers, "resolution": _size, "classes": _names}
    found: dict[str, Any] = {}
    for name, keys in KEYS.items():
        if told.get(name) is None and (key := next((key for key in keys if key in by_name), None)):
            try:
                found[name] = readers[name](_literal(by_name[key]))
            except (TypeError, ValueError, IndexError) as error:
                option = "resolutions" if name == "resolution" else name
                raise InputError(
                    f"{path} has an entry {key!r}, which cannot be read. Give its value with --{option}."
                ) from error
    if max(found.get("mean", [0])) > 1 or max(found.get("std", [0])) > 2:  # they are those of 0 to 255
        found |= {name: [value / 255 for value in found[name]] for name in found.keys() & {"mean", "std"}}
    return Statement(**found)


def _literal(value: Any) -> Any:
    """A graph's metadata is all text."""
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(value.strip())
        return value.split(",")
    return value


def _numbers(value: Any) -> list[float]:
    return np.asarray(value, float).flatten().tolist()


def _size(value: Any) -> Resolution:
    """One number, (height, width), or those after the channels or before them."""
    sides = [check_resolution(int(side)) for side in _numbers(value)]
    sides = sides[:2] if len(sides) == 3 and sides[2] < sides[0] else sides[-2:]
    return resolution_of([sides[0], sides[-1]])


def _names(value: Any) -> list[str] | None:
    """A list, or a mapping to or from the outputs. A bare number only counts the classes."""
    if isinstance(value, int):
        return None
    if not isinstance(value, Mapping):
        return [str(name).strip() for name in (value.tolist() if hasattr(value, "tolist") else value)]
    if all(isinstance(index, int) for index in value.values()):
        value = {index: name for name, index in value.items()}
    by_index = {int(index): str(name) for index, name in value.items()}
    return [by_index.get(index, str(index)) for index in range(max(by_index) + 1)]
