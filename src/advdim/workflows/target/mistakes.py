"""Why a model is near chance: the usual mistakes in a setup, each tried on a few photos."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import bdtrc

from advdim.analysis import chance
from advdim.data.class_names import map_classes
from advdim.data.collection import Photo
from advdim.data.decoding import read_all
from advdim.data.preprocessing import Preprocessing
from advdim.errors import InputError
from advdim.models.contract import Classifier, Model
from advdim.models.normalizing import in_bgr, normalized
from advdim.models.predicting import clean_logits

TRIED = 48  # photos for each alternative
LUCK = 1e-3  # the p-value that an alternative must reach: low, since about 20 are tried
MOST_LISTED = 20  # classes in a suggested order
type Statistics = tuple[Sequence[float], Sequence[float]]  # mean, std
NORMALIZATIONS: dict[int, list[Statistics]] = {
    3: [
        ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
        ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),  # CIFAR-10
        ((0.485, 0.458, 0.408), (1 / 255,)),  # Caffe
    ],
    1: [((0.1307,), (0.3081,))],  # MNIST
}
FOR_ANY_CHANNELS: list[Statistics] = [((0.5,), (0.5,)), ((0.0,), (1.0,)), ((0.0,), (1 / 255,))]
SIDES = (32, 64, 128, 224)


@dataclass(frozen=True)
class Setup:
    model: Classifier
    preprocessing: Preprocessing
    photos: Sequence[Photo]
    outputs: dict[str, int]  # of each label
    class_names: Sequence[str]
    device: torch.device


def likely_cause(setup: Setup, labels: list[int], predictions: list[int]) -> str | None:
    """A sentence on the alternative that fits best, if any fits. `predictions` come from `setup` as it is."""
    found = [
        (accuracy, advice)
        for advice, truth, guesses in (*_other_orders(setup, labels, predictions), *_other_inputs(setup))
        if (accuracy := _beyond_luck(truth, guesses, len(setup.class_names)))
    ]
    if not found:
        return None
    accuracy, advice = max(found, key=lambda entry: entry[0])
    return f"The likely cause is {advice}, accuracy is {accuracy:.0%}."


def _beyond_luck(labels: Sequence[int], predictions: Sequence[int], outputs: int) -> float | None:
    if not labels or chance.near_chance(labels, predictions, outputs):
        return None
    hits, level = np.equal(labels, predictions), chance.chance_level(labels, predictions, outputs)
    return float(hits.mean()) if bdtrc(int(hits.sum()) - 1, len(hits), level) < LUCK else None


type Trial = tuple[str, list[int], list[int]]  # the cause and its remedy; labels; predictions


def _other_orders(setup: Setup, labels: list[int], predictions: list[int]) -> Iterator[Trial]:
    outputs, label_of = len(setup.class_names), {index: label for label, index in setup.outputs.items()}
    if min(labels) > 0:
        yield "labels that count from 1: with 1 taken off each", [y - 1 for y in labels], predictions
    if max(labels) < outputs - 1:
        yield "an extra first output: with 1 added to each label", [y + 1 for y in labels], predictions
    try:  # a Dataset numbers its own classes, which may be a few of the model's
        by_name = map_classes(sorted(setup.outputs), outputs, setup.model.classes)[0]
    except InputError:
        by_name = setup.outputs
    if by_name != setup.outputs:
        advice = "class order: with the classes matched to the model's by name, as they are in class folders"
        yield advice, [by_name[label_of[y]] for y in labels], predictions

    # Each photo is judged by what the other photos with its prediction are, so that luck cannot fit.
    votes: dict[int, Counter[int]] = {}
    for label, prediction in zip(labels, predictions, strict=True):
        votes.setdefault(prediction, Counter())[label] += 1
    others = (votes[p] - Counter([y]) for y, p in zip(labels, predictions, strict=True))
    guesses = [max(sorted(vote), key=vote.__getitem__, default=outputs) for vote in others]
    advice = "class order (see --classes): with each output taken for the class that it mostly says"
    if len(label_of) == outputs <= MOST_LISTED:
        from scipy.optimize import linear_sum_assignment  # slow to import, and few runs get this far

        counts = [[votes.get(output, Counter())[y] for y in range(outputs)] for output in range(outputs)]
        order = linear_sum_assignment(counts, maximize=True)[1].tolist()
        advice = f"class order: with --classes {','.join(label_of[y] for y in order)}"
        if _beyond_luck(labels, guesses, outputs):
            guesses = [order[prediction] for prediction in predictions]
    yield advice, labels, guesses


def _other_inputs(setup: Setup) -> Iterator[Trial]:
    model, photos = setup.model, setup.photos[:TRIED]

    def read(preprocessing: Preprocessing) -> tuple[torch.Tensor, list[int]]:
        readable, pixels, _ = read_all(photos, preprocessing, floats=True)
        return torch.from_numpy(pixels), [setup.outputs[photo.label or ""] for photo in readable]

    def trial(advice: str, network: Model, images: torch.Tensor, labels: list[int]) -> Trial:
        try:
            return advice, labels, clean_logits(network, images, setup.device).argmax(1).tolist()
        except Exception:  # a model may refuse another size or range in any way it likes
            return advice, [], []

    images, labels = read(setup.preprocessing)
    if images.shape[1] == 3:  # first, so that it wins a tie
        yield trial("channel order: with --bgr", in_bgr(model), images, labels)
    for mean, std in NORMALIZATIONS.get(images.shape[1], []) + FOR_ANY_CHANNELS:
        options = f"--mean {_typed(mean)} --std {_typed(std)}"
        try:
            other_model = normalized(model, mean, std)
        except InputError:  # it has other channels, or is a graph that takes uint8
            continue
        yield trial(f"normalization: with {options}", other_model, images, labels)
        if images.shape[1] == 3:
            advice = f"normalization and channel order: with {options} --bgr"
            yield trial(advice, in_bgr(other_model), images, labels)
    if images.shape[1] == 1:
        yield trial("polarity: with black and white swapped", model, 1 - images, labels)
    if setup.preprocessing.transform:
        return
    native = sorted(photo.side for photo in photos)[len(photos) // 2]
    for side in sorted({*SIDES, min(native, SIDES[-1])} - {min(setup.preprocessing.size)}):
        other = replace(setup.preprocessing, size=(side, side))
        yield trial(f"the size: with --resolutions {side}", model, *read(other))
    if setup.preprocessing.recipe:
        other = replace(setup.preprocessing, recipe=None, fit="squash")
        yield trial("the crop: with --fit squash", model, *read(other))


def _typed(values: Sequence[float]) -> str:
    return ",".join("1/255" if value == 1 / 255 else f"{value:g}" for value in values)
