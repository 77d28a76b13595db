"""What an exported file says of its model: one JSON document, the same in every format."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from advdim.errors import InputError, first_line, import_extra
from advdim.models.carried import EXPORT_KEY
from advdim.models.contract import Classifier, Preprocess, resolution_of, size_of
from advdim.models.recipes import CropRecipe, OwnRecipe, ProcessorRecipe, TimmRecipe, TorchvisionRecipe

KEY = EXPORT_KEY
FORMAT_VERSION = 1
RECIPES = {
    "crop": CropRecipe,
    "own": OwnRecipe,
    "timm": TimmRecipe,
    "torchvision": TorchvisionRecipe,
    "transformers": ProcessorRecipe,
}
SQUASH = {"kind": "squash", "words": "A bilinear, antialiased resize of the whole photo."}


def description(model: Classifier, **more: Any) -> str:
    assert model.resolution
    about = {
        "format_version": FORMAT_VERSION,
        "classes": model.classes,
        "input_size": [model.channels, *size_of(model.resolution)],
        "resize": _of_recipe(model.recipe),
        "regime": model.regime,
    }
    return json.dumps(about | more, ensure_ascii=False)


def _of_recipe(recipe: Any) -> dict[str, Any]:
    if recipe is None:
        return SQUASH
    kind = next((name for name, known in RECIPES.items() if type(recipe) is known), None)
    if kind is None:
        raise InputError("The model's resize is code of your own, which no file can describe.")
    steps = asdict(replace(recipe, processor=None) if kind == "transformers" else recipe)
    return {"kind": kind, "words": str(recipe)} | steps


def _to_recipe(resize: dict[str, Any]) -> Preprocess | None:
    if resize["kind"] == SQUASH["kind"]:
        return None
    steps: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in resize.items() if k not in SQUASH
    }
    if resize["kind"] == "transformers":
        transformers = import_extra("transformers", "hf")
        processor = getattr(transformers, steps["name"])
        if not issubclass(processor, transformers.BaseImageProcessor):
            raise TypeError(f"{steps['name']} is no image processor.")
        steps["processor"] = processor.from_dict(json.loads(steps["settings"]))
    return RECIPES[resize["kind"]](**steps)


def parsed(text: str, path: Path) -> dict[str, Any]:
    """With the `recipe` and the `resolution` that it describes."""
    try:
        about = json.loads(text)
        if about["format_version"] <= FORMAT_VERSION:
            size = resolution_of(about["input_size"][1:])
            return about | {"recipe": _to_recipe(about["resize"]), "resolution": size}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The description in {path} cannot be read: {first_line(error)}") from error
    raise InputError(f"{path} was exported by a newer advdim. Upgrade to open it.")


def as_described(model: Classifier, about: dict[str, Any]) -> Classifier:
    for name in ("classes", "resolution", "recipe", "regime"):
        setattr(model, name, about.get(name))
    model.channels = about["input_size"][0]
    model.notes.append("Its classes, size and resize are those that were exported with it.")
    return model
