"""A user's own model and photos, as `measure` and `subspace` work on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from advdim import storage
from advdim.attacks.attacker import Attacker
from advdim.data.class_names import ClassMapping
from advdim.data.collection import Collection, Photo, conflicts
from advdim.data.copies import copies_note
from advdim.data.decoding import Read, read_all
from advdim.data.pixels import EIGHT_BIT, SIXTEEN_BIT, as_tensor, as_unit, levels_of
from advdim.data.preprocessing import Preprocessing, Size
from advdim.errors import InputError
from advdim.jobs.job import Lazy
from advdim.jobs.workbench import Subject
from advdim.models.contract import Classifier
from advdim.models.defenses import defend
from advdim.settings.common import OfModel
from advdim.workflows.target.reuse import fingerprint

DEPTHS = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]  # in which sensors record


@dataclass(frozen=True)
class Target:
    name: str  # in the rows
    settings: OfModel
    loaded: Lazy[Classifier]
    device: torch.device
    collection: Collection  # inspected
    photos: list[Photo]  # those to attack
    spare: list[Photo]  # others, to fit or tune on
    split: str | None
    sizes: dict[int, Size]  # by resolution, which is the short side
    channels: int
    transform: Lazy[Callable[..., Any] | None]
    source: str | None  # see reuse.source_key; None also for a model given as an object, or a transform
    regime: str | None  # in which a study trained it
    sampled: int  # the photos meant for attack, readable or not
    listed_share: float  # of the source's entries, those that named a photo with its class
    copies: int = 0  # of those photos, which were passed over
    withheld: int = 0  # photos of its split that were left out, because another model's split lacks them
    mapping: ClassMapping | None = None  # None without labels
    class_names: list[str] = field(default_factory=list)
    diagnosed: Lazy[dict[tuple[Classifier, int], Attacker]] = field(default_factory=lambda: Lazy(dict))

    @property
    def model(self) -> Classifier:
        return self.loaded.value

    @property
    def resolutions(self) -> list[int]:
        return sorted(self.sizes)

    @property
    def outputs(self) -> dict[str, int]:
        return self.mapping.outputs if self.mapping else {}

    @cached_property
    def levels(self) -> int:
        """Of the grid that the files' values lie on, as the model gets them. A transform may stretch it."""
        if self.collection.levels == EIGHT_BIT or not self.transform.value:
            return self.collection.levels
        return levels_of(as_tensor(self.first(self.resolutions[-1]).pixels), DEPTHS) or SIXTEEN_BIT

    def defended(self, defense: str, **options: Any) -> "Target":
        return replace(self, loaded=Lazy(lambda: defend(self.model, defense, **options)))

    def preprocessing(self, resolution: int) -> Preprocessing:
        size, transform = self.sizes[resolution], self.transform.value
        return self.model.preprocessing(size, self.channels, self.settings.fit, transform)

    def read(self, photos: Sequence[Photo], resolution: int) -> Read:
        return read_all(photos, self.preprocessing(resolution))

    def subject(self, resolution: int, defense: str | None = None) -> Subject:
        network = self.source, fingerprint(self.attacker(resolution))
        regime = "+".join(r for r in (self.regime, defense) if r and r != "standard") or "standard"
        return Subject(
            self.name,
            regime,
            resolution,
            storage.key_of(network, repr(self.preprocessing(resolution)), self.levels, self.device.type),
            lambda: self.model,
            lambda photos: self.read(photos, resolution),
            self.first(resolution).photos[0],
            self.outputs,
            self.device,
            tuple(self.attacker(resolution).probe.shape[1:]),
            self.levels,
        )

    def attacker(self, resolution: int) -> Attacker:
        """For the checks that precede the jobs."""
        known, key = self.diagnosed.value, (self.model, resolution)
        if key not in known:
            probe = as_unit(self.first(resolution).pixels)
            known[key] = Attacker(self.model, torch.from_numpy(probe).to(self.device), attacks=1)
        return known[key]

    def first(self, resolution: int) -> Read:
        return first_readable(self.photos, self.preprocessing(resolution))

    def describe(self, skipped: dict[str, str]) -> dict[str, Any]:
        """The summary's account of the data."""
        used = [photo for photo in self.photos if photo.name not in skipped]
        resize, words = self._resize()
        notes = [*self.model.notes, self.mapping and self.mapping.note, *copies_note(self.copies)]
        if self.withheld:
            notes.append(
                f"{self.withheld} photos were left out, because they are no test photos of another model."
            )
        return {
            "source": self.settings.images,
            "fingerprint": self.collection.fingerprint,
            "images": len(used),
            "copies": self.copies,
            "unreadable": self.sampled - len(used),
            "read_share": self.listed_share * len(used) / self.sampled,
            "split": self.split,
            "resize": resize,
            "preprocessing": words,
            "sizes": self.sizes,
            "levels": self.levels,
            "notes": [note for note in notes if note],
            "labelled": bool(self.outputs),
            "classes": self.class_names,
            "class_mapping": self.outputs,
            "mapping_rule": self.mapping and self.mapping.rule,
            "skipped": self.collection.skipped | skipped,
            "conflicts": conflicts(used, [photo.digest for photo in used]),
            "upsampled": {r: sum(photo.side < r for photo in used) for r in self.resolutions},
        }

    def _resize(self) -> tuple[str, str]:
        """What comparisons tell runs apart by, and a sentence for the report."""
        preprocessing, span = self.preprocessing(self.resolutions[-1]), self.photos[0].span
        if span and span.prepared:
            words = "The images were used as they were given."
            if set(self.sizes.values()) != {span.shape[1:]}:
                words = (
                    f"The images were given at {span.shape[1]}x{span.shape[2]} px, and resized bilinearly."
                )
            return "as given", words
        own = preprocessing.transform or preprocessing.recipe
        return str(preprocessing).rstrip(".") if own else preprocessing.fit, str(preprocessing)


def first_readable(photos: Sequence[Photo], preprocessing: Preprocessing) -> Read:
    reasons: dict[str, str] = {}
    for photo in photos:
        if (read := read_all([photo], preprocessing)).photos:
            return read
        reasons |= read.skipped
    raise InputError(f"None of the images can be read. {photos[0].name}: {reasons[photos[0].name]}")
