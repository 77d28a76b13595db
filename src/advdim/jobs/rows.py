"""From a batch of images to rows of the one table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from advdim.analysis.calls import REACH, RIGHT_CHANCE
from advdim.attacks.algorithms.registry import Method
from advdim.attacks.attacker import Attacker
from advdim.attacks.calls import reaches
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.findings import Audit
from advdim.attacks.inputs import as_float, check_logits
from advdim.attacks.judging.results import Results
from advdim.attacks.rowwise import pick
from advdim.attacks.runner import AttackRows, Columns, Runner
from advdim.attacks.strategy.figures import Figures, Quantile
from advdim.attacks.strategy.stages import Scope
from advdim.bounds.budget import CUSTOMARY, LEVELS, WRONG
from advdim.bounds.quantile import RATE, RATES
from advdim.data.codec import through_jpeg
from advdim.data.decoding import Read
from advdim.data.pixels import as_levels, from_stored
from advdim.data.saving import save_exactly
from advdim.data.viewing import COLORS
from advdim.errors import InputError
from advdim.jobs.workbench import Subject
from advdim.runs.run import SURVIVAL_QUALITY

RISK_MSES = [10.0**power for power in range(-12, 1)]  # at which a report's table of risks gives accuracy
# The columns in which a tensor's -1 stands for no value, and their types in a table.
OPTIONAL = {"label": "Int64", "target": "Int64", "fooled_as": "Int64", "survives_jpeg": "boolean"}


@dataclass(frozen=True)
class AttackSet:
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
    budgets: tuple[float, ...] = ()  # at which the user has asked for robust accuracy
    customary: bool = True  # a page will give it at its own budgets too
    least: bool = True  # or else it is only asked whether each image withstands the budgets
    levels: int = LEVELS  # of the images' own grid, on which `eight_bit` searches

    def figures(self, dimension: int) -> Figures:
        """The budgets to challenge, for images with so many values."""
        norm, customary = self.constraints.norm, list[float]()
        if self.customary and not self.budgets:
            customary += CUSTOMARY[norm].values()
        if self.customary and norm == "l2":
            customary += [math.sqrt(dimension * mse) for mse in RISK_MSES]
        return Figures(self.least, budgets=self.budgets, customary=tuple(customary))

    def toward(self, targets: Sequence[int], *, save: bool) -> "AttackSet":
        """The targeted attacks alone. They search the 8-bit grid only to `save` their examples."""
        return replace(
            self,
            untargeted=False,
            targets=tuple(targets),
            eight_bit=save,
            prediction_change=False,
            budgets=(),
            customary=False,
        )

    def at_budgets(self) -> "AttackSet":
        """Far cheaper. A distance is then that of any example within a budget, and inf without one."""
        return replace(self.bare(), least=False)

    def bare(self) -> "AttackSet":
        """The main attack alone, for validation and controls."""
        return replace(self, pgd=None, eight_bit=False, prediction_change=False, customary=False)


@dataclass
class Batch:
    rows: pd.DataFrame
    notes: dict[str, Any]
    examples: dict[int, np.ndarray]  # untargeted, by place in the batch, for the gallery


def reported_quantiles(target: Tensor, truth: Tensor, prediction: Tensor) -> tuple[Quantile, ...]:
    """Those that a page or a gate takes of a job's attacks. `target` is -1 for an untargeted one."""
    right, wrong = (target < 0) & (prediction == truth), (target < 0) & (prediction != truth)
    # Some figures leave a misclassified image out, and others count it at distance 0.
    quantiles = [
        Quantile.over(rate, right, zeros) for rate in RATES for zeros in sorted({0, int(wrong.sum())})
    ]
    pooled = (target >= 0) & (target != prediction)
    pools = [pooled, *(pooled & (target == one) for one in target[pooled].unique())]
    quantiles += [Quantile.over(RATE, pool) for pool in pools]
    return tuple(quantile for quantile in quantiles if quantile.members.any())


class Clean(NamedTuple):
    """Images before any attack, on the host."""

    files: list[str]
    images: Tensor
    logits: Tensor
    truth: Tensor  # the label, or without one the prediction


@dataclass(frozen=True)
class Attacks:
    """How a job attacks the photos of its subject."""

    subject: Subject
    attacker: Attacker
    recipe: AttackSet
    examples: Path | None = None  # their folder, if they are saved
    oracle: Callable[[Tensor], Any] | None = None

    def clean(self, read: Read) -> Clean:
        images, labels = torch.from_numpy(read.pixels), self.subject.labels(read.photos)
        logits = check_logits(self.attacker.clean_logits(images), read.files)
        truth = logits.argmax(1) if labels is None else torch.from_numpy(labels)
        return Clean(read.files, images, logits, truth)

    def runner(
        self, attack: AttackRows, count: int, quantiles: tuple[Quantile, ...], audit: Audit | None
    ) -> Runner:
        """`audit` is that of an earlier part of the job."""
        figures = replace(self.recipe.figures(self.attacker.probe[0].numel()), quantiles=quantiles)
        scope = Scope(self.recipe.effort, figures, audit, spot_check=True)
        return Runner(self.attacker, attack, count, scope, torch.device("cpu"))

    def chunk(
        self, clean: Clean, places: Tensor, target: Tensor, known: Tensor, scope: Scope
    ) -> tuple[Results, Columns]:
        """Attack the image at each of `places` toward its `target`, which is -1 if there is none."""
        device = self.attacker.device
        given = (values.to(device) for values in (clean.logits[places], clean.truth[places], target))
        x = as_float(clean.images[places], device)
        columns, main, grid = _attack_chunk(self.attacker, self.recipe, scope, self.oracle, x, *given)
        if self.examples and grid:
            paths = [
                self.examples / self.subject.example_name(clean.files[place], None if goal < 0 else goal)
                for place, goal in zip(places.tolist(), target.tolist(), strict=True)
            ]
            _save(self.attacker, grid, paths, columns["distance"] <= known.to(device))
        return main, columns


def attack_batch(
    attacks: Attacks, read: Read, *, whole: bool = True, audit: Audit | None = None, keep_examples: int = 0
) -> Batch:
    """All of a batch's attacks, toward every target, go through the engine as one queue.

    Only a `whole` job knows its quantiles.
    """
    recipe, clean = attacks.recipe, attacks.clean(read)
    goals = torch.tensor([-1] * recipe.untargeted + list(recipe.targets), dtype=torch.long)
    pairs = torch.cartesian_prod(torch.arange(len(clean.images)), goals)
    image, target = pairs[pairs[:, 1] != clean.truth[pairs[:, 0]]].T
    truth, prediction = clean.truth[image], clean.logits.argmax(1)[image]
    examples: dict[int, np.ndarray] = {}

    def attack(rows: Tensor, known: Tensor, scope: Scope) -> tuple[Results, Columns]:
        places = image[rows]
        main, columns = attacks.chunk(clean, places, target[rows], known, scope)
        distance = columns["distance"].cpu()
        shown = (distance <= known) & (target[rows] < 0) & (distance > 0) & distance.isfinite()
        for row in shown.nonzero()[:, 0].tolist():
            if len(examples) < keep_examples or int(places[row]) in examples:
                examples[int(places[row])] = main.examples[row].cpu().numpy()
        return main, columns

    quantiles = reported_quantiles(target, truth, prediction) if whole and recipe.least else ()
    runner = attacks.runner(attack, len(image), quantiles, audit)
    runner.run()
    figures = runner.scope.figures
    challenged = [*figures.budgets, *figures.customary] if recipe.method == "auto" else []
    notes = {"findings": dict(runner.findings), "audit": runner.audit, "challenged": challenged}
    label = truth if attacks.subject.outputs else torch.full_like(truth, -1)
    table = as_table({"label": label, "prediction": prediction, "target": target} | runner.columns)
    table.insert(0, "file", [clean.files[place] for place in image.tolist()])
    return Batch(table.assign(loose=runner.loose), notes | runner.spot_check, examples)


def as_table(columns: Columns) -> pd.DataFrame:
    table = pd.DataFrame({name: values.numpy() for name, values in columns.items()})
    table = table.astype({name: float for name in table if name.startswith(("mse", "distance"))})
    for name in OPTIONAL.keys() & set(table):
        table[name] = table[name].astype("Int64").mask(table[name] < 0).astype(OPTIONAL[name])
    return table


def _attack_chunk(
    attacker: Attacker,
    recipe: AttackSet,
    scope: Scope,
    oracle: Callable[[Tensor], Any] | None,
    x: Tensor,
    logits: Tensor,
    truth: Tensor,
    target: Tensor,
) -> tuple[Columns, Results, Results | None]:
    """The measured columns, the results, and those of the 8-bit search if there was one."""
    targeted, prediction = target >= 0, logits.argmax(1)
    run = partial(attacker.run, x, targeted=targeted, logits=logits, scope=scope, seed=recipe.seed)

    label, wrong = target.where(targeted, truth), ~targeted & (prediction != truth)
    left = target.where(targeted, prediction) if recipe.prediction_change else label
    main = run(left, method=recipe.method, constraints=recipe.constraints)
    extra, grid = {}, None
    if recipe.eight_bit:
        on_the_grid = replace(recipe.constraints, quantize=True, levels=recipe.levels)
        grid = run(label, method=recipe.method, constraints=on_the_grid, guide=main)
        extra = {"distance_8bit": grid.distance, "mse_8bit": grid.mse(x)}
        # An 8-bit example is a float example too, and now and then it is the smaller.
        smaller = (grid.distance < main.distance) & ~wrong
        main.distance[smaller], main.examples[smaller] = grid.distance[smaller], grid.examples[smaller]
    mse = main.mse(x)
    if recipe.prediction_change:
        extra["mse_pc"] = mse.masked_fill(targeted, torch.nan)
    if oracle:
        erred = mse.where(_errs(oracle, attacker, main.examples), torch.inf)
        extra["mse_er"] = erred.masked_fill(_errs(oracle, attacker, x), 0.0).masked_fill(targeted, torch.nan)
    if recipe.pgd:
        extra["mse_pgd"] = run(label, method=recipe.pgd, constraints=recipe.constraints, scope=Scope()).mse(x)
    if attacker.diagnosis.random and recipe.untargeted:
        examples = pick(wrong, x, main.examples)  # those of a wrong answer only change the prediction
        problem = attacker.problem(x, logits, label, targeted)
        extra |= _calls(reaches(attacker, problem, examples, recipe.constraints, recipe.seed), targeted)
    columns = {
        "distance": main.distance.masked_fill(wrong, 0.0),
        "mse": mse.masked_fill(wrong, 0.0),
        "steps": main.steps.long(),
    }
    return columns | extra | _outcomes(attacker, main, grid, wrong), main, grid


def _calls(reach: Tensor, targeted: Tensor) -> Columns:
    """What single calls of a random model get, as `analysis.calls` reads it."""
    columns = {RIGHT_CHANCE: (reach != WRONG).float().mean(1)}
    columns |= {f"{REACH}{call}": values for call, values in enumerate(reach.T, 1)}
    return {name: values.masked_fill(targeted, torch.nan) for name, values in columns.items()}


def _outcomes(attacker: Attacker, main: Results, grid: Results | None, wrong: Tensor) -> dict[str, Tensor]:
    """The class that each example is given, and whether the 8-bit one still works as a JPEG; -1 if none."""

    def made(results: Results) -> Tensor:
        return results.distance.isfinite() & (results.distance > 0) & ~wrong

    columns = {"fooled_as": attacker.logits(main.examples).argmax(1).where(made(main), -1)}
    if grid and grid.examples.shape[1] in COLORS and grid.constraints.levels == LEVELS:
        levels = through_jpeg((grid.examples * 255).round().to(torch.uint8), SURVIVAL_QUALITY)
        holds = grid.problem.fooled(attacker.logits(as_float(levels, attacker.device)))
        columns["survives_jpeg"] = holds.long().where(made(grid), -1)
    return columns


def _errs(oracle: Callable[[Tensor], Any], attacker: Attacker, images: Tensor) -> Tensor:
    with torch.no_grad():
        truth = torch.as_tensor(oracle(images.clone())).to(images.device)
    if truth.shape[:1] != images.shape[:1]:
        raise InputError(
            f"Expected {len(images)} labels from the labelling function, got {tuple(truth.shape)}."
        )
    return attacker.logits(images).argmax(1) != (truth.argmax(1) if truth.ndim == 2 else truth)


def _save(attacker: Attacker, results: Results, paths: list[Path], wanted: Tensor) -> None:
    """Write the `wanted` examples, and put what the files hold before the model once more."""
    rows = (wanted & results.distance.isfinite() & (results.distance > 0)).nonzero()[:, 0]
    if not len(rows):
        return
    levels = results.constraints.levels
    whole = as_levels(results.examples[rows].cpu().numpy(), levels)
    read = np.stack(
        [save_exactly(paths[row], image) for row, image in zip(rows.tolist(), whole, strict=True)]
    )
    again, images = results.blank(rows), torch.from_numpy(from_stored(read, levels)).to(attacker.device)
    with attacker.holding(0):
        again.offer(again.rows, images - again.problem.x, passes=1)
    holds = again.distance.isfinite()
    if not holds.all():
        raise RuntimeError(
            f"{paths[int(rows[~holds][0])].name} does not fool the model after it is read back."
        )
