"""`advdim.attack`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advdim.attacks.algorithms.pgd import PGD
from advdim.attacks.algorithms.registry import Method, resolve_method
from advdim.attacks.constraints import subspaces
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.inputs import Budget, checked_budgets, checked_norm, model_inputs
from advdim.attacks.result import AttackResult
from advdim.attacks.strategy.efforts import EFFORTS
from advdim.attacks.strategy.figures import Figures
from advdim.attacks.strategy.stages import Scope
from advdim.attacks.tensors import run_attack
from advdim.bounds.budget import CUSTOMARY
from advdim.bounds.quantile import quantile
from advdim.data.pixels import as_tensor
from advdim.data.streams import refuse_shuffled
from advdim.errors import InputError, choose
from advdim.models.contract import Model

STEP_GRID = (0.003, 0.01, 0.03, 0.1)  # the paper's step, and its neighbors


def attack(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    target: Any = None,
    norm: str | None = None,
    eps: Budget | Sequence[Budget] | None = None,
    method: Method = "auto",
    effort: str = "default",
    quantize: bool = False,
    subspace: Any = None,
    box: bool = True,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> AttackResult:
    """Find the smallest change to each image that fools `model`, and verify it.

    Args:
        model: Any module or function from pixels in [0,1] to class scores.
        images: (N, C, H, W) or (N, H, W, C), float in [0,1], uint8 or uint16; or a list, a Dataset, a
            DataLoader, a path for `load_images` or its result. uint8 examples come back only with `quantize`.
        labels: (N,) or one-hot. By default those that come with the images; without any, the model's own
            predictions are attacked. Multi-hot, (N, labels) of 0 and 1, asks to flip any one label.
        target: A class to reach, or one for each image.
        norm: "l2", "linf", "l1" or "l0". It must be given with `eps`, and is otherwise L2 by default.
        eps: The budgets at which you will read `robust_accuracy`, so that they are challenged as the median
            and MSE90 are. By default the customary ones of the norm.
        method: "auto", "pgd", "simba", "square" or "hopskipjump"; their settings, such as `PGD(step=0.1)`;
            or a function `(model, images, labels[, targeted=True]) -> examples`.
        effort: "quick", "default" or "thorough", for method "auto".
        quantize: Make every example a valid 8-bit image, or a 16-bit one if the images are.
        subspace: One of `advdim.subspaces`, or an (n, k) matrix of orthonormal columns.
        box: False lets examples leave [0,1], as the theory of subspaces does.
        device: By default the model's own.
        batch_size: By default found from the model's memory needs.
    """
    check_callable(model)
    if subspace is not None and not isinstance(subspace, subspaces.Subspace):
        subspace = subspaces.basis(subspace)
    constraints = Constraints(checked_norm(norm, eps), quantize, subspace, box)
    effort = choose("effort", effort, EFFORTS)
    if resolve_method(method, constraints) and effort != "default":
        raise InputError("effort applies to method 'auto' only.")
    if target is not None and as_tensor(target, "target").ndim:
        refuse_shuffled(images, "targets")
    if eps is not None:
        figures = Figures(budgets=checked_budgets(eps, constraints.norm))
    elif target is None and subspace is None:
        figures = Figures(customary=tuple(CUSTOMARY[constraints.norm].values()))
    else:
        figures = Figures()
    images, labels = model_inputs(model, images, labels, box=box)
    scope = Scope(effort, figures)
    found = run_attack(model, images, labels, constraints, scope, device, batch_size, seed, target, method)
    return replace(found, norm_named=norm is not None)


def check_callable(model: Any) -> None:
    if not callable(model):
        raise InputError(f"Expected a model to call, got {type(model).__name__}. See advdim.load_model.")


def best_step(outcomes: dict[float, Tensor], rate: float = 0.99) -> float:
    """The step with the lowest MSE90 that fools `rate` of the images; else the most successful."""

    def cost(step: float) -> tuple[float, float, float]:
        mse = outcomes[step].cpu()
        missed = max(0.0, rate - float(mse.isfinite().double().mean()))
        return missed, quantile(mse.numpy(), 0.9).value, -step

    return min(outcomes, key=cost)


def tune_step(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    steps: Sequence[float] = STEP_GRID,
    base: PGD | None = None,
) -> PGD:
    """The paper's PGD with its step chosen on validation `images`. Pass the result as `method`."""
    base, (images, labels) = base or PGD(), model_inputs(model, images, labels)
    results = {step: attack(model, images, labels, method=replace(base, step=step)) for step in steps}
    if not any(result.attacked.any() for result in results.values()):
        raise InputError("Tuning needs at least one correctly classified image.")
    return replace(base, step=best_step({step: r.mse[r.attacked] for step, r in results.items()}))
