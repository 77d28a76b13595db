"""A study as jobs: train each network, then attack it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from advdim import devices, storage
from advdim.data.collection import Photo, sample
from advdim.data.decoding import Read
from advdim.data.ladder import Ladder
from advdim.jobs import attacking, denoising
from advdim.jobs.job import PROGRESS, Job, job_folder
from advdim.jobs.workbench import Subject, Workbench, seed_title
from advdim.models import backbones
from advdim.models.carried import to_carry
from advdim.models.checkpoint import load_checkpoint, save_checkpoint, weights_digest
from advdim.models.contract import Classifier
from advdim.models.defenses import behind, defend
from advdim.models.own_code import Code, own_backbone, own_defense
from advdim.training.adversarial import PAPER_REACH, Recipe
from advdim.training.examples import Examples
from advdim.training.finetune import RATE, default_epochs, finetune
from advdim.workflows.study.own_code import backbone_key, defense_key
from advdim.workflows.study.settings import StudySettings

NETWORK = "network.safetensors"
VALIDATION_IMAGES = 200  # attacked to choose the most robust network
type Pixels = Callable[[np.ndarray], np.ndarray]  # rows of the ladder to images


@dataclass(frozen=True)
class NetworkJobs:
    subject: Subject
    training: Job
    tuning: Job | None
    validation: list[Job]
    untargeted: list[Job]
    targeted: list[Job]

    @property
    def jobs(self) -> list[Job]:
        return [
            self.training,
            *filter(None, [self.tuning]),
            *self.validation,
            *self.untargeted,
            *self.targeted,
        ]


@dataclass
class Plan:
    """The jobs of one training seed. The split, the attacked photos and the attack follow `settings.seed`."""

    settings: StudySettings
    ladder: Ladder
    work: Path
    device: torch.device
    code: dict[str, Code] = field(default_factory=dict)  # the user's own backbones and defenses, by name
    bench: Workbench = field(default_factory=Workbench)
    later_seed: int | None = None  # None for the first, whose jobs are those of a study with one seed
    code_keys: dict[tuple[str, int], str] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return self.settings.seed if self.later_seed is None else self.later_seed

    @cached_property
    def seeds(self) -> list["Plan"]:
        """This plan, and that of each later seed."""
        later = range(self.seed + 1, self.seed + self.settings.seeds)
        return [self, *(replace(self, later_seed=seed) for seed in later)]

    def label(self, name: str) -> str:
        """What the rows call a backbone or a regime."""
        return self.code[name].label if name in self.code else name

    def _own(self, backbone: str, regime: str) -> dict[str, Code]:
        names = {"backbone": backbone, "defense": regime}
        return {part: self.code[name] for part, name in names.items() if name in self.code}

    def _key(self, name: str, resolution: int) -> str:
        """All that decides a backbone or a regime."""
        if name in self.code and (name, resolution) not in self.code_keys:
            collection = self.ladder.collection
            self.code_keys[name, resolution] = (
                backbone_key(self.code[name], collection.classes, resolution, collection.bands)
                if name in self.settings.backbones
                else defense_key(self.code[name], resolution, collection.bands)
            )
        return self.code_keys.get((name, resolution), name)

    @cached_property
    def tested(self) -> list[Photo]:
        return sample(self.ladder.photos("test"), self.settings.limit, self.settings.seed)

    @cached_property
    def targets(self) -> list[int]:
        return attacking.choose_targets(
            self.settings.targets, len(self.ladder.collection.classes), self.settings.seed
        )

    def examples(self, pixels: Pixels, split: str) -> Examples:
        photos = self.ladder.photos(split)
        rows = self.ladder.rows_of(photos)
        return Examples(lambda at: pixels(rows[at]), self.ladder.labels_of(photos), self.device)

    def rung(self, resolution: int) -> Pixels:
        return self.ladder.rungs[resolution].__getitem__

    @cached_property
    def denoiser(self) -> Job:
        """Trained on the lowest rung: a rung added above it then leaves the denoiser as it is."""
        lowest = min(self.ladder.rungs)
        job = denoising.denoiser_job(
            self.work,
            self.settings.denoiser,
            (self.ladder.key, lowest),
            lambda: self.examples(self.rung(lowest), "train"),
            lambda: self.examples(self.rung(lowest), "validation"),
            self.device,
            self.seed,
        )
        return (
            job
            if self.settings.denoiser.weights
            else replace(job, name=job.name + seed_title(self.later_seed))
        )

    def epochs(self, regime: str) -> int:
        further = self.settings.further_epochs if regime != "standard" else None
        asked = further.get(regime) if isinstance(further, dict) else further
        like = "jpeg" if regime in self.code else regime
        return asked or self.settings.epochs or default_epochs(like, len(self.ladder.photos("train")))

    @property
    def validation_limit(self) -> int:
        limit = self.settings.limit or VALIDATION_IMAGES
        return self.settings.validation_limit or min(limit, VALIDATION_IMAGES)

    def resolved_settings(self) -> dict[str, Any]:
        """With the values that training chose where none were given."""
        settings = self.settings
        further = {regime: self.epochs(regime) for regime in settings.regimes if regime != "standard"}
        values: dict[str, Any] = settings.model_dump()
        values |= {
            "epochs": self.epochs("standard"),
            "further_epochs": further or None,
            "learning_rate": settings.learning_rate or RATE,
            "validation_limit": self.validation_limit,
        }
        if settings.adversarial.recipe == "fast":
            values["adversarial"]["reach"] = settings.adversarial.reach or PAPER_REACH
        return values

    def _untrained(self, backbone: str, resolution: int, regime: str, needs: tuple[Job, ...]) -> Classifier:
        """The model that training starts from: a fresh one, or the standard network behind a defense."""
        classes, bands = self.ladder.collection.classes, self.ladder.collection.bands
        with devices.seeded(self.seed, self.device):
            if needs:
                code = self._own(backbone, "standard").values()
                model = load_checkpoint(needs[0].folder / NETWORK, [*code])
            elif backbone in self.code:
                model = own_backbone(self.code[backbone], classes, resolution, bands)
            else:
                frozen = backbone in backbones.FROZEN
                model = backbones.build(backbone, classes, resolution, bands, frozen=frozen, pretrained=True)
            if regime in self.code:
                return behind(own_defense(self.code[regime], resolution, bands), model)
        if regime not in ("jpeg", "denoise"):
            return model
        denoiser = needs[-1].folder / denoising.FILE
        return defend(model, regime, quality=self.settings.jpeg_quality, denoiser=denoiser)

    def training(
        self, backbone: str, resolution: int, regime: str, pixels: Pixels | None = None, source: object = None
    ) -> Job:
        """`pixels` replaces the rung as the training images, and `source` is its key."""
        settings, pixels = self.settings, pixels or self.rung(resolution)
        count = len(self.ladder.photos("train"))
        own, model_name, regime_name = self._own(backbone, regime), self.label(backbone), self.label(regime)
        epochs = self.epochs(regime)
        needs: tuple[Job, ...] = (
            () if regime == "standard" else (self.training(backbone, resolution, "standard"),)
        )
        needs += (self.denoiser,) * (regime == "denoise")
        recipe = (
            Recipe(settings.adversarial.recipe, settings.adversarial.reach or PAPER_REACH)
            if regime == "adversarial"
            else None
        )

        def train(folder: Path) -> dict[str, Any]:
            model = self._untrained(backbone, resolution, regime, needs)
            initial = weights_digest(model)
            notes = finetune(
                model,
                self.examples(pixels, "train"),
                self.examples(pixels, "validation"),
                epochs=epochs,
                further=bool(needs),
                recipe=recipe,
                rate=settings.learning_rate,
                seed=self.seed,
                progress_file=folder / PROGRESS,
            )
            notes |= {"initial_weights": initial, "weights": weights_digest(model)}
            split = to_carry(self.ladder.collection.photos)
            save_checkpoint(
                folder / NETWORK, model, model_name, regime_name, own, split=split, fit=settings.fit
            )
            dimension = self.ladder.dimension(resolution)
            return notes | ({"reach_mse": recipe.radius(dimension) ** 2 / dimension} if recipe else {})

        defense = settings.jpeg_quality if regime == "jpeg" else recipe
        parts = (
            self.ladder.key,
            self.seed,
            self._key(backbone, resolution),
            resolution,
            self._key(regime, resolution),
            epochs,
            settings.learning_rate,
            defense,
            source,
        )
        folder = job_folder(self.work, "train", *parts, [need.key for need in needs], self.device.type)
        passes = 2.2 * epochs if not recipe else epochs * (4.4 + (4 if recipe.name == "fast" else 80))
        cost = count * (0.6 if backbone in backbones.FROZEN and not recipe else passes)
        return Job(
            f"Train: {model_name}, {regime_name}, {resolution} px{seed_title(self.later_seed)}",
            folder,
            train,
            needs,
            cost,
            (model_name, resolution),
        )

    def subject(
        self, backbone: str, regime: str, resolution: int, training: Job, pixels: Pixels | None = None
    ) -> Subject:
        source = pixels or self.rung(resolution)

        def read(photos: Sequence[Photo]) -> Read:
            return Read(list(photos), source(self.ladder.rows_of(photos)), {})

        outputs = {name: index for index, name in enumerate(self.ladder.collection.classes)}
        code = [*self._own(backbone, regime).values()]
        return Subject(
            self.label(backbone),
            self.label(regime),
            resolution,
            storage.key_of(training.key, self.label(regime), resolution),
            lambda: load_checkpoint(training.folder / NETWORK, code).to(self.device),
            read,
            self.ladder.photos("train")[0],
            outputs,
            self.device,
            (self.ladder.collection.bands, resolution, resolution),
            self.ladder.collection.levels,
            (training,),
            seed=self.later_seed,
        )

    @cached_property
    def networks(self) -> list[NetworkJobs]:
        settings = self.settings
        return [
            self._network(b, regime, r)
            for r in self.ladder.rungs
            for b in settings.backbones
            for regime in settings.regimes
        ]

    def _network(self, backbone: str, regime: str, resolution: int) -> NetworkJobs:
        settings, shared = self.settings, (self.bench, self.work)
        training = self.training(backbone, resolution, regime)
        subject = self.subject(backbone, regime, resolution, training)
        recipe = attacking.recipe_of(settings)
        held_out = sample(
            self.ladder.photos("validation"),
            self.validation_limit,
            settings.seed,
        )
        tuning = (
            attacking.tuning_job(*shared, subject, held_out, settings.seed)
            if settings.step == "tune"
            else None
        )
        validation, targeted = [], []
        if len(settings.backbones) * len(settings.regimes) > 1:
            tuned = tuning if settings.method == "pgd" else None
            # These distances only rank the networks. Quick effort is audited too, for gaps over 15%.
            ranking = replace(recipe.bare(), effort="thorough" if recipe.effort == "thorough" else "quick")
            validation = attacking.attack_jobs(
                *shared, subject, held_out, ranking, purpose="Validate", tuning=tuned
            )
        untargeted = attacking.attack_jobs(
            *shared, subject, self.tested, recipe, tuning=tuning, save=settings.save_examples
        )
        if self.targets:
            aimed = recipe.toward(self.targets, save=settings.save_examples)
            targeted = attacking.attack_jobs(
                *shared, subject, self.tested, aimed, purpose="Targets", save=settings.save_examples
            )
        return NetworkJobs(subject, training, tuning, validation, untargeted, targeted)
