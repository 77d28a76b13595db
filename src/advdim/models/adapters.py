"""Model objects as users hold them, brought under the model contract."""

from typing import Any

import torch
from torch import Tensor, nn

from advdim.models.contract import Classifier, Model, evaluating, resolution_of
from advdim.models.loaders.jax import as_jax
from advdim.models.loaders.keras import from_keras, is_keras
from advdim.models.outputs import Selected, scores_index
from advdim.models.twins import round_if_needed, with_twin


def as_classifier(model: Any) -> Classifier:
    """A model may describe itself through the attributes `classes`, `resolution` and `channels`."""
    if isinstance(model, Classifier):
        return model
    classes, resolution, channels = (
        getattr(model, name, None) for name in ("classes", "resolution", "channels")
    )
    classifier = from_keras(model) if is_keras(model) else Classifier(with_twin(model))
    if isinstance(classes, list | tuple) and classes:
        classifier.classes = [str(name) for name in classes]
    if isinstance(resolution, list | tuple) and [type(side) for side in resolution] == [int, int]:
        classifier.resolution = resolution_of(resolution)
    elif isinstance(resolution, int):
        classifier.resolution = resolution
    if channels == 1:
        classifier.channels = 1
    return classifier


def adapted(model: Model, probe: Tensor) -> Model:
    """A Keras model, a JAX function or an int8 model with a gradient; one that returns features first,
    reduced to its scores. Any other model is returned as it is. `probe` holds a few clean images.
    """
    if is_keras(model):
        return from_keras(model)
    model = with_twin(model)
    network, before = (
        (model.network, model.before) if isinstance(model, Classifier) else (model, nn.Identity())
    )
    image, outputs = probe[:1].clone(), None
    amended: Model | None = None
    with torch.inference_mode(False), torch.random.fork_rng([]), torch.enable_grad(), evaluating(model):
        try:
            image = before(probe[:1].clone().requires_grad_() * 1)
            outputs = network(image)
            round_if_needed(network, image)
        except Exception:  # the diagnosis says why, unless it is a JAX function
            amended = None if isinstance(network, nn.Module) else as_jax(network, image)
        if index := scores_index(outputs):
            amended = Selected(network, index)
    if amended is None:
        return model
    return model.rebuilt(list(model.before), amended) if isinstance(model, Classifier) else amended
