"""Models that adapt as they run, as Tent does. Each call finds such a model as the caller gave it."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from advdim import devices
from advdim.models.contract import Model, evaluating, scores_of
from advdim.models.snapshot import Snapshot
from advdim.models.twins import Shared, Twinned

BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class KeepingGraphs(TorchFunctionMode):
    """A model's own backward pass would free the graph that the attack's needs."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kept = {"retain_graph": True} if func in BACKWARD_PASSES else {}
        return func(*args, **(kwargs or {}) | kept)


class AsGiven(Shared):
    """The model adapts within a call, and is put back after it.

    This is no module, so that no search folds or freezes a copy of it, which would adapt otherwise.
    """

    def __init__(self, model: Model) -> None:
        self.model = model

    def __call__(self, images: Tensor) -> Tensor:
        given, wanted = Snapshot(self.model), torch.is_grad_enabled()
        # It may need gradients of its own. A twin, though, answers in the model's place if they are on.
        gradients = wanted or not given.holds(Twinned)
        try:
            with (
                evaluating(self.model),
                torch.set_grad_enabled(gradients),
                # The graph gets its own copies of the weights, which are about to change.
                saved_tensors_hooks(lambda tensor: tensor.data.clone(), lambda tensor: tensor),
                KeepingGraphs(),
            ):
                scores = scores_of(self.model(images)).clone()
        finally:
            given.restore()
        return scores if wanted else scores.detach()


def adapts(model: Model, given: Snapshot, image: Tensor) -> bool:
    """Whether `model`, which has made one pass since it was `given`, changes in a way that counts."""
    if given.tensors_changed():
        return True
    if not given.attributes_changed() and not given.holds(Optimizer):
        return False
    # A cache or a count of calls changes no answer. An optimizer may be left over from training.
    with suppress(Exception):  # the attack's diagnosis will say why
        # Some learn from batches only. Others are spared a new shape, for which a GPU plans new kernels.
        batch = torch.cat([image, torch.rand_like(image)]) if given.holds(Optimizer) else image
        first, second = _scores(model, batch), _scores(model, batch)
        if given.attributes_changed() and not torch.allclose(first, second, equal_nan=True):
            return True
        if given.holds(Optimizer) and first.requires_grad:  # it is ready to learn, if from other images
            return True
    return given.tensors_changed()


def _scores(model: Model, images: Tensor) -> Tensor:
    with devices.seeded(0, images.device), torch.no_grad():
        return scores_of(model(images.clone()))
