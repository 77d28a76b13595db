"""A model made ready for attack once, and then attacked batch after batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.algorithms.registry import Method, resolve_method
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.diagnostics.diagnosis import diagnose
from advdim.attacks.diagnostics.randomness import averaged
from advdim.attacks.diagnostics.repairs import Gradient
from advdim.attacks.engine.queue import Engine
from advdim.attacks.engine.sizes import batch_sizes, slots_for
from advdim.attacks.engine.stepping import Network
from advdim.attacks.goal import Goal, MultiLabelProblem, Problem, linearize
from advdim.attacks.inputs import as_float
from advdim.attacks.judging.results import Results
from advdim.attacks.judging.verification import AFFINE_MARGIN, DEEP_MARGIN, Verifier
from advdim.attacks.rowwise import size
from advdim.attacks.speedups.copies import Copies, copies_of
from advdim.attacks.strategy.spot_check import outdone
from advdim.attacks.strategy.stages import Scope, auto, to_8_bits
from advdim.errors import InputError
from advdim.models.adapters import adapted
from advdim.models.contract import Model, evaluating

PROBE_SEED = 0x5EED_D1A6  # not a seed that people use, or the probe's noise could be their own first image
CLEAN_DRAWS, CLOSE_DRAWS = 16, 256  # over which a random model's logits are averaged; more in a close race
CLOSE = 1.0  # deviations of one draw, which are four of the first mean
OFF_GRID = 1e-6  # an image this near to an 8-bit one is that one


class Attacker:
    """`probe` holds a clean image, and `attacks` is the size of the whole job."""

    def __init__(
        self,
        model: Model,
        probe: Tensor,
        *,
        attacks: int,
        batch_size: int | None = None,
        multi_label: bool = False,
    ) -> None:
        self.device, self.probe, self.attacks = probe.device, probe, attacks

        def engine_for(activations: int) -> Engine:
            return Engine(
                batch_sizes(self.device, batch_size or slots_for(self.device, activations, probe[0], attacks))
            )

        self.model = adapted(model, probe)
        with self.holding(PROBE_SEED):
            self.diagnosis, self.engine = diagnose(self.model, probe[:1], engine_for, multi_label=multi_label)
        self.reference = Network(self.diagnosis.wrap(self.model))
        share = AFFINE_MARGIN if self.diagnosis.affine else DEEP_MARGIN
        self.verifier = Verifier(share, self.diagnosis.jitter, self.diagnosis.random)

    @contextmanager
    def holding(self, seed: int) -> Iterator[None]:
        """Eval mode, true float32 and our own random stream, whatever context the caller is in."""
        with (
            torch.inference_mode(False),
            torch.autocast(self.device.type, enabled=False),
            torch.no_grad(),
            evaluating(self.model),
            devices.true_float32(),
            devices.seeded(seed, self.device),
        ):
            yield

    @cached_property
    def copies(self) -> Copies:
        with self.holding(0):
            return copies_of(self.model, self.diagnosis, self.engine, self.attacks)

    def speedups(self) -> dict[str, str | bool]:
        """Those that the searches so far have used."""
        counts = self.engine.counts
        halved = next((name for name in ("float16", "bfloat16") if counts[name]), "float32")
        return {
            "search_precision": halved,
            "cuda_graphs": counts["replayed"] > 0,
            "compiled": counts["compiled"] > 0,
        }

    def logits(self, images: Tensor) -> Tensor:
        with self.holding(0):
            if not self.diagnosis.random:
                return self.engine.map(self.reference, images)
            logits = self.engine.map(averaged(self.reference, CLEAN_DRAWS), images)
            first, second = logits.topk(2).values.T
            close = (first - second < CLOSE * self.diagnosis.deviation).nonzero()[:, 0]
            if len(close):
                logits[close] = self.engine.map(averaged(self.reference, CLOSE_DRAWS), images[close])
            return logits

    def clean_logits(self, images: Tensor, *, box: bool = True) -> Tensor:
        """Of any number of images as the caller holds them, and on their device."""

        def in_batches() -> Tensor:
            batches = (as_float(part, self.device, box=box) for part in images.split(self.engine.slots))
            return torch.cat([self.logits(batch).to(images.device) for batch in batches])

        return self.engine.retrying(in_batches)

    def margin_gradients(self, images: Tensor, label: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The margin of `label` (by default the prediction), (N,), and its gradient, like `images`."""
        logits, model = self.logits(images), self.diagnosis.surrogate or self.reference
        goal = Goal(logits.argmax(1) if label is None else label, logits.new_ones(len(images)))
        with self.holding(0):
            weights = goal.against(goal.rivals(logits))
            return goal.margin(logits), self.engine.map(
                lambda x, w: linearize(model, x)[1](w), images, weights
            )

    def problem(self, x: Tensor, logits: Tensor, label: Tensor, targeted: Tensor) -> Problem:
        """`label` is (N,), or (N, labels) of 0 and 1."""
        sign = torch.where(targeted, -1.0, 1.0)
        if label.ndim == 1:
            return Problem(label, sign, x, logits, self.verifier.safety(logits, label))
        turns = torch.cat([sign[:, None], 1.0 - 2.0 * label], 1)
        all_right = torch.zeros_like(label[:, 0])
        safety = self.verifier.safety(logits * turns, all_right)
        return MultiLabelProblem(all_right, sign, x, logits, safety, turns)

    def run(
        self,
        images: Tensor,
        label: Tensor,
        targeted: Tensor,
        *,
        logits: Tensor,
        method: Method,
        constraints: Constraints,
        scope: Scope,
        seed: int = 0,
        guide: Results | None = None,
    ) -> Results:
        """Leave `label`, or reach it where `targeted`. `logits` are those of the clean images.

        `guide` holds float examples of the same problems, for an 8-bit search to start from.
        """
        attack = resolve_method(method, constraints)
        if attack and attack.needs_gradient and self.diagnosis.gradient is Gradient.MISSING:
            name = type(attack).__name__
            raise InputError(f"The model gives no gradient, which {name} needs. Use method 'auto'.")
        if attack and label.ndim > 1 and not attack.takes_multi_hot:
            raise InputError("An attack of your own takes class indices, not multi-hot labels.")
        constraints = self._fitted(constraints, images, None if attack else scope)
        with self.holding(seed), self.engine.graphs.kept():
            x = constraints.point(images, images.new_zeros(())) if constraints.quantize else images
            rounded = (
                size(x - images, "linf") > OFF_GRID if constraints.quantize else torch.zeros_like(targeted)
            )
            if rounded.any():
                if constraints.subspace:
                    raise InputError("quantize=True inside a subspace needs 8-bit images to start from.")
                logits = self.logits(x)
            results = Results(self.problem(x, logits, label, targeted), constraints, self)
            results.distance[results.problem.fooled(logits)] = 0.0
            if self.diagnosis.random:  # its mean may be right while most draws are not
                rows = results.missing(results.rows)
                results.offer(rows, torch.zeros_like(x[rows]), passes=1)

            rows = results.missing(results.rows)
            if len(rows) and attack:
                attack.run(results, rows)
                if scope.spot_check and not guide and outdone(results, rows):
                    results.findings["outdone"] = len(rows)
                results.loose = self.diagnosis.blind or "outdone" in results.findings
            elif len(rows) and guide:
                to_8_bits(results, rows, scope, guide)
            elif len(rows):
                auto(results, rows, scope)
            results.remeasure(images, results.rows[rounded])
            return results

    def _fitted(self, constraints: Constraints, images: Tensor, scope: Scope | None) -> Constraints:
        """To this device and, for the strategy that has this `scope`, to the model and the question."""
        if subspace := constraints.subspace:
            if subspace.dimension != (values := images[0].numel()):
                raise InputError(
                    f"The subspace lies in {subspace.dimension} dimensions, the images in {values}."
                )
            return replace(constraints, subspace=subspace.to(self.device))
        if scope and constraints == Constraints():
            constraints = Constraints(stairs=self.diagnosis.stairs)
        if scope and not scope.figures.least:
            constraints = replace(constraints, enough=min(scope.figures.budgets))
        return constraints
