"""The jobs that train a model for each budget, and write it as a file that tells the truth."""

import tempfile
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from advdim import storage
from advdim.data.collection import Photo
from advdim.data.images import Images
from advdim.errors import InputError
from advdim.jobs.job import PROGRESS, Job, job_folder
from advdim.models.carried import to_carry
from advdim.models.checkpoint import weights_digest, write_tensors
from advdim.models.contract import Classifier, Preprocess, resolution_of
from advdim.models.recipes import CropRecipe, OwnRecipe
from advdim.training.hardening import ATTACK_STEPS, Hardening, train_robustly
from advdim.training.threat import Threat
from advdim.training.trade import STAGES, VALIDATED, rising, validate
from advdim.training.trainable import copy_of, trainable_copy
from advdim.workflows.export import export
from advdim.workflows.harden.api import plan_of
from advdim.workflows.harden.photos import Split
from advdim.workflows.harden.settings import HardenSettings
from advdim.workflows.target.target import Target

STATE, HARDENED = "state.safetensors", "hardened"


@dataclass(frozen=True)
class Trainer:
    settings: HardenSettings
    target: Target
    split: Split
    recipe: Preprocess | None

    @cached_property
    def parts(self) -> tuple[list[Photo], list[Photo]]:
        seed = self.settings.seed
        return self.split.part("train", None, seed), self.split.part("validation", VALIDATED, seed)

    @cached_property
    def plans(self) -> list[Hardening]:
        return rising(plan_of(self.settings, len(self.parts[0])), self.settings.stages or STAGES)

    def jobs(self, work: Path, model_key: str) -> list[Job]:
        """One for each stage, which goes on from the one before."""
        target, jobs = self.target, list[Job]()
        photos = [[(p.digest, target.outputs[p.label or ""]) for p in part] for part in self.parts]
        key = storage.key_of(model_key, photos, target.class_names, repr(self.recipe), repr(self.plans))
        for place, plan in enumerate(self.plans):
            jobs.append(
                Job(
                    f"Harden: {target.name}, stage {place + 1} of {len(self.plans)}",
                    job_folder(work, "harden", key, place),
                    partial(self.train, plan, jobs[-1] if jobs else None),
                    tuple(jobs[-1:]),
                    len(self.parts[0]) * (plan.epochs or 0) * (ATTACK_STEPS[0] + 2),
                    (target.name, target.resolutions[0]),
                )
            )
        return jobs

    def model_of(self, job: Job) -> Classifier:
        model = copy_of(_described(self.target, self.recipe))
        model.load_state_dict(load_file(job.folder / STATE))
        assert isinstance(model, Classifier)
        return model

    def train(self, plan: Hardening, earlier: Job | None, folder: Path) -> dict[str, Any]:
        model = self.model_of(earlier) if earlier else _described(self.target, self.recipe)
        name = earlier.notes["file"] if earlier else HARDENED + _format_for(model)
        train, validation = (self.split.examples(photos, self.target) for photos in self.parts)
        last, notes = self.plans[-1].threat, dict[str, Any]()
        with trainable_copy(model, train) as copy:
            if isinstance(last, Threat) and not earlier:
                notes["original"] = validate(copy, validation, last)
            notes |= train_robustly(copy, train, plan, folder / PROGRESS)
            if isinstance(last, Threat):
                notes["validation"] = validate(copy, validation, last)
        write_tensors(folder / STATE, copy.module.state_dict())
        export(copy.module, folder / name, overwrite=True, split=to_carry(self.split.photos))
        return notes | {"file": name, "validated": len(validation), "weights": weights_digest(copy.module)}


def recipe_of(target: Target, images: Any) -> Preprocess | None:
    """What really stands between a photo and the model in this run. None is a resize of the whole photo."""
    span, preprocessing = target.photos[0].span, target.preprocessing(target.resolutions[0])
    tensors = span and span.prepared and not isinstance(images, str | Path)
    made_alike = isinstance(images, Images) and images.preprocessing == str(preprocessing)
    if preprocessing.transform or (tensors and not made_alike):
        return OwnRecipe()
    return CropRecipe() if preprocessing.fit == "crop" else preprocessing.recipe


def _described(target: Target, recipe: Preprocess | None) -> Classifier:
    """The model with the classes, size and resize that this run uses, which its file is to record."""
    model = target.model.rebuilt(list(target.model.before))
    model.classes, model.channels, model.regime = target.class_names, target.channels, HARDENED
    model.resolution = resolution_of(target.sizes[target.resolutions[0]])
    model.recipe, model.fit = recipe, None
    return model


def _format_for(model: Classifier) -> str:
    """Tried on the original, so that no training is lost to a model that no file can hold."""
    with tempfile.TemporaryDirectory() as scratch:
        for suffix in (".safetensors", ".pt2"):
            try:
                return export(model, Path(scratch, HARDENED + suffix)).path.suffix
            except InputError as error:
                reason = error
    raise InputError(f"The hardened model could not be saved. {reason} advdim.harden returns it as a module.")
