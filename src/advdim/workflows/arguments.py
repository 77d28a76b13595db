"""Settings hold only text and numbers. A model, images or a transform given as an object go there by name."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from advdim.errors import InputError
from advdim.settings.common import Common

if TYPE_CHECKING:
    from advdim.data.collection import Collection


def name_of_images(images: Any) -> str:
    return str(images) if isinstance(images, str | Path) else type(images).__name__


def name_of_model(model: Any) -> str:
    return str(model) if isinstance(model, str | Path) else getattr(model, "__name__", type(model).__name__)


def named(
    model: Any, images: Any, options: dict[str, Any]
) -> tuple[Any, Callable[..., Any] | None, dict[str, Any]]:
    """The model and the transform, each None unless it is an object; and options that name all three."""
    options = options | {"images": name_of_images(images)}
    transform = options["transform"] if callable(options.get("transform")) else None
    if transform:
        options["transform"] = name_of_model(transform)
    if isinstance(model, str | Path):
        return None, transform, options | {"model": name_of_model(model)}
    if not callable(model):
        raise InputError(f"Expected a model or its name, got {type(model).__name__}.")
    return model, transform, options | {"model": name_of_model(model)}


def from_memory(images: Any, settings: Common) -> AbstractContextManager["Collection | None"]:
    """None for a path, which a preset may have to list in its own way."""
    if isinstance(images, str | Path):
        return nullcontext()
    from advdim.data.images import Images
    from advdim.data.spooling import listed

    images = images.for_training() if isinstance(images, Images) else images
    return listed(images, label_column=settings.label_column)
