"""The defense that `advdim measure` puts in front of a model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from advdim.data.decoding import read_all
from advdim.data.pixels import as_levels
from advdim.data.viewing import COLORS
from advdim.errors import InputError
from advdim.jobs import denoising
from advdim.jobs.execution import execute
from advdim.training.examples import Examples
from advdim.workflows.measure.settings import MeasureSettings
from advdim.workflows.target.target import Target

DENOISER_IMAGES, DENOISER_SIDE = 256, 256


def defended(work: Path, settings: MeasureSettings, target: Target) -> tuple[Target, dict[str, Any]]:
    """The target behind its defense, if it has one, and what the summary says of that."""
    if settings.defense and target.channels not in COLORS:
        raise InputError(f"The defenses are for gray or RGB photos, and these have {target.channels} bands.")
    if settings.defense == "jpeg":
        return target.defended("jpeg", quality=settings.jpeg_quality), {}
    if settings.defense == "denoise":
        weights, notes = _denoiser(work, settings, target)
        return target.defended("denoise", denoiser=weights), {"denoiser": notes}
    return target, {}


def _denoiser(work: Path, settings: MeasureSettings, target: Target) -> tuple[Path, dict[str, Any]]:
    photos = (target.spare + target.photos)[:DENOISER_IMAGES]
    preprocessing = target.preprocessing(target.resolutions[-1])
    if min(preprocessing.size) > DENOISER_SIDE:
        preprocessing = replace(preprocessing, size=(DENOISER_SIDE, DENOISER_SIDE))

    def examples(part: slice) -> Examples:
        pixels = as_levels(read_all(photos[part] or photos, preprocessing).pixels)
        return Examples(pixels.__getitem__, np.zeros(len(pixels), int), target.device)

    if target.attacker(target.resolutions[-1]).probe.shape[1] == 1 and not settings.denoiser.weights:
        raise InputError("A model for gray images needs the weights of a gray DnCNN: pass --denoiser.")
    cut = max(1, len(photos) // 10)
    job = denoising.denoiser_job(
        work,
        settings.denoiser,
        ([photo.digest for photo in photos], repr(preprocessing)),
        lambda: examples(slice(cut, None)),
        lambda: examples(slice(cut)),
        target.device,
        settings.seed,
    )
    if failure := execute([job], strict=True):
        raise RuntimeError(f"The denoiser failed: {failure[job.name]}")
    return job.folder / denoising.FILE, job.notes
