"""From a caller's tensors to an `AttackResult`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.algorithms.registry import Method
from advdim.attacks.attacker import Attacker
from advdim.attacks.calls import at_budgets, reaches
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.inputs import as_float, check_logits, checked_classes, checked_multi_hot, is_multi_hot
from advdim.attacks.judging.results import Results
from advdim.attacks.result import AttackResult
from advdim.attacks.rowwise import TOP_LEVEL
from advdim.attacks.runner import Columns, Runner
from advdim.attacks.strategy.figures import Figures, Quantile
from advdim.attacks.strategy.stages import Scope
from advdim.bounds.budget import call_distances
from advdim.bounds.quantile import RATES
from advdim.data import copies
from advdim.data.pixels import levels_of
from advdim.errors import InputError
from advdim.models.contract import Model, device_of


@torch.inference_mode(False)
def run_attack(
    model: Model,
    images: Tensor,
    labels: Any,
    constraints: Constraints,
    scope: Scope,
    device: str | torch.device | None,
    batch_size: int | None,
    seed: int,
    target: Any = None,
    method: Method = "auto",
) -> AttackResult:
    """`images` have been checked, and the rest not."""
    count, home = len(images), images.device
    where = devices.resolve(device or device_of(model) or home)
    multi_label = is_multi_hot(labels, count)
    if multi_label and target is not None:
        raise InputError("With multi-hot labels, the goal is to flip any one of them, so there is no target.")
    keeps_bytes = constraints.quantize and images.dtype == torch.uint8
    if not count:
        return _of_no_images(images if keeps_bytes else images.float(), constraints)

    if constraints.quantize:
        constraints = replace(constraints, levels=levels_of(images) or TOP_LEVEL)
    probe = as_float(images[:1], where, box=constraints.box)
    attacker = Attacker(model, probe, attacks=count, batch_size=batch_size, multi_label=multi_label)
    labels, target = _checked(labels, target, count, attacker.diagnosis.classes, multi_label)

    logits = check_logits(attacker.clean_logits(images, box=constraints.box), range(count))
    prediction = (logits[:, 1:] > 0).long() if multi_label else logits.argmax(1)
    goal, attacked = _goals(prediction, labels, target)

    def attack(rows: Tensor, _known: Tensor, scope: Scope) -> tuple[Results, Columns]:
        x = as_float(images[rows], where, box=constraints.box)
        results = attacker.run(
            x,
            goal[rows].to(where),
            torch.full((len(rows),), target is not None, device=where),
            logits=logits[rows].to(where),
            method=method,
            constraints=constraints,
            scope=scope,
            seed=seed,
        )
        columns = {
            "adversarial": (results.examples * TOP_LEVEL).round().byte() if keeps_bytes else results.examples,
            "distance": results.distance,
            "mse": results.mse(x),
            "steps": results.steps.long(),
        }
        if attacker.diagnosis.random:
            columns |= _single_calls(attacker, results, scope.figures, seed)
        return results, columns

    counted = copies.counted(images, labels, target)
    quantiles = tuple(Quantile.over(rate, attacked & counted) for rate in RATES if scope.figures.least)
    scope = replace(scope, figures=replace(scope.figures, quantiles=quantiles))
    runner = Runner(attacker, attack, count, scope, home)
    with torch.no_grad():
        runner.run()
    columns: dict[str, Any] = runner.columns
    return AttackResult(
        **columns,
        prediction=prediction,
        attacked=attacked,
        counted=counted,
        norm=constraints.norm,
        quantized=constraints.quantize,
        findings=dict(runner.findings),
        audit=runner.audit,
        loose=runner.loose,
        levels=constraints.levels,
    )


def _checked(
    labels: Any, target: Any, count: int, classes: int, multi_label: bool
) -> tuple[Tensor | None, Tensor | None]:
    if multi_label:
        labels = checked_multi_hot(labels, classes - 1)
    elif labels is not None:
        labels = checked_classes("labels", labels, count, classes)
    return labels, None if target is None else checked_classes("target", target, count, classes)


def _goals(prediction: Tensor, labels: Tensor | None, target: Tensor | None) -> tuple[Tensor, Tensor]:
    """The class that each image is to leave or to reach, and whether it counts as attacked."""
    truth = prediction if labels is None else labels.to(prediction.device)
    if target is None:
        return truth, (prediction == truth).view(len(truth), -1).all(1)
    goal = target.to(prediction.device)
    return goal, (prediction != goal) & (truth != goal)


def _single_calls(attacker: Attacker, results: Results, figures: Figures, seed: int) -> Columns:
    problem, x = results.problem, results.problem.x
    if figures.least:
        reach = reaches(attacker, problem, results.examples, results.constraints, seed)
        return {"calls": torch.from_numpy(call_distances(results.distance.cpu(), reach.cpu())).to(x)}
    budgets, points = x.new_tensor(figures.budgets), results.deepest
    if points is None:  # every image is wrong already
        points = torch.stack([x] * len(budgets), 1)
    return {"calls": at_budgets(attacker, problem, points, budgets, seed), "deepest": points}


def _of_no_images(images: Tensor, constraints: Constraints) -> AttackResult:
    none = torch.zeros(0, device=images.device)
    return AttackResult(
        adversarial=images,
        distance=none,
        mse=none,
        prediction=none.long(),
        attacked=none.bool(),
        counted=none.bool(),
        steps=none.long(),
        norm=constraints.norm,
        quantized=constraints.quantize,
        findings={},
    )
