"""A copy of a user's model that can be trained, or the reason why there is none."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from advdim import devices
from advdim.errors import InputError, first_line
from advdim.models.adapters import adapted
from advdim.models.contract import Classifier, Logits, as_logits, device_of, evaluating, modules_of, scores_of
from advdim.models.int8 import is_quantized
from advdim.models.loaders.huggingface import switch_off_hub_kernels
from advdim.models.twins import Twinned
from advdim.training.examples import Examples, laid_out

INSTEAD = "Harden the float PyTorch module that it was made from."


@dataclass(frozen=True)
class Trainable:
    module: nn.Module  # of the user's own class
    network: nn.Module  # the part that learns: not the preprocessing or a defense in front
    logits: Logits
    classes: int
    layout: torch.memory_format


def check_trainable(model: Any) -> None:
    network = model.network if isinstance(model, Classifier) else model
    modules = modules_of(network)
    if any(map(is_quantized, modules)):
        raise InputError(f"An int8 model cannot be trained. {INSTEAD} Then quantize and measure it again.")
    if any(isinstance(module, Twinned) for module in modules):
        raise InputError(f"This model runs outside PyTorch or in int8, and cannot be trained. {INSTEAD}")
    if not isinstance(network, nn.Module):
        raise InputError(
            f"Only a torch.nn.Module can be trained, and this is a {type(network).__name__}. Pass the "
            "module, with any normalization as a layer inside it."
        )
    if not any(parameter.is_floating_point() for parameter in network.parameters()):
        raise InputError(f"The model has no PyTorch parameters, so it cannot be trained. {INSTEAD}")


def copy_of(model: nn.Module) -> nn.Module:
    """Weight and spectral normalization leave results of a pass on a module, which `deepcopy` refuses."""
    held = (value for module in model.modules() for value in vars(module).values())
    results = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    try:
        other = copy.deepcopy(model, results)
    except Exception as error:  # a module may hold anything
        raise InputError(
            f"The model cannot be copied, so it cannot be trained: {first_line(error)}"
        ) from error
    for mine, theirs in zip(other.parameters(), model.parameters(), strict=True):
        mine.requires_grad_(theirs.requires_grad)
    return other


@contextmanager
def trainable_copy(model: Any, examples: Examples) -> Iterator[Trainable]:
    """In float32 on the examples' device, with frozen parameters thawed: under a frozen encoder, no head
    becomes robust. Afterwards they are frozen again, and the copy is in eval mode on the model's device.
    """
    check_trainable(model)
    # The copy's hooks and lambdas may still call the original, whose statistics must not move.
    with torch.inference_mode(False), evaluating(model), devices.seeded(0, examples.device):
        module = copy_of(model).float()
        switch_off_hub_kernels(module)
        network = module.network if isinstance(module, Classifier) else module
        assert isinstance(network, nn.Module)
        frozen = [p for p in network.parameters() if p.is_floating_point() and not p.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_()
        layout = laid_out(module, examples)
        images = examples.batch(torch.zeros(2, dtype=torch.long).numpy())[0]
        whole = adapted(module, images)

        def logits(images: Tensor) -> Tensor:
            return as_logits(scores_of(whole(images.clone())), len(images))  # it may write to its input

        yield Trainable(module, network, logits, _classes(logits, network, images), layout)
        for parameter in frozen:
            parameter.requires_grad_(False)
        module.to(device_of(model), memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def _classes(model: Logits, network: nn.Module, images: Tensor) -> int:
    """From one pass, which also shows that gradients reach the pixels and the parameters."""
    inputs = [images.requires_grad_(), *(p for p in network.parameters() if p.requires_grad)]
    with torch.enable_grad():
        try:
            logits = model(images)
        except RuntimeError as error:
            shape = tuple(images.shape[1:])
            raise InputError(f"The model fails on images of shape {shape}: {first_line(error)}") from error
        reached = torch.autograd.grad(logits.sum(), inputs, allow_unused=True) if logits.requires_grad else []
    if not reached or reached[0] is None or all(gradient is None for gradient in reached[1:]):
        raise InputError(
            "The model cannot be trained: no gradient leads from its scores to its pixels and its own "
            "parameters. Take no_grad, detach and NumPy out of its forward."
        )
    return logits.shape[1]
