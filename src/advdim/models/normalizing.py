"""A model's normalization and channel order, as its file or its user states them."""

import math
from collections.abc import Sequence

import numpy as np

from advdim.errors import InputError
from advdim.models.contract import Classifier, FlipChannels, Levels, Normalize, device_of

NORMALIZED = "Inside the model, pixels in [0,1] are normalized with"
UNNORMALIZED = "The model is given pixels in [0,1], with no normalization added."

type Statistic = float | Sequence[float]


def in_bgr(model: Classifier) -> Classifier:
    """The flip comes last, so that mean and std stay in RGB order."""
    if any(isinstance(layer, FlipChannels) for layer in model.before):
        return model
    result = model.rebuilt([*model.before, FlipChannels()])
    result.notes.append("The network is given its channels in the order blue, green, red.")
    return result


def normalized(model: Classifier, mean: Statistic | None, std: Statistic | None) -> Classifier:
    """The same network with `mean` and `std` in place of its own. Either may be None, to keep its own."""
    before = list(model.before)
    own = next((layer for layer in before if isinstance(layer, Normalize)), None)
    in_levels = any(isinstance(layer, Levels) for layer in before)
    if mean is not None or std is not None:
        if in_levels:
            raise InputError("This model takes uint8 and normalizes inside. Leave out mean and std.")
        place = next(
            (i for i, layer in enumerate(before) if isinstance(layer, Normalize | FlipChannels)), len(before)
        )
        rest, own = before[place + bool(own) :], own or Normalize([0.0], [1.0])
        means = own.mean.flatten().tolist() if mean is None else _per_channel("mean", mean, model.channels)
        stds = own.std.flatten().tolist() if std is None else _per_channel("std", std, model.channels)
        if min(stds) <= 0:
            raise InputError(f"std must be positive, got {std}.")
        if mean is not None and max(means) > 1:
            raise InputError(f"mean and std are those of pixels in [0,1]: divide {mean} and its std by 255.")
        own = Normalize(means, stds).to(device_of(model) or "cpu")
        before[place:] = [own, *rest]
    result = model.rebuilt(before)
    result.notes = [note for note in model.notes if not note.startswith((NORMALIZED, UNNORMALIZED))]
    if own:
        result.notes.append(f"{NORMALIZED} {own.extra_repr()}.")
    else:
        result.notes.append("The model is given pixels as uint8." if in_levels else UNNORMALIZED)
    return result


def _per_channel(name: str, given: Statistic, channels: int) -> list[float]:
    try:
        values = np.asarray(given, float).flatten().tolist()
    except (TypeError, ValueError):
        values = []
    # A model that does not say how many channels it takes passes for one of 3.
    fits = len(values) in (1, channels) or (channels == 3 and len(values) > 3)
    if not fits or not all(map(math.isfinite, values)):
        count = "one number" if channels == 1 else f"one number or {channels}"
        raise InputError(f"Expected {name} to be {count}; got {given!r}.")
    return values
