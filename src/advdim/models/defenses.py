"""A defense is a layer in front of a model, so distortion is measured before it."""

from pathlib import Path

from torch import nn

from advdim.errors import InputError, choose
from advdim.models.adapters import as_classifier
from advdim.models.contract import Classifier, Model, device_of
from advdim.models.denoiser import load_denoiser
from advdim.models.jpeg import JPEG

DEFENSES = ("jpeg", "denoise")


def behind(layer: nn.Module, model: Model) -> Classifier:
    layer = layer.to(device_of(model) or "cpu").eval()
    classifier = as_classifier(model)
    return classifier.rebuilt([layer, *classifier.before])


def defend(
    model: Model, defense: str, *, quality: int = 75, denoiser: str | Path | None = None
) -> Classifier:
    """`model` behind "jpeg" at `quality`, or behind "denoise" with the DnCNN weights in `denoiser`."""
    if choose("defense", defense, DEFENSES) == "jpeg":
        return behind(JPEG(quality), model)
    if denoiser is None:
        raise InputError(
            "The denoise defense needs the weights of a DnCNN, such as a study's denoiser.safetensors."
        )
    return behind(load_denoiser(denoiser), model)
