"""`advdim harden`: train a copy of the model, attack both on held-out photos, and write the run."""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from safetensors.torch import load_file

from advdim import devices, storage
from advdim.data.images import Images
from advdim.errors import InputError
from advdim.jobs import attacking, results
from advdim.jobs.execution import execute
from advdim.jobs.job import PROGRESS, Job, job_folder
from advdim.jobs.workbench import Workbench
from advdim.models.carried import to_carry
from advdim.models.checkpoint import weights_digest, write_tensors
from advdim.models.contract import Classifier, Preprocess, resolution_of
from advdim.models.origin import NETWORKS
from advdim.models.recipes import CropRecipe, OwnRecipe
from advdim.runs.folder import Claim
from advdim.runs.run import Run, replace_outputs, write_run
from advdim.training.hardening import ATTACK_STEPS, SCORED, default_epochs, train_robustly
from advdim.training.trainable import copy_of, trainable_copy
from advdim.workflows.export import export
from advdim.workflows.harden.api import plan_of
from advdim.workflows.harden.photos import Split, split_photos
from advdim.workflows.harden.settings import HardenSettings
from advdim.workflows.target.target import Target

STATE, HARDENED = "state.safetensors", "hardened"
TESTED = 500  # photos, unless a limit is given: an interval of at most 4.5 points either way


def harden_into(claim: Claim, settings: HardenSettings, target: Target, images: Any) -> Run:
    split = split_photos(target, claim.scratch / "pixels")
    limit = settings.limit or TESTED
    tested = split.part("test", limit, settings.seed)
    before = target.subject(target.resolutions[0])
    training = training_job(claim.work, settings, target, split, before.key, _recipe(target, images))

    def hardened() -> Classifier:
        model = copy_of(target.model)
        model.load_state_dict(load_file(training.folder / STATE))
        assert isinstance(model, Classifier)
        return model

    after = replace(before, regime=HARDENED, key=training.key, load=hardened, needs=(training,))
    subjects, bench = (replace(before, regime="original"), after), Workbench()
    recipe = attacking.recipe_of(settings, budgets=(settings.eps,))
    attacks = [attacking.attack_jobs(bench, claim.work, subject, tested, recipe) for subject in subjects]
    if failure := execute([training], strict=True):
        raise RuntimeError(f"Training failed: {failure[training.name]}")

    name = training.notes["file"]
    file = results.publish(training.folder / name, claim.draft / NETWORKS / name)
    replace_outputs(claim.draft, NETWORKS, [file])
    failures = execute([job for jobs in attacks for job in jobs])
    chosen = {key: training.notes[key] for key in ("epochs", "learning_rate")} | {"limit": limit}
    summary = {
        "settings": settings.model_dump() | chosen,
        "device": devices.describe(target.device),
        "data": replace(target, photos=split.photos, split=None).describe(split.skipped),
        "split": Counter(photo.split for photo in split.photos),
        "split_given": any(photo.split for photo in target.photos),
        "training": training.notes,
        "hardened": f"{NETWORKS}/{name}",
        "folder": str(claim.folder),
        "stands_alone": file.suffix == ".pt2" or bool(target.model.architecture),
        "networks": list(map(attacking.diagnostics, subjects, attacks)),
        "failures": failures,
    }
    photos = ({"file": p.name, "label": p.label, "split": p.split, "digest": p.digest} for p in split.photos)
    tables = {"samples": results.stacked(list(map(results.gather, attacks))), "split": pd.DataFrame(photos)}
    return write_run(claim.draft, "harden", summary, tables)


def training_job(
    work: Path,
    settings: HardenSettings,
    target: Target,
    split: Split,
    model_key: str,
    recipe: Preprocess | None,
) -> Job:
    parts = split.part("train", None, settings.seed), split.part("validation", SCORED, settings.seed)
    plan = replace(plan_of(settings), epochs=settings.epochs or default_epochs(len(parts[0])))

    def train(folder: Path) -> dict[str, Any]:
        model = _described(target, recipe)
        name = HARDENED + _format_for(model)
        train, validation = (split.examples(photos, target) for photos in parts)
        with trainable_copy(model, train) as copy:
            notes = train_robustly(copy, train, validation, plan, folder / PROGRESS)
        write_tensors(folder / STATE, copy.module.state_dict())
        export(copy.module, folder / name, overwrite=True, split=to_carry(split.photos))
        return notes | {"file": name, "validated": len(validation), "weights": weights_digest(copy.module)}

    photos = [[(p.digest, target.outputs[p.label or ""]) for p in part] for part in parts]
    key = storage.key_of(model_key, photos, target.class_names, repr(plan), repr(recipe))
    cost = len(parts[0]) * (plan.epochs or 0) * (ATTACK_STEPS[0] + 2)
    subject = (target.name, target.resolutions[0])
    return Job(f"Harden: {target.name}", job_folder(work, "harden", key), train, (), cost, subject)


def _recipe(target: Target, images: Any) -> Preprocess | None:
    """What really stands between a photo and the model in this run. None is a resize of the whole photo."""
    span, preprocessing = target.photos[0].span, target.preprocessing(target.resolutions[0])
    tensors = span and span.prepared and not isinstance(images, str | Path)
    made_alike = isinstance(images, Images) and images.preprocessing == str(preprocessing)
    if preprocessing.transform or (tensors and not made_alike):
        return OwnRecipe()
    return CropRecipe() if target.fit == "crop" else preprocessing.recipe


def _described(target: Target, recipe: Preprocess | None) -> Classifier:
    """The model with the classes, size and resize that this run uses, which its file is to record."""
    model = target.model.rebuilt(list(target.model.before))
    model.classes, model.channels, model.regime = target.class_names, target.channels, HARDENED
    model.resolution = resolution_of(target.sizes[target.resolutions[0]])
    model.recipe = recipe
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
