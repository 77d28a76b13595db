"""Which of a model's outputs each label means."""

import re
from collections.abc import Sequence
from functools import cache

from advdim.data.collection import folded
from advdim.errors import InputError, suggestion
from advdim.limits import check_classes

WORDNET_ID = re.compile(r"(n\d{8})(?:\D.*)?")


@cache
def imagenet() -> tuple[list[str], list[str]]:
    """The WordNet ids and the names of ImageNet-1k, in the order of a model's outputs."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return list(info.label_names()), list(info.label_descriptions(detailed=False))


def _plain(name: str) -> str:
    return folded(re.sub(r"[_-]", " ", name))


def map_classes(
    labels: Sequence[str], outputs: int | None = None, names: Sequence[str] | None = None
) -> tuple[dict[str, int], str]:
    """The output of each label, and the rule that gave it. `labels` are sorted; `names` are the model's."""
    if names and (mapping := _by_name(labels, names)).keys() == set(labels):
        return mapping, "the model's class names"
    if all(label.isdecimal() for label in labels):
        numbers = {label: int(label) for label in labels}
        if outputs is None or max(numbers.values()) < outputs:
            check_classes(max(numbers.values()))
            return numbers, "labels as output indices"
        if sorted(numbers.values()) == list(range(1, outputs + 1)):
            return {label: number - 1 for label, number in numbers.items()}, "labels counted from 1"
        raise InputError(f"The label {max(numbers.values())} is past the model's {outputs} outputs.")
    ids = [match[1] for label in labels if (match := WORDNET_ID.fullmatch(label.lower()))]
    if len(ids) == len(labels) and outputs in (None, 1000) and set(ids) <= set(imagenet()[0]):
        return dict(zip(labels, map(imagenet()[0].index, ids), strict=True)), "ImageNet-1k WordNet ids"
    if names:
        unknown = next(label for label in labels if label not in mapping)
        raise InputError(
            f"The model has no class named {unknown!r}. {suggestion(unknown, [_plain(n) for n in names])} "
            "Rename the class, or list the model's classes in order with --classes."
        )
    if outputs in (None, len(labels)):
        return {label: index for index, label in enumerate(labels)}, "alphabetical order"
    if outputs == 1000:
        return map_classes(labels, outputs, imagenet()[1])
    raise InputError(
        f"The images have {len(labels)} classes and the model {outputs} outputs, so their order is unknown. "
        "List the model's classes in order with --classes."
    )


def _by_name(labels: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """A name such as "tench, Tinca tinca" answers to the whole and to each part."""
    outputs: dict[str, set[int]] = {}
    for index, name in enumerate(names):
        for alias in {name, *name.split(",")}:
            outputs.setdefault(_plain(alias), set()).add(index)
    mapping = {}
    for label in labels:
        found = sorted(outputs.get(_plain(label), ()))
        if len(found) > 1:
            both = " or ".join(f"{index} ({names[index]})" for index in found)
            raise InputError(f"The class {label!r} could be output {both}. Name it by its index.")
        if found:
            mapping[label] = found[0]
    return mapping
