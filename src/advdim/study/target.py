"""A user's own model and photos, made ready for `measure` and `subspace`."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import torch

from advdim import devices, storage
from advdim.analysis import chance
from advdim.attacks.api import chunk_size
from advdim.attacks.attacker import Attacker
from advdim.data.class_names import imagenet, map_classes
from advdim.data.collection import Collection, Photo, conflicts, sample
from advdim.data.decoding import decode_all, inspected
from advdim.data.listing import list_images
from advdim.errors import InputError
from advdim.models.contract import Classifier, Model, in_float32
from advdim.models.defenses import defend
from advdim.models.loading import as_classifier, load_model
from advdim.study.attacking import Subject
from advdim.study.checkpoints import SUFFIX, regime_in_name, with_study_split
from advdim.study.jobs import Lazy
from advdim.study.reuse import fingerprint as fingerprint
from advdim.study.reuse import source_key
from advdim.study.settings import OfModel

logger = logging.getLogger(__name__)
# Accuracy is checked before any attack on this many photos, and on more while it looks like chance: a small
# class may be missing from the first ones.
CHECKED, MOST_CHECKED = 48, 480


@dataclass(frozen=True)
class Target:
    settings: OfModel
    loaded: Lazy[Classifier]
    device: torch.device
    collection: Collection  # inspected
    photos: list[Photo]  # those to attack
    spare: list[Photo]  # others, to fit or tune on
    split: str | None
    resolutions: list[int]
    outputs: dict[str, int]
    mapping_rule: str | None
    class_names: list[str]
    source: str | None  # see reuse.source_key; None also for a model given as an object
    regime: str  # in which a study trained it
    sampled: int  # the photos meant for attack, readable or not
    listed_share: float  # of the source's entries, those that named a photo with its class
    diagnosed: Lazy[dict[tuple[Classifier, int], Attacker]] = field(default_factory=lambda: Lazy(dict))

    @property
    def model(self) -> Classifier:
        return self.loaded.value

    def defended(self, defense: str, **options: Any) -> "Target":
        return replace(self, loaded=Lazy(lambda: defend(self.model, defense, **options)))

    def read(self, photos: Sequence[Photo], resolution: int) -> tuple[np.ndarray, dict[str, str]]:
        pixels, skipped = decode_all(photos, resolution, self.settings.fit)
        if self.model.channels == 1:
            pixels = np.tensordot([0.299, 0.587, 0.114], pixels, (0, 1))[:, None].round().astype(np.uint8)
        return pixels, skipped

    def subject(self, resolution: int, defense: str | None = None) -> Subject:
        network = self.source, fingerprint(self.attacker(resolution))
        regime = "+".join(r for r in (self.regime, defense) if r and r != "standard") or "standard"
        return Subject(
            self.settings.model,
            regime,
            resolution,
            storage.key_of(network, resolution, self.settings.fit, self.device.type),
            lambda: self.model,
            lambda photos: self.read(photos, resolution),
            self.readable(resolution),
            self.outputs,
            self.device,
        )

    def attacker(self, resolution: int) -> Attacker:
        """For the checks that precede the jobs."""
        known, key = self.diagnosed.value, (self.model, resolution)
        if key not in known:
            probe = self.read([self.readable(resolution)], resolution)[0]
            known[key] = Attacker(self.model, torch.from_numpy(probe).to(self.device) / 255, attacks=1)
        return known[key]

    def readable(self, resolution: int) -> Photo:
        reasons: dict[str, str] = {}
        for photo in self.photos:
            reasons |= self.read([photo], resolution)[1]
            if photo.name not in reasons:
                return photo
        raise InputError(
            f"None of the images can be read. {self.photos[0].name}: {reasons[self.photos[0].name]}"
        )

    def describe(self, skipped: dict[str, str]) -> dict[str, Any]:
        """The summary's account of the data."""
        used = [photo for photo in self.photos if photo.name not in skipped]
        return {
            "source": self.settings.images,
            "fingerprint": self.collection.fingerprint,
            "images": len(used),
            "unreadable": self.sampled - len(used),
            "read_share": self.listed_share * len(used) / self.sampled,
            "split": self.split,
            "labelled": bool(self.outputs),
            "classes": self.class_names,
            "class_mapping": self.outputs,
            "mapping_rule": self.mapping_rule,
            "skipped": self.collection.skipped | skipped,
            "conflicts": conflicts(used, [photo.digest for photo in used]),
            "upsampled": {r: sum(photo.side < r for photo in used) for r in self.resolutions},
        }


def prepare(settings: OfModel, model: Model | None, *, spare: int = 0) -> Target:
    """`spare` asks for that many other photos; without enough, up to half of all are set aside."""
    everything, device = list_images(settings.images), devices.resolve(settings.device)
    checkpoint = (
        Path(settings.model).expanduser() if model is None and settings.model.endswith(SUFFIX) else None
    )
    studied = checkpoint and with_study_split(everything, checkpoint)
    everything = studied or everything
    splits = {photo.split for photo in everything.photos} - {None}
    if studied and not settings.split and "test" not in splits:
        raise InputError(
            f"The study trained or chose {settings.model} on all of these photos. Give it others, or pass "
            "--split all."
        )
    split = settings.split or next((name for name in ("test", "validation") if name in splits), None)
    if split not in (None, "all", *splits):
        raise InputError(f"{settings.images} has no {split} split.")
    inside = [photo for photo in everything.photos if split in (None, "all", photo.split)]
    outside = [photo for photo in everything.photos if split not in (None, "all", photo.split)]
    ordered = sample(inside, None, settings.seed)
    count = min(
        settings.limit or len(ordered), len(ordered) - min(max(0, spare - len(outside)), len(ordered) // 2)
    )
    others = (sample(outside, None, settings.seed) + ordered[count:][::-1])[:spare]
    collection = inspected(replace(everything, photos=ordered[:count] + others))
    spared = {photo.name for photo in others}
    photos = [photo for photo in collection.photos if photo.name not in spared]
    if not photos:
        raise InputError(
            f"None of the images can be read. {ordered[0].name}: {collection.skipped[ordered[0].name]}"
        )
    tested = {photo.digest for photo in photos}
    others = [photo for photo in collection.photos if photo.name in spared and photo.digest not in tested]

    def load() -> Classifier:
        given = load_model(settings.model, weights=settings.weights) if model is None else model
        return as_classifier(in_float32(as_classifier(given), device))

    loaded = Lazy(load)
    classifier = loaded.value
    own = classifier.resolution if isinstance(classifier.resolution, int) else None
    native = own or min(224, sorted(photo.side for photo in photos)[len(photos) // 2])
    resolutions = settings.resolutions or [native]
    regime = checkpoint and (classifier.regime or regime_in_name(checkpoint))
    target = Target(
        settings,
        loaded,
        device,
        collection,
        photos,
        others,
        split,
        resolutions,
        outputs={},
        mapping_rule=None,
        class_names=[],
        source=source_key(settings.model) if model is None else None,
        regime=regime or "standard",
        sampled=count,
        # What a source with splits left out may belong to any of them.
        listed_share=1.0 if splits else len(inside) / (len(inside) + len(everything.skipped)),
    )

    classes = target.attacker(resolutions[-1]).diagnosis.classes
    names = _given_names(settings.classes) or classifier.classes
    if names and len(names) != classes:
        raise InputError(f"{len(names)} class names were given, and the model has {classes} outputs.")
    mapping, rule = map_classes(everything.classes, classes, names) if everything.classes else ({}, None)
    shown = list(names or (imagenet()[1] if rule == "ImageNet-1k WordNet ids" else map(str, range(classes))))
    if not names:
        for label, index in mapping.items():
            shown[index] = label
    target = replace(target, outputs=mapping, mapping_rule=rule, class_names=shown)
    logger.info(
        "%d photos of the split %s, at %s px, on %s", len(photos), split or "all", resolutions, device
    )
    logger.info("The model has %d outputs. Labels are mapped by: %s", classes, rule or "none")
    if mapping and not settings.allow_chance:
        _refuse_chance(target)
    return target


def _given_names(classes: list[str] | None) -> list[str] | None:
    if classes and len(classes) == 1:
        if not Path(classes[0]).is_file():
            raise InputError(
                f"Expected class names separated by commas, or a file of them; got {classes[0]!r}."
            )
        return [line.strip() for line in storage.read_text(Path(classes[0])).splitlines() if line.strip()]
    return classes


def _predictions(target: Target, resolution: int) -> Iterator[tuple[list[int], list[int]]]:
    """The labels, if any, and the predictions so far, after each `CHECKED` photos."""
    attacker, size = target.attacker(resolution), chunk_size(3 * resolution**2, target.device)
    labels, predictions = list[int](), list[int]()
    for start in range(0, min(len(target.photos), MOST_CHECKED), CHECKED):
        photos = target.photos[start : start + CHECKED]
        pixels, skipped = target.read(photos, resolution)
        if len(pixels):
            labels += [target.outputs[p.label] for p in photos if p.label and p.name not in skipped]
            for batch in torch.from_numpy(pixels).split(size):
                predictions += attacker.logits(batch.to(target.device) / 255).argmax(1).tolist()
            yield labels, predictions


def _always(target: Target, predictions: list[int]) -> str | None:
    """The one class that the model says, if it says hardly any other."""
    uniform = chance.largest_share(predictions) > chance.ONE_CLASS
    return target.class_names[mode(predictions)] if uniform else None


def _refuse_chance(target: Target) -> None:
    """A model may well fail at one resolution. Failing at all of them points to a mistake in the setup."""
    outputs, labels, predictions = len(target.class_names), list[int](), list[int]()
    for resolution in reversed(target.resolutions):
        for labels, predictions in _predictions(target, resolution):
            if len(labels) < chance.LEAST_IMAGES or not chance.near_chance(labels, predictions, outputs):
                return
    if labels:
        always = _always(target, predictions)
        raise InputError(
            f"Accuracy is {np.equal(labels, predictions).mean():.0%}, near chance "
            f"({chance.chance_level(labels, predictions, outputs):.1%})"
            + f": the model says one class, {always!r}, whatever the photo"
            * bool(always)
            + ". Likely causes: normalization (the model must take pixels in [0,1]) or class order (taken "
            f"from {target.mapping_rule}; see --classes). Pass --allow-chance to go on."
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
