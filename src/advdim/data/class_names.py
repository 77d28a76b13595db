"""Which of a model's outputs each label means."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from scipy.special import bdtrc

from advdim.data.collection import Collection, folded
from advdim.errors import InputError, suggestion
from advdim.limits import check_classes

WORDNET_ID = re.compile(r"(n\d{8})(?:\D.*)?")
BY_NAME, BY_INDEX, BY_WORDNET = (
    "the model's class names",
    "labels as output indices",
    "ImageNet-1k WordNet ids",
)
ALPHABETICAL, OWN_ORDER = "alphabetical order", "the data set's own order"
# How often luck may make a rival order look better. Any way to sort names is as likely as another, while
# numbers and declared orders mostly mean what they say.
LUCK = {ALPHABETICAL: 0.1, BY_INDEX: 0.001, OWN_ORDER: 0.001}


@dataclass(frozen=True)
class ClassMapping:
    outputs: dict[str, int]  # of each label
    rule: str
    rivals: dict[str, dict[str, int]] = field(default_factory=dict)  # what other ways to sort would give
    note: str | None = None  # for the user, where the order was in doubt

    @property
    def disputed(self) -> set[str]:
        rivals = self.rivals.values()
        return {label for label, own in self.outputs.items() if any(rival[label] != own for rival in rivals)}


@cache
def imagenet() -> tuple[list[str], list[str]]:
    """The WordNet ids and the names of ImageNet-1k, in the order of a model's outputs."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return list(info.label_names()), list(info.label_descriptions(detailed=False))


def _plain(name: str) -> str:
    return folded(re.sub(r"[_-]", " ", name))


def match_classes(collection: Collection, outputs: int | None, names: Sequence[str] | None) -> ClassMapping:
    """The output of each label. `names` are the model's."""
    labels, places = (
        sorted(collection.classes),
        {label: place for place, label in enumerate(collection.order)},
    )
    if collection.indexed:
        if outputs is not None and (last := max(places[label] for label in labels)) >= outputs:
            raise InputError(f"The label {last} is past the model's {outputs} outputs.")
        return ClassMapping({label: places[label] for label in labels}, BY_INDEX)
    named = _outputs_by_name(names or ())
    agreed = all(place in named.get(_plain(label), {place}) for label, place in places.items())
    if places and outputs in (None, len(places)) and agreed:
        mapping, rule = {label: places[label] for label in labels}, OWN_ORDER
        if any(_plain(label) in named for label in labels):
            return ClassMapping(mapping, BY_NAME)
    else:
        mapping, rule = map_classes(labels, outputs, names)
    rivals: dict[str, dict[str, int]] = {}
    if rule in LUCK and outputs in (None, len(labels)):
        for name, key in SORTS.items():
            rival = {label: place for place, label in enumerate(sorted(labels, key=key))}
            if rival not in (mapping, *rivals.values()):
                rivals[name] = rival
    return ClassMapping(mapping, rule, rivals)


def _natural(label: str) -> list[str | int]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", label.casefold())]


SORTS: dict[str, Callable[[str], Any]] = {
    "alphabetical order, as in torchvision's ImageFolder": str,
    "alphabetical order, ignoring case": str.casefold,
    "natural order, as in timm": _natural,
}


def settle_order(
    mapping: ClassMapping, labels: Sequence[str], predictions: Sequence[int] | None
) -> ClassMapping:
    """Take the order of classes that fits the model's `predictions` on photos with these `labels`."""
    if not mapping.rivals or (predictions is None and mapping.rule != ALPHABETICAL):
        return mapping
    name, rival = next(iter(mapping.rivals.items()))
    if predictions is None:
        doubt = f"The classes sort in two ways: {_difference(mapping, name, rival)}."
        return replace(mapping, note=f"{doubt} The first is used. Pass model= or classes= to settle it.")

    def hits(outputs: dict[str, int]) -> list[bool]:
        return [outputs[label] == guess for label, guess in zip(labels, predictions, strict=True)]

    name, rival = max(mapping.rivals.items(), key=lambda entry: sum(hits(entry[1])))
    own, other = hits(mapping.outputs), hits(rival)
    wins, losses = (sum(a > b for a, b in zip(*pair, strict=True)) for pair in ((other, own), (own, other)))
    note = (
        f"The classes sort in two ways: {_difference(mapping, name, rival)}. The model is right on "
        f"{sum(own)} and on {sum(other)} of {len(labels)} photos."
    )
    if wins > losses and bdtrc(wins - 1, wins + losses, 0.5) < LUCK[mapping.rule]:
        return ClassMapping(rival, name, note=f"{note} The second is used.")
    return replace(mapping, note=f"{note} The first is used." if mapping.rule == ALPHABETICAL else None)


def _difference(mapping: ClassMapping, name: str, rival: dict[str, int]) -> str:
    label = next(label for label in rival if rival[label] != mapping.outputs[label])
    return f"{label!r} is output {mapping.outputs[label]} with {mapping.rule}, and {rival[label]} with {name}"


def output_names(mapping: ClassMapping, outputs: int | None, order: Sequence[str]) -> list[str]:
    """A name for each output of a model that has none of its own."""
    count = outputs or max(len(order), max(mapping.outputs.values(), default=0) + 1)
    if order and len(order) == count and mapping.rule in (OWN_ORDER, BY_INDEX):
        return list(order)
    names = list(imagenet()[0]) if mapping.rule == BY_WORDNET else [str(index) for index in range(count)]
    for label, index in mapping.outputs.items():
        names[index] = label
    return names


def map_classes(
    labels: Sequence[str], outputs: int | None = None, names: Sequence[str] | None = None
) -> tuple[dict[str, int], str]:
    """The output of each label, and the rule that gave it. `labels` are sorted; `names` are the model's."""
    if names and (mapping := _by_name(labels, names)).keys() == set(labels):
        return mapping, BY_NAME
    if all(label.isdecimal() for label in labels):
        numbers = {label: int(label) for label in labels}
        if outputs is None or max(numbers.values()) < outputs:
            check_classes(max(numbers.values()))
            return numbers, BY_INDEX
        if sorted(numbers.values()) == list(range(1, outputs + 1)):
            return {label: number - 1 for label, number in numbers.items()}, "labels counted from 1"
        raise InputError(f"The label {max(numbers.values())} is past the model's {outputs} outputs.")
    ids = [match[1] for label in labels if (match := WORDNET_ID.fullmatch(label.lower()))]
    if len(ids) == len(labels) and outputs in (None, 1000) and set(ids) <= set(imagenet()[0]):
        return dict(zip(labels, map(imagenet()[0].index, ids), strict=True)), BY_WORDNET
    if names:
        unknown = next(label for label in labels if label not in mapping)
        raise InputError(
            f"The model has no class named {unknown!r}. {suggestion(unknown, [_plain(n) for n in names])} "
            "Rename the class, or list the model's classes in order with --classes."
        )
    if outputs in (None, len(labels)):
        return {label: index for index, label in enumerate(labels)}, ALPHABETICAL
    if outputs == 1000:
        return map_classes(labels, outputs, imagenet()[1])
    raise InputError(
        f"The images have {len(labels)} classes and the model {outputs} outputs, so their order is unknown. "
        "List the model's classes in order with --classes."
    )


def _outputs_by_name(names: Sequence[str]) -> dict[str, set[int]]:
    """A name such as "tench, Tinca tinca" answers to the whole and to each part."""
    outputs: dict[str, set[int]] = {}
    for index, name in enumerate(names):
        for alias in {name, *name.split(",")}:
            outputs.setdefault(_plain(alias), set()).add(index)
    return outputs


def _by_name(labels: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    outputs, mapping = _outputs_by_name(names), {}
    for label in labels:
        found = sorted(outputs.get(_plain(label), ()))
        found = [index for index in found if names[index] == label] or found  # "A" and "a" may be two
        if len(found) > 1:
            both = " or ".join(f"{index} ({names[index]})" for index in found)
            raise InputError(f"The class {label!r} could be output {both}. Name it by its index.")
        if found:
            mapping[label] = found[0]
    return mapping
