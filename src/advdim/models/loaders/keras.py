"""Keras 3 models, with the gradient of whichever backend Keras runs on."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from advdim.errors import InputError, import_extra
from advdim.models.contract import Classifier, Normalize, Resolution, scores_of
from advdim.models.foreign import Foreign, Pullback
from advdim.models.layout import Arranged, Layout, described, layout_of
from advdim.models.loaders.jax import Jax
from advdim.models.twins import Shared
from advdim.models.weights import unreadable

# A Rescaling layer under this scale expects levels: 1/255 and 1/127.5 are the usual ones.
LEVEL_SCALE = 0.01


class Inference(Shared):
    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, pixels: Any) -> Any:
        output = self.model(pixels, training=False)
        if isinstance(output, dict):
            output = output.get("logits", next(iter(output.values())))
        return output[0] if isinstance(output, list | tuple) else output


class OnTorch(Inference):
    def __call__(self, pixels: Tensor) -> Tensor:
        return scores_of(super().__call__(pixels)).float().to(pixels.device)  # Keras has its own device


class OnTensorFlow(Foreign):
    def __init__(self, model: Any) -> None:
        self.function = Inference(model)

    def scores(self, pixels: np.ndarray) -> Any:
        return self.function(pixels)

    def linearized(self, pixels: np.ndarray) -> tuple[Any, Pullback]:
        tensorflow = sys.modules["tensorflow"]
        inputs = tensorflow.constant(pixels)
        with tensorflow.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            scores = tensorflow.cast(self.function(inputs), "float32")
        return scores, lambda gradient: tape.gradient(scores, inputs, tensorflow.constant(gradient))


def is_keras(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("keras"), "Model", ()))


def load_keras(path: Path, resolution: Resolution | None) -> Classifier:
    os.environ.setdefault("KERAS_BACKEND", "torch")  # a saved model runs on any, and PyTorch is at hand
    keras = import_extra("keras", "keras")
    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # each of Keras's formats and backends has errors of its own
        if any(sign in str(error) for sign in ("Could not locate", "Unknown layer", "safe_mode")):
            raise InputError(
                f"{path} has layers with code of their own. Load it in a file.py:factory."
            ) from error
        raise unreadable(path, error) from error
    return from_keras(model, resolution)


def from_keras(model: Any, resolution: Resolution | None = None) -> Classifier:
    keras = sys.modules["keras"]
    name, backend = f"The Keras model {model.name!r}", keras.config.backend()
    inputs, outputs = (getattr(model, side, None) or [] for side in ("inputs", "outputs"))
    if len(inputs) > 1:
        raise InputError(f"{name} must take images alone, but has {len(inputs)} inputs.")
    if len(outputs) > 1 and not (isinstance(model.output, dict) and "logits" in model.output):
        raise InputError(
            f"{name} has {len(outputs)} outputs. Keep the class scores: keras.Model(inputs, scores)."
        )
    last = keras.config.image_data_format() == "channels_last"
    # A subclassed model does not say what it takes.
    layout = layout_of(inputs[0].shape, name, resolution, last=last) if inputs else Layout(3, None, last, 4)
    runners: dict[str, Any] = {
        "torch": OnTorch,
        "tensorflow": OnTensorFlow,
        "jax": lambda model: Jax(Inference(model)),
    }
    if backend not in runners:
        raise InputError(
            f"Keras has no gradient on {backend}. Set KERAS_BACKEND to torch, jax or tensorflow."
        )
    notes, before = [f"Scores and gradients come from Keras on {backend}."], []
    if _takes_levels(model, keras):
        notes.append("The model rescales its own input, so it is given pixels from 0 to 255.")
        before.append(Normalize([0.0], [1 / 255]))
    network = Arranged(runners[backend](model), replace(layout, smallest=1, largest=None))
    return described(network, layout, before, notes)


def _takes_levels(model: Any, keras: Any) -> bool:
    """Whether a Rescaling layer divides by about 255 before any weight is met."""
    for layer in _leaves(model):
        if isinstance(layer, keras.layers.Rescaling):
            return bool(np.max(layer.scale) < LEVEL_SCALE)
        if isinstance(layer, keras.layers.Normalization):  # ConvNeXt's, or one adapted to levels
            return bool(float(keras.ops.max(layer.mean)) > 1)
        if layer.trainable_weights or layer.non_trainable_weights:
            break
    return False


def _leaves(layer: Any) -> list[Any]:
    inner = getattr(layer, "layers", None)
    return [leaf for child in inner for leaf in _leaves(child)] if inner else [layer]
