"""A model made ready for attack once, and then attacked batch after batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.algorithms.registry import Method, resolve_method
from advdim.attacks.auto import Scope, auto
from advdim.attacks.budgeted import within_budgets
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.diagnostics.audit import spot_check
from advdim.attacks.diagnostics.diagnosis import diagnose
from advdim.attacks.engine.copies import Copies, copies_of
from advdim.attacks.engine.queue import Engine, batch_sizes, slots_for
from advdim.attacks.engine.results import Results
from advdim.attacks.engine.stepping import Network
from advdim.attacks.engine.verification import AFFINE_MARGIN, DEEP_MARGIN, Verifier
from advdim.attacks.goal import Goal, linearize
from advdim.attacks.rowwise import size
from advdim.errors import InputError
from advdim.models.adapters import adapted
from advdim.models.contract import Model, evaluating

PROBE_SEED = 0x5EED_D1A6  # not a seed that people use, or the probe's noise could be their own first image
OFF_GRID = 1e-6  # an image this near to an 8-bit one is that one


class Attacker:
    """`probe` holds a clean image, and `attacks` is the size of the whole job."""

    def __init__(self, model: Model, probe: Tensor, *, attacks: int, batch_size: int | None = None) -> None:
        self.device, self.probe, self.attacks = probe.device, probe, attacks

        def engine_for(activations: int) -> Engine:
            return Engine(
                batch_sizes(self.device, batch_size or slots_for(self.device, activations, probe[0], attacks))
            )

        self.model = adapted(model, probe)
        with self.holding(PROBE_SEED):
            self.diagnosis, self.engine = diagnose(self.model, probe[:1], engine_for)
        self.reference = Network(self.diagnosis.wrap(self.model))
        share = AFFINE_MARGIN if self.diagnosis.affine else DEEP_MARGIN
        self.verifier = Verifier(share, self.diagnosis.jitter, "random" in self.diagnosis.findings)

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

    def logits(self, images: Tensor) -> Tensor:
        with self.holding(0):
            return self.engine.map(
                lambda x: torch.stack(self.verifier.draws(self.reference, x)).mean(0), images
            )

    def margin_gradients(self, images: Tensor, label: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The margin of `label` (by default the prediction), (N,), and its gradient, like `images`."""
        logits, model = self.logits(images), self.diagnosis.surrogate or self.reference
        goal = Goal(logits.argmax(1) if label is None else label, logits.new_ones(len(images)))
        with self.holding(0):
            weights = goal.against(goal.rivals(logits))
            return goal.margin(logits), self.engine.map(
                lambda x, w: linearize(model, x)[1](w), images, weights
            )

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
        """Leave `label`, or reach it where `targeted`. `logits` are those of the clean images."""
        attack = resolve_method(method, constraints)
        if attack and attack.needs_gradient and "no_gradient" in self.diagnosis.findings:
            raise InputError(
                f"The model gives no gradient, which {type(attack).__name__} needs. Use method 'auto'."
            )
        if subspace := constraints.subspace:
            if subspace.dimension != (values := images[0].numel()):
                raise InputError(
                    f"The subspace lies in {subspace.dimension} dimensions, the images in {values}."
                )
            constraints = replace(constraints, subspace=subspace.to(self.device))
        with self.holding(seed):
            x = constraints.point(images, images.new_zeros(())) if constraints.quantize else images
            rounded = (
                size(x - images, "linf") > OFF_GRID if constraints.quantize else torch.zeros_like(targeted)
            )
            if rounded.any():
                if subspace:
                    raise InputError("quantize=True inside a subspace needs 8-bit images to start from.")
                logits = self.logits(x)
            if not attack and constraints == Constraints():
                constraints = Constraints(stairs=self.diagnosis.stairs)
            results = Results(self.verifier.problem(x, logits, label, targeted), constraints, self)
            results.distance[(logits.argmax(1) == label) == targeted] = 0.0
            if self.verifier.random:  # its mean may be right while most draws are not
                rows = results.missing(results.rows)
                results.offer(rows, torch.zeros_like(x[rows]), passes=1)
            rows = results.missing(results.rows)
            if len(rows) and attack:
                attack.run(results, rows)
                if scope.spot_check and not guide and spot_check(results, rows, keep=False):
                    results.findings["outdone"] = len(rows)
            elif len(rows):
                if scope.least:
                    auto(results, rows, scope, guide)
                if scope.budgets and not guide:
                    within_budgets(results, rows, scope)
            results.remeasure(images, results.rows[rounded])
            return results
