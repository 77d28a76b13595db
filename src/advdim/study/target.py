"""A user's own model and photos, made ready for `measure` and `subspace`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import bdtrc

from advdim import devices, storage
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
from advdim.study.jobs import Lazy
from advdim.study.settings import OfModel

CHECKED = 48  # images on which accuracy is checked before any attack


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

    def subject(self, resolution: int, regime: str = "standard") -> Subject:
        network = fingerprint(self.attacker(resolution))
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
            "split": self.split,
            "labelled": bool(self.outputs),
            "classes": self.class_names,
            "class_mapping": self.outputs,
            "mapping_rule": self.mapping_rule,
            "skipped": self.collection.skipped | skipped,
            "conflicts": conflicts(used, [photo.digest for photo in used]),
            "upsampled": {r: sum(photo.side < r for photo in used) for r in self.resolutions},
        }


def fingerprint(attacker: Attacker) -> str:
    """Of the weights, and of the outputs: those also reveal a change in the model's code."""
    model, probe = attacker.model, attacker.probe
    with attacker.holding(0), devices.true_float32():
        outputs = [attacker.reference(image) for image in (probe, torch.rand_like(probe))]
    state = model.state_dict().values() if isinstance(model, torch.nn.Module) else ()
    tensors = [
        t.detach().cpu().contiguous().flatten() for t in (*state, *outputs) if isinstance(t, torch.Tensor)
    ]
    return storage.key_of(
        [storage.digest_of_bytes(t.view(torch.uint8).numpy().tobytes()) for t in tensors],
        attacker.diagnosis.findings,
    )


def prepare(settings: OfModel, model: Model | None, *, spare: int = 0) -> Target:
    """`spare` asks for that many other photos; without enough, up to half of all are set aside."""
    everything, device = list_images(settings.images), devices.resolve(settings.device)
    splits = {photo.split for photo in everything.photos} - {None}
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
    native = classifier.resolution or min(224, sorted(photo.side for photo in photos)[len(photos) // 2])
    resolutions = settings.resolutions or [native]
    target = Target(settings, loaded, device, collection, photos, others, split, resolutions, {}, None, [])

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


def _outcomes(target: Target, resolution: int) -> list[bool]:
    """Whether the model is right on each of the first photos."""
    photos, size = target.photos[:CHECKED], chunk_size(3 * resolution**2, target.device)
    attacker, outcomes = target.attacker(resolution), []
    for start in range(0, len(photos), size):
        pixels, skipped = target.read(photos[start : start + size], resolution)
        labels = [
            target.outputs[p.label or ""] for p in photos[start : start + size] if p.name not in skipped
        ]
        if labels:
            logits = attacker.logits(torch.from_numpy(pixels).to(target.device) / 255)
            outcomes += (logits.argmax(1).cpu().numpy() == labels).tolist()
    return outcomes


def _refuse_chance(target: Target) -> None:
    """A model may well fail at one resolution. Failing at all of them points to a mistake in the setup."""
    best, chance = 0.0, 1 / len(target.class_names)
    for resolution in reversed(target.resolutions):
        outcomes = _outcomes(target, resolution)
        right = sum(outcomes)
        best = max(best, right / max(1, len(outcomes)))
        unlikely = (
            right > 2
            and right > 2 * chance * len(outcomes)
            and bdtrc(right - 1, len(outcomes), chance) < 1e-3
        )
        if len(outcomes) < 10 or unlikely or best > chance + 0.15 * (1 - chance):
            return
    raise InputError(
        f"Accuracy is {best:.0%}, near chance ({chance:.1%}). Likely causes: normalization (the model must "
        f"take pixels in [0,1]) or class order (taken from {target.mapping_rule}; see --classes). Pass "
        "--allow-chance to go on."
    )
