"""The models of one `measure`: a name for each, and the options that are its own."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from advdim import storage
from advdim.errors import InputError
from advdim.workflows.arguments import name_of_model

OWN = ("weights", "mean", "std", "classes", "transform", "fit")  # may be a dict, by a model's name or place


def by_name(given: Any, options: dict[str, Any]) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Each model with its options. `given` is one model, a list of them, or a dict from names to them."""
    several = isinstance(given, Mapping | list | tuple)
    models = list(given.values() if isinstance(given, Mapping) else given) if several else [given]
    if not models:
        raise InputError("Expected at least one model.")
    names = [str(name) for name in given] if isinstance(given, Mapping) else list(map(name_of_model, models))
    if len(models) > 1 and options.get("weights") and not isinstance(options["weights"], Mapping):
        raise InputError(
            f"There are {len(models)} models, and weights for one. Give --weights once for each model, "
            'in order, with "" for a model that needs none.'
        )
    own = [dict(options) for _ in models]
    for key in OWN:
        if isinstance(options.get(key), Mapping):
            for one, value in zip(own, _spread(key, options[key], names), strict=True):
                one[key] = value
    counts = Counter(names)
    pattern = "{weights}" if len(counts) == 1 else "{name} ({weights})"
    names = [
        pattern.format(name=name, weights=one["weights"]) if counts[name] > 1 and one.get("weights") else name
        for name, one in zip(names, own, strict=True)
    ]
    counts = Counter(names)
    names = [f"{name} #{place}" if counts[name] > 1 else name for place, name in enumerate(names, 1)]
    if len(set(names)) < len(names) or not all(name.strip() for name in names):
        raise InputError(f"Each model needs a name of its own, got {names}.")
    return dict(zip(names, zip(models, own, strict=True), strict=True))


def _spread(key: str, values: Mapping[Any, Any], names: list[str]) -> list[Any]:
    if stray := [name for name in values if name not in names and name not in range(len(names))]:
        raise InputError(f"{key} is given for {stray[0]!r}, and the models are {', '.join(names)}.")
    return [values.get(place, values.get(name)) for place, name in enumerate(names)]


def folder_names(models: Sequence[tuple[Any, Any]], images: str) -> list[str]:
    """What the default run folder is named after, from each model and its weights."""
    (first, weights), *others = ((name_of_model(model), str(weights or "")) for model, weights in models)
    return [first, weights, f"and-{len(others)}-more-{storage.key_of(others)[:6]}" * bool(others), images]
