"""Model objects as users hold them, brought under the model contract."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from advdim import devices
from advdim.models.as_given import AsGiven, adapts
from advdim.models.checkpointing import Uncheckpointed, without_checkpoints
from advdim.models.contract import Classifier, Model, evaluating, in_float32, resolution_of
from advdim.models.loaders.jax import as_jax
from advdim.models.loaders.keras import from_keras, is_keras
from advdim.models.outputs import Selected, scores_index
from advdim.models.recurrent import Recurrent, TrainingKernels
from advdim.models.snapshot import Snapshot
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
    if type(channels) is int and (channels == 1 or first_convolution_takes(model) == channels):
        classifier.channels = channels  # elsewhere the word often means a network's width
    return classifier


def first_convolution_takes(model: Any) -> int | None:
    layers = model.modules() if isinstance(model, nn.Module) else ()
    return next((layer.in_channels for layer in layers if isinstance(layer, nn.Conv2d)), None)


def adapted(model: Model, probe: Tensor) -> Model:
    """`model` as a function of tensors like `probe`, in float32 on their device, with a gradient if it can.

    This takes in Keras models, JAX functions, int8 models, and models that return features before their
    scores, checkpoint their activations, have recurrent layers or adapt as they run. A model that needs none
    of it is returned as it is. `probe` holds clean images.
    """
    with torch.inference_mode(False):
        model = in_float32(from_keras(model) if is_keras(model) else with_twin(model), probe.device)
        whole = model if isinstance(model, Classifier) else Classifier(model)
        with (
            devices.seeded(0, probe.device),
            torch.enable_grad(),
            evaluating(model),
            without_checkpoints() as checkpointed,
            TrainingKernels() as recurrent,
        ):
            given = Snapshot(model)
            network = _amended(whole, probe[:1].clone().requires_grad_() * 1)
            if adapting := adapts(model, given, probe[:1]):
                given.restore()
    if network is not None:
        model = whole.rebuilt(list(whole.before), network) if whole is model else network
    if checkpointed:
        model = _inside(Uncheckpointed, model)
    if recurrent.needed:
        model = _inside(Recurrent, model)
    return _inside(AsGiven, model) if adapting else model


def _inside(wrapper: Callable[[Model], Model], model: Model) -> Model:
    """With its preprocessing, which may be the part that needs it. A description stays outside."""
    return model.rebuilt([], wrapper(model)) if isinstance(model, Classifier) else wrapper(model)


def _amended(model: Classifier, image: Tensor) -> Model | None:
    """What one pass shows should replace the model's network."""
    try:
        image = model.before(image)
        index = scores_index(model.network(image.clone()))
        round_if_needed(model.network, image)
    except Exception as error:  # the attack's diagnosis will say why, unless this is a JAX function
        if devices.out_of_memory(error):  # which would otherwise pass for a model that needs nothing
            raise
        return None if isinstance(model.network, nn.Module) else as_jax(model.network, image)
    return Selected(model.network, index) if index else None
