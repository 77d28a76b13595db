"""Clean predictions before any attack: which order of classes fits, and whether the model works at all."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from statistics import mode

import numpy as np
import torch

from advdim.analysis import chance
from advdim.data.class_names import ClassMapping, settle_order
from advdim.errors import InputError
from advdim.progress import say
from advdim.workflows.target.mistakes import Setup, likely_cause
from advdim.workflows.target.target import Target

# Accuracy is checked before any attack on this many photos, and on more while it looks like chance: a small
# class may be missing from the first ones.
CHECKED, MOST_CHECKED = 48, 480


def _predictions(target: Target, resolution: int) -> Iterator[tuple[list[str], list[int]]]:
    """The labels, if any, and the predictions so far, after each `CHECKED` photos."""
    attacker = target.attacker(resolution)
    labels, predictions = list[str](), list[int]()
    for photos in batched(target.photos[:MOST_CHECKED], CHECKED):
        if (read := target.read(photos, resolution)).photos:
            labels += [photo.label for photo in read.photos if photo.label]
            predictions += attacker.clean_logits(torch.from_numpy(read.pixels)).argmax(1).tolist()
            yield labels, predictions


def fitting_order(target: Target) -> ClassMapping:
    """Orders may differ in two classes of many, so photos of those classes are looked at first."""
    assert target.mapping
    if not (disputed := target.mapping.disputed):
        return target.mapping
    photos = sorted(target.photos, key=lambda photo: photo.label not in disputed)
    labels, predictions = next(_predictions(replace(target, photos=photos), target.resolutions[-1]), ([], []))
    mapping = settle_order(target.mapping, labels, predictions)
    if mapping.note:
        say(mapping.note)
    return mapping


def _always(target: Target, predictions: list[int]) -> str | None:
    """The one class that the model says, if it says hardly any other."""
    uniform = chance.largest_share(predictions) > chance.ONE_CLASS
    return target.class_names[mode(predictions)] if uniform else None


def refuse_chance(target: Target) -> None:
    """A model may well fail at one resolution. Failing at all of them points to a mistake in the setup."""
    outputs, seen = len(target.class_names), {}
    for resolution in reversed(target.resolutions):
        for names, predictions in _predictions(target, resolution):
            labels = [target.outputs[name] for name in names]
            if len(labels) < chance.LEAST_IMAGES or not chance.near_chance(labels, predictions, outputs):
                return
            seen[resolution] = labels, predictions
    if not seen:
        return
    assert target.mapping
    (labels, predictions), preprocessing = seen[max(seen)], target.preprocessing(max(seen))
    setup = Setup(
        target.model, preprocessing, target.photos, target.outputs, target.class_names, target.device
    )
    cause = likely_cause(setup, labels, predictions) or (
        "They do not help. Check the weights, the normalization "
        f"(--mean, --std), the resize (--transform) and the class order (taken from {target.mapping.rule}; "
        "see --classes)."
    )
    always = _always(target, predictions)
    raise InputError(
        f"Accuracy is {np.equal(labels, predictions).mean():.0%}, near chance "
        f"({chance.chance_level(labels, predictions, outputs):.1%})"
        + f": the model says one class, {always!r}, whatever the photo"
        * bool(always)
        + f". The usual normalizations, sizes and class orders were tried. {cause} "
        "Pass --allow-chance to go on."
    )


def refuse_one_class(target: Target) -> None:
    """Before a gate, on photos with no labels: it could not tell such a model from one that has collapsed."""
    always = None
    for resolution in target.resolutions:
        for _, predictions in _predictions(target, resolution):
            if len(predictions) < chance.LEAST_IMAGES or not (always := _always(target, predictions)):
                return
    if always:
        raise InputError(
            f"The model says one class, {always!r}, whatever the photo, so no gate can judge it. Check its "
            "normalization (it must take pixels in [0,1]), or give it photos of several classes."
        )
