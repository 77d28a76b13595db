"""From settings and a list of images to a `Target`: its sample, its model, its sizes and its classes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from advdim import devices, storage
from advdim.data.class_names import BY_WORDNET, imagenet, match_classes, output_names
from advdim.data.collection import UNLABELLED_SPLIT, Collection, Photo, sample
from advdim.data.decoding import inspected
from advdim.data.preprocessing import Preprocessing, Size, checked_size, usual_size
from advdim.data.spooling import listed
from advdim.errors import InputError
from advdim.jobs.job import Lazy
from advdim.models.adapters import as_classifier
from advdim.models.checkpoint import needs_code
from advdim.models.contract import Classifier, Model, in_float32
from advdim.models.loading import load_function, load_model, normalized
from advdim.models.predicting import takes_gray
from advdim.runs.checkpoints import SUFFIX, regime_in_name, study_fit, with_study_split
from advdim.settings.common import OfModel
from advdim.workflows.measure.settings import MeasureSettings
from advdim.workflows.target import sanity
from advdim.workflows.target.reuse import source_key
from advdim.workflows.target.target import Target, first_readable

logger = logging.getLogger(__name__)


@contextmanager
def prepared(
    settings: OfModel,
    model: Model | None,
    images: Any,
    labels: Any,
    transform: Callable[..., Any] | None,
    *,
    spare: int,
) -> Iterator[Target]:
    """`spare` asks for that many other photos; without enough, up to half of all are set aside."""
    limit = settings.limit and settings.limit + spare
    with listed(
        images, labels, label_column=settings.label_column, limit=limit, seed=settings.seed
    ) as everything:
        target = _target(settings, model, everything, transform, spare)
        if target.mapping and not settings.allow_chance:
            sanity.refuse_chance(target)
        elif isinstance(settings, MeasureSettings) and settings.gated and not settings.allow_chance:
            sanity.refuse_one_class(target)
        yield target


def _target(
    settings: OfModel,
    model: Model | None,
    everything: Collection,
    transform: Callable[..., Any] | None,
    spare: int,
) -> Target:
    device, given_names = devices.resolve(settings.device), _given_names(settings.classes)
    file = str(settings.weights) if needs_code(settings.weights) else settings.model
    checkpoint = Path(file).expanduser() if model is None and file.endswith(SUFFIX) else None
    studied = with_study_split(everything, checkpoint) if checkpoint else None
    everything = studied or everything
    split = _split(settings, everything, studied=bool(studied))
    collection, photos, others, count = _sample(settings, everything, split, spare)

    loaded = Lazy(lambda: _load(settings, model, given_names, device))
    function = Lazy(lambda: transform or (load_function(settings.transform) if settings.transform else None))
    classifier = loaded.value
    sizes = _sizes(settings, classifier, photos, function.value)
    # What a source with splits left out may belong to any of them.
    splits = any(photo.split for photo in everything.photos)
    entries = len(everything.photos) + len(everything.skipped)
    target = Target(
        settings,
        loaded,
        device,
        collection,
        photos,
        others,
        split,
        sizes,
        channels=1 if takes_gray(classifier, sizes[max(sizes)]) else 3,
        fit=settings.fit or (study_fit(checkpoint) if checkpoint else None),
        transform=function,
        source=source_key(settings.model) if model is None and not settings.transform else None,
        regime=(classifier.regime or regime_in_name(checkpoint) or "standard") if checkpoint else None,
        sampled=count,
        listed_share=1.0 if splits else len(everything.photos) / entries,
    )
    logger.info(
        "%d photos of the split %s, at %s px, on %s", len(photos), split or "all", target.resolutions, device
    )
    return _with_classes(target, everything, given_names or classifier.classes)


def _split(settings: OfModel, everything: Collection, *, studied: bool) -> str | None:
    splits = {photo.split for photo in everything.photos} - {None}
    if studied and not settings.split and "test" not in splits:
        raise InputError(
            f"The study trained or chose {settings.model} on all of these photos. Give it others, or pass "
            "--split all."
        )
    split = settings.split or next((name for name in ("test", "validation") if name in splits), None)
    if split not in (None, "all", *splits):
        labelled = "labelled " * (UNLABELLED_SPLIT in everything.skipped.values())
        raise InputError(f"{settings.images} has no {labelled}{split} split.")
    return split


def _sample(
    settings: OfModel, everything: Collection, split: str | None, spare: int
) -> tuple[Collection, list[Photo], list[Photo], int]:
    """All inspected photos, those to attack, the spare ones, and how many were meant for attack."""
    inside = [photo for photo in everything.photos if split in (None, "all", photo.split)]
    outside = [photo for photo in everything.photos if split not in (None, "all", photo.split)]
    ordered = sample(inside, None, settings.seed)
    count = min(
        settings.limit or len(ordered), len(ordered) - min(max(0, spare - len(outside)), len(ordered) // 2)
    )
    others = (sample(outside, None, settings.seed) + ordered[count:][::-1])[:spare]
    skipped = {
        name: why for name, why in everything.skipped.items() if why != UNLABELLED_SPLIT or split == "all"
    }
    collection = inspected(replace(everything, photos=ordered[:count] + others, skipped=skipped))
    spared = {photo.name for photo in others}
    photos = [photo for photo in collection.photos if photo.name not in spared]
    if not photos:
        raise InputError(
            f"None of the images can be read. {ordered[0].name}: {collection.skipped[ordered[0].name]}"
        )
    tested = {photo.digest for photo in photos}
    others = [photo for photo in collection.photos if photo.name in spared and photo.digest not in tested]
    return collection, photos, others, count


def _load(
    settings: OfModel, model: Model | None, names: list[str] | None, device: torch.device
) -> Classifier:
    if model is None:
        # A transformer that was fine-tuned at another size must be built for it.
        asked = settings.resolutions or []
        size = (settings.sizes or asked)[0] if settings.weights and len(asked) == 1 else None
        model = load_model(settings.model, weights=settings.weights, resolution=size, classes=names)
    return as_classifier(in_float32(normalized(as_classifier(model), settings.mean, settings.std), device))


def _sizes(
    settings: OfModel, model: Classifier, photos: list[Photo], transform: Callable[..., Any] | None
) -> dict[int, Size]:
    """One number for a size keeps the proportions of the model's own."""
    span = photos[0].span
    if span and span.prepared:
        if transform:
            raise InputError("transform is for photos, and these images are tensors already.")
        own = checked_size(span.shape[1:])
    elif transform:
        own = checked_size(
            first_readable(photos, Preprocessing((1, 1), model.channels, transform=transform))[1].shape[1:]
        )
    else:
        own = checked_size(model.resolution) if model.resolution else usual_size([p.side for p in photos])
    sizes = {
        r: checked_size([round(r * side / min(own)) for side in own])
        for r in settings.resolutions or [min(own)]
    }
    sizes |= {min(size): size for size in settings.sizes or ()}
    if transform and set(sizes.values()) != {own}:
        raise InputError(f"The transform sets the size, {own[0]}x{own[1]} px. Leave out the resolutions.")
    return sizes


def _with_classes(target: Target, everything: Collection, names: list[str] | None) -> Target:
    count = target.attacker(target.resolutions[-1]).diagnosis.classes
    if names and len(names) != count:
        raise InputError(f"{len(names)} class names were given, and the model has {count} outputs.")
    if not everything.classes:
        logger.info("The model has %d outputs, and the photos have no labels", count)
        return replace(target, class_names=names or [str(index) for index in range(count)])
    mapping = sanity.fitting_order(replace(target, mapping=match_classes(everything, count, names)))
    logger.info("The model has %d outputs. Labels are mapped by: %s", count, mapping.rule)
    if not names:
        names = (
            imagenet()[1] if mapping.rule == BY_WORDNET else output_names(mapping, count, everything.order)
        )
    return replace(target, mapping=mapping, class_names=names)


def _given_names(classes: list[str] | None) -> list[str] | None:
    if classes and len(classes) == 1:
        if not Path(classes[0]).is_file():
            raise InputError(
                f"Expected class names separated by commas, or a file of them; got {classes[0]!r}."
            )
        return [line.strip() for line in storage.read_text(Path(classes[0])).splitlines() if line.strip()]
    return classes
