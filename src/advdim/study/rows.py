"""From a batch of images to rows of the one table."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from advdim.attacks.api import chunk_size
from advdim.attacks.attacker import Attacker, Method
from advdim.attacks.constraints import Constraints
from advdim.attacks.ledger import Ledger
from advdim.attacks.rowwise import dot
from advdim.data.saving import save_exactly
from advdim.errors import InputError

SPOT_QUERIES = 16


@dataclass(frozen=True)
class Recipe:
    """Which attacks each image gets."""

    method: Method = "auto"
    effort: str = "default"
    constraints: Constraints = field(default_factory=Constraints)
    untargeted: bool = True
    targets: tuple[int, ...] = ()
    pgd: Method | None = None  # also run, for comparison
    eight_bit: bool = False
    prediction_change: bool = True  # also attack misclassified images, for the PC risk
    seed: int = 0


@dataclass
class Outcome:
    rows: pd.DataFrame  # its column `image` is the place in the batch
    notes: dict[str, Any]
    examples: dict[int, np.ndarray]  # untargeted, by place in the batch, for the gallery


def attack_batch(
    attacker: Attacker,
    pixels: np.ndarray,
    labels: np.ndarray | None,
    recipe: Recipe,
    *,
    keep_examples: int = 0,
    save_as: Callable[[int, int | None], Path] | None = None,
    oracle: Callable[[Tensor], Any] | None = None,
) -> Outcome:
    """All of a batch's attacks, toward every target, go through the engine as one queue."""
    device = attacker.device
    images = torch.from_numpy(pixels).to(device) / 255
    logits = attacker.logits(images)
    prediction = logits.argmax(1)
    truth = prediction if labels is None else torch.from_numpy(labels).to(device)
    goals = torch.tensor([-1] * recipe.untargeted + list(recipe.targets), device=device)
    image, goal = torch.cartesian_prod(torch.arange(len(images), device=device), goals).T
    wanted = goal != truth[image]
    image, goal = image[wanted], goal[wanted]

    findings: Counter[str] = Counter()
    spot = Counter({"spot_checked": 0, "spot_queries": 0})
    parts, examples = [], {}
    for rows, target in zip(
        *(t.split(chunk_size(images[0].numel(), device)) for t in (image, goal)), strict=True
    ):
        if not len(rows):
            continue
        x, targeted, right = images[rows], target >= 0, prediction[rows] == truth[rows]

        def run(label: Tensor, method: Method, constraints: Constraints, spot_queries: int = 0) -> Ledger:
            ledger = attacker.run(
                x,
                label,
                targeted,
                logits=logits[rows],
                method=method,
                constraints=constraints,  # noqa: B023
                effort=recipe.effort,
                seed=recipe.seed,
                spot_queries=spot_queries,
            )
            spot.update(spot_checked=ledger.spot_checked, spot_queries=ledger.spot_queries)
            return ledger

        def mse_of(ledger: Ledger) -> Tensor:
            change = ledger.examples - x  # noqa: B023
            return (dot(change, change).double() / change[0].numel()).where(
                ledger.distance.isfinite(), torch.inf
            )

        label = target.where(targeted, truth[rows])
        left = target.where(targeted, prediction[rows]) if recipe.prediction_change else label
        main = run(left, recipe.method, recipe.constraints, SPOT_QUERIES)
        findings.update(main.findings)
        wrong = ~targeted & ~right
        columns = {
            "image": rows,
            "label": truth[rows],
            "prediction": prediction[rows],
            "target": target,
            "distance": main.distance.double().masked_fill(wrong, 0.0),
            "mse": mse_of(main).masked_fill(wrong, 0.0),
            "steps": main.steps.long(),
        }
        if recipe.prediction_change:
            columns["mse_pc"] = mse_of(main).masked_fill(targeted, torch.nan)
        if oracle:
            erred = _errs(oracle, attacker, main.examples) & main.distance.isfinite()
            mse = mse_of(main).where(erred, torch.inf).masked_fill(_errs(oracle, attacker, x), 0.0)
            columns["mse_er"] = mse.masked_fill(targeted, torch.nan)
        if recipe.pgd:
            columns["mse_pgd"] = mse_of(run(label, recipe.pgd, recipe.constraints))
        if recipe.eight_bit:
            grid = run(label, recipe.method, replace(recipe.constraints, quantize=True))
            columns["distance_8bit"], columns["mse_8bit"] = grid.distance.double(), mse_of(grid)
            # An 8-bit example is a float example too, and now and then it is the smaller.
            smaller = columns["distance_8bit"] < columns["distance"]
            for name in ("distance", "mse"):
                columns[name] = columns[f"{name}_8bit"].where(smaller, columns[name])
            if recipe.prediction_change:
                columns["mse_pc"] = columns["mse"].where(smaller & ~targeted, columns["mse_pc"])
            main.examples[smaller] = grid.examples[smaller]
            if save_as:
                _save(
                    attacker,
                    grid,
                    [save_as(i, None if t < 0 else t) for i, t in torch.stack([rows, target], 1).tolist()],
                )
        shown = (~targeted & right & columns["distance"].isfinite()).nonzero()[:, 0]
        for row in shown[: keep_examples - len(examples)].tolist():
            examples[int(rows[row])] = main.examples[row].cpu().numpy()
        parts.append(pd.DataFrame({name: values.cpu().numpy() for name, values in columns.items()}))

    table = (
        pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=["image", "label", "target"])
    )
    table["target"] = table["target"].astype("Int64").mask(table["target"] < 0)
    table["label"] = table["label"].astype("Int64").mask(np.full(len(table), labels is None))
    findings.update(dict.fromkeys(attacker.diagnosis.findings, len(table)))
    notes = {"findings": dict(findings), **spot}
    return Outcome(table, notes, examples)


def _errs(oracle: Callable[[Tensor], Any], attacker: Attacker, images: Tensor) -> Tensor:
    with torch.no_grad():
        truth = torch.as_tensor(oracle(images.clone())).to(images.device)
    if truth.shape[:1] != images.shape[:1]:
        raise InputError(
            f"Expected {len(images)} labels from the labelling function, got {tuple(truth.shape)}."
        )
    return attacker.logits(images).argmax(1) != (truth.argmax(1) if truth.ndim == 2 else truth)


def _save(attacker: Attacker, ledger: Ledger, paths: list[Path]) -> None:
    """Write the examples, and put what the files hold before the model once more."""
    rows = (ledger.distance.isfinite() & (ledger.distance > 0)).nonzero()[:, 0]
    if not len(rows):
        return
    levels = (ledger.examples[rows] * 255).round().to(torch.uint8)
    read = np.stack(
        [save_exactly(paths[row], image) for row, image in zip(rows.tolist(), levels, strict=True)]
    )
    with attacker.holding(0):
        holds = attacker.judge.fooled(torch.from_numpy(read).to(attacker.device) / 255, ledger.part(rows))
    if not holds.all():
        raise RuntimeError(
            f"{paths[int(rows[~holds][0])].name} does not fool the model after it is read back."
        )
