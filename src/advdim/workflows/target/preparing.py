"""From settings and a list of images to a `Target`: its sample, its model, its sizes and its classes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from advdim import devices, storage
from advdim.data.class_names import BY_WORDNET, imagenet, match_classes, output_names
from advdim.data.collection import Collection, Photo
from advdim.data.preprocessing import Preprocessing, Size, checked_size, usual_size
from advdim.data.spooling import listed
from advdim.errors import InputError, blaming
from advdim.jobs.job import Lazy
from advdim.models.adapters import as_classifier
from advdim.models.carried import described_in
from advdim.models.checkpoint import needs_code
from advdim.models.contract import Classifier, Model, in_float32
from advdim.models.loading import described_by_user, load_function, load_model
from advdim.models.origin import SUFFIX, TRAINED_SUFFIXES, inside, split_for
from advdim.models.predicting import channels_for
from advdim.settings.common import Gating, OfModel
from advdim.workflows.target import sanity
from advdim.workflows.target.reuse import source_key
from advdim.workflows.target.sampling import Wanted, sampled
from advdim.workflows.target.target import Target, first_readable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """A model as it was given. The model and the transform are None where the settings name them."""

    name: str
    settings: OfModel
    model: Model | None
    transform: Callable[..., Any] | None

    @property
    def checkpoint(self) -> Path | None:
        settings = self.settings
        file = str(settings.weights) if needs_code(settings.weights) else settings.model
        return Path(file).expanduser() if self.model is None and file.endswith(SUFFIX) else None

    @property
    def trained_file(self) -> Path | None:
        """A file beside which a study or `harden` may have recorded the photos that it was trained on."""
        if self.model is not None:
            return self.model.file if isinstance(self.model, Classifier) else None
        file = Path(self.settings.weights or self.settings.model).expanduser()
        return file if file.suffix.lower() in TRAINED_SUFFIXES else None


@contextmanager
def prepared(
    candidates: Sequence[Candidate], images: Any, labels: Any, wanted: Wanted
) -> Iterator[list[Target]]:
    """All on the same photos, which are those that lie in the split of every one."""
    settings, several = candidates[0].settings, len(candidates) > 1
    limit = wanted.limit and wanted.limit + wanted.spare
    with listed(
        images, labels, label_column=settings.label_column, limit=limit, seed=settings.seed
    ) as everything:
        splits = [split_for(everything, wanted.split, one.trained_file) for one in candidates]
        shared = set.intersection(*({photo.name for photo in inside(*pair)} for pair in splits))
        if several and not shared:
            raise InputError("No photo is a test photo of every model. Give others, or pass --split all.")
        targets = []
        for candidate, (collection, split) in zip(candidates, splits, strict=True):
            with blaming(candidate.name if several else ""):
                targets.append(_sane(_target(candidate, collection, replace(wanted, split=split), shared)))
        yield targets


def _sane(target: Target) -> Target:
    settings = target.settings
    if target.mapping and not settings.allow_chance:
        sanity.refuse_chance(target)
    elif isinstance(settings, Gating) and settings.gated and not settings.allow_chance:
        sanity.refuse_one_class(target)
    return target


def _target(candidate: Candidate, everything: Collection, wanted: Wanted, shared: set[str]) -> Target:
    settings, model, transform, split = candidate.settings, candidate.model, candidate.transform, wanted.split
    device, given_names = devices.resolve(settings.device), read_class_names(settings.classes)
    collection, photos, others, count, copies = sampled(everything, wanted, shared, settings.seed)

    loaded = Lazy(lambda: _load(settings, model, given_names, device))
    function = Lazy(lambda: transform or (load_function(settings.transform) if settings.transform else None))
    classifier = loaded.value
    sizes = _sizes(settings, classifier, photos, function.value)
    channels = channels_for(classifier, sizes[max(sizes)], collection.bands)
    # What a source with splits left out may belong to any of them.
    splits = any(photo.split for photo in everything.photos)
    entries = len(everything.photos) + len(everything.skipped)
    target = Target(
        candidate.name,
        settings,
        loaded,
        device,
        collection,
        photos,
        others,
        split,
        sizes,
        channels=channels,
        transform=function,
        source=source_key(settings.model) if model is None and not settings.transform else None,
        regime=described_in(candidate.checkpoint)["regime"] if candidate.checkpoint else None,
        sampled=count,
        copies=copies,
        listed_share=1.0 if splits else len(everything.photos) / entries,
        withheld=len(inside(everything, split)) - len(shared),
    )
    logger.info(
        "%d photos of the split %s, at %s px, on %s", len(photos), split or "all", target.resolutions, device
    )
    return _with_classes(target, everything, given_names or classifier.classes)


def _load(
    settings: OfModel, model: Model | None, names: list[str] | None, device: torch.device
) -> Classifier:
    told: dict[str, Any] = {"mean": settings.mean, "std": settings.std, "bgr": settings.bgr}
    if model is None:
        # A transformer that was fine-tuned at another size must be built for it.
        asked = settings.resolutions or []
        size = (settings.sizes or asked)[0] if settings.weights and len(asked) == 1 else None
        model = load_model(settings.model, weights=settings.weights, resolution=size, classes=names, **told)
    else:
        model = described_by_user(as_classifier(model), resolution=None, classes=None, **told)
    return as_classifier(in_float32(model, device))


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
        first = first_readable(photos, Preprocessing((1, 1), model.channels, transform=transform))
        own = checked_size(first.pixels.shape[2:])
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


def read_class_names(classes: list[str] | None) -> list[str] | None:
    if classes and len(classes) == 1:
        if not Path(classes[0]).is_file():
            raise InputError(
                f"Expected class names separated by commas, or a file of them; got {classes[0]!r}."
            )
        return [line.strip() for line in storage.read_text(Path(classes[0])).splitlines() if line.strip()]
    return classes
