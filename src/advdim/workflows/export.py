"""`advdim export`: a model as a file that loads without advdim, published only if its outputs agree."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advdim import devices, storage
from advdim.errors import InputError, first_line
from advdim.loading import load_images
from advdim.models.adapters import adapted, as_classifier
from advdim.models.carried import CarriedSplit
from advdim.models.contract import Classifier, Logits, as_logits, evaluating, in_float32, size_of
from advdim.models.exporting.graphs import WRITERS
from advdim.models.exporting.smoothed import Smoothed
from advdim.models.exporting.weights import around, bare_network, exported_description, save_weights
from advdim.models.jpeg import JPEG
from advdim.models.loading import described_by_user, load_model
from advdim.models.normalizing import Statistic
from advdim.models.own_code import CPU, OwnDefense
from advdim.models.predicting import channels_for
from advdim.models.recipes import CropRecipe
from advdim.models.weights import load_into, read_weights
from advdim.smoothing.settings import Smoothing

SUFFIXES = (".safetensors", *WRITERS)
# Of the largest score. Another runtime's float32 is off by about 1e-6 of it, and a lost layer by about 1.
TOLERANCE = 1e-3
BATCHES = (1, 2, 5)  # the first two are the sizes that a trace is most apt to treat as special
PHOTOS = 32
VOTES = 100  # they settle all but close calls, and cost a batch of that size for each image
LUCK = 5  # standard errors by which two counts of votes may differ


@dataclass(frozen=True)
class Exported:
    path: Path
    classes: list[str] | None
    input_size: tuple[int, int, int]  # channels, height, width
    checked: int  # images
    difference: float  # the largest in any score, as a share of the largest score


def export(
    model: Any,
    out: str | Path,
    *,
    weights: str | Path | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    resolution: int | Sequence[int] | None = None,
    classes: Sequence[str] | None = None,
    bgr: bool = False,
    sigma: float | None = None,
    draws: int | None = None,
    images: str | Path | None = None,
    overwrite: bool = False,
    split: CarriedSplit | None = None,
) -> Exported:
    """Write a model as .safetensors, .pt2 or .onnx, and check the file's outputs against the model's.

    Args:
        model: A model, or a name that `load_model` opens.
        out: The file to write. Its ending chooses the format.
        weights, mean, std, resolution, classes, bgr: As for `load_model`.
        sigma: Write the smoothed classifier, which votes on copies of the image with this much noise.
        draws: How many copies vote: 100 by default.
        images: Photos to check the file on, beside random images.
        overwrite: Replace a file that is in the way. The file that the model came from is never replaced.
        split: How `harden` has its file name the photos that it was trained on.
    """
    path, name = Path(out).expanduser(), str(model) if isinstance(model, str | Path) else None
    _check_place(path, name, weights, overwrite)
    smoothing = _smoothing(path, sigma, draws)
    told: dict[str, Any] = {"mean": mean, "std": std, "resolution": resolution, "classes": classes}
    told["bgr"] = bgr
    if name or weights:
        original = load_model(model, weights=weights, **told)
    elif callable(model):
        original = described_by_user(as_classifier(model), **told)
    else:
        raise InputError(f"Expected a model or its name, got {type(model).__name__}.")
    original = as_classifier(in_float32(original, CPU))
    if original.fit == "crop":
        original.recipe = CropRecipe()
    if not original.resolution:
        raise InputError("The model does not say what size it takes. Give its resolution.")
    if any(isinstance(part, JPEG) for part in original.modules()):
        raise InputError(
            "The JPEG defense is a real codec, which no exported file can hold. Without it this is another "
            "model, so keep the study's checkpoint."
        )
    original.channels = channels_for(original, size_of(original.resolution))
    shape = (original.channels, *size_of(original.resolution))
    batches = _random_batches(shape)
    batches += [load_images(images, model=original, split="all", limit=PHOTOS).images] if images else []

    with devices.seeded(0, CPU), evaluating(original), storage.atomic(path) as scratch:
        whole = as_classifier(adapted(original, batches[0]))
        truth = _own_scores(whole, batches)
        try:
            written = _written(scratch, whole, batches[1], {"split": split} if split else {})
            difference = _difference(_scores(written, batches), truth)
            if smoothing and difference <= TOLERANCE:
                _write_smoothed(scratch, whole, batches[1], smoothing)
        except (InputError, OSError):
            raise
        except Exception as error:  # an exporter fails in many ways
            raise InputError(
                f"{_subject(original)} cannot be exported as {path.suffix}: {first_line(error)}"
            ) from error
        if not difference <= TOLERANCE:
            raise InputError(
                f"{_subject(original)} gives other scores as {path.suffix}: they differ by {difference:.1e} "
                "of the largest. Nothing was written."
            )
    return Exported(path, original.classes, shape, len(truth), difference)


def _check_place(path: Path, name: str | None, weights: str | Path | None, overwrite: bool) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"End the file's name in {', '.join(SUFFIXES)} to choose its format; got {path}.")
    if not path.exists():
        return
    named = [name, name.rpartition(":")[0], name.partition(":")[2]] if name else []
    for source in (Path(one).expanduser() for one in (*named, weights) if one):
        if source.exists() and (path.samefile(source) or path.parent.samefile(source)):
            raise InputError(f"The model comes from {path}, which is never replaced. Choose another name.")
    if not overwrite or path.is_dir():
        raise InputError(f"{path} exists. Choose another name, or replace a file with --overwrite.")


def _smoothing(path: Path, sigma: float | None, draws: int | None) -> Smoothing | None:
    if sigma is None:
        if draws is not None:
            raise InputError("draws belongs to the smoothed classifier: use it with --sigma.")
        return None
    if path.suffix.lower() not in WRITERS:
        raise InputError("Weights alone cannot hold the smoothed classifier. Export it as .pt2 or .onnx.")
    return Smoothing(sigma, VOTES if draws is None else draws)


def _write_smoothed(path: Path, model: Classifier, example: Tensor, smoothing: Smoothing) -> None:
    """Over a file of the plain model, which has passed the exact check. Votes agree only up to luck."""
    about = {"sigma": smoothing.sigma, "draws": int(smoothing.draws)}
    described = {name: getattr(model, name) for name in ("classes", "resolution", "channels", "recipe")}
    smoothed = Classifier(Smoothed(model, smoothing.sigma, int(smoothing.draws)), **described).eval()
    written = _written(path, smoothed, example, {"smoothing": about})
    ours, theirs = (_scores(one, [example]) for one in (smoothed, written))
    if (ours - theirs).abs().max() > LUCK / (2 * smoothing.draws) ** 0.5:
        raise InputError(f"The smoothed model votes otherwise as {path.suffix}. Nothing was written.")


def _subject(model: Classifier) -> str:
    own = any(isinstance(layer, OwnDefense) for layer in model.before)
    return f"The model, with its defense {model.regime}," if own else "The model"


def _random_batches(shape: tuple[int, int, int]) -> list[Tensor]:
    """Smooth images, as photos are, under a growing share of noise."""
    generator, count = torch.Generator().manual_seed(0), sum(BATCHES)
    coarse = torch.rand(count, shape[0], 4, 4, generator=generator)
    smooth = nn.functional.interpolate(coarse, shape[1:], mode="bilinear")
    noise = torch.rand(count, *shape, generator=generator)
    return list(smooth.lerp(noise, torch.linspace(0, 1, count).view(-1, 1, 1, 1)).split(BATCHES))


@torch.no_grad()
def _scores(model: Logits, batches: list[Tensor]) -> Tensor:
    return torch.cat([as_logits(model(batch.clone()), len(batch)) for batch in batches])


def _difference(scores: Tensor, truth: Tensor) -> float:
    """A class that both mask by minus infinity is no difference."""
    gap = (scores - truth).where(scores != truth, 0).abs().max()
    return float(gap / truth.nan_to_num(neginf=0).abs().max().clamp(min=torch.finfo().tiny))


def _own_scores(model: Classifier, batches: list[Tensor]) -> Tensor:
    try:
        truth, again = (_scores(model, batches) for _ in range(2))
    except RuntimeError as error:
        shape = tuple(batches[0].shape[1:])
        raise InputError(f"The model fails on images of shape {shape}: {first_line(error)}") from error
    if not _difference(again, truth) <= TOLERANCE:
        raise InputError(f"{_subject(model)} gives random or undefined scores, so no file can be checked.")
    if model.classes and len(model.classes) != truth.shape[1]:
        raise InputError(
            f"{len(model.classes)} class names were given, and the model has {truth.shape[1]} outputs."
        )
    return truth


def _written(path: Path, model: Classifier, example: Tensor, more: dict[str, Any]) -> Logits:
    """The model that the new file holds. `more` joins its description."""
    if writer := WRITERS.get(path.suffix.lower()):
        return writer(path, model, example, **more)
    save_weights(path, model, **more)
    if model.architecture:
        return load_model(path)
    network, about = copy.deepcopy(bare_network(model)), exported_description(path)
    assert about
    for tensor in network.state_dict().values():
        tensor.zero_()
    load_into(network, read_weights(path), path)
    return around(network, about)
