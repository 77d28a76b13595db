"""A model made ready for attack once, and then attacked batch after batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks import blackbox, outside
from advdim.attacks.acceleration import Accelerated, accelerate, engine_for
from advdim.attacks.automatic import SEARCH_DRAWS, Automatic
from advdim.attacks.constraints import Constraints
from advdim.attacks.diagnosis import diagnose
from advdim.attacks.goal import linearize, margin
from advdim.attacks.hopskipjump import HopSkipJump
from advdim.attacks.interception import averaged
from advdim.attacks.judge import AFFINE_MARGIN, DEEP_MARGIN, Judge
from advdim.attacks.ledger import Ledger
from advdim.attacks.pgd import PGD, Descent
from advdim.attacks.rowwise import size
from advdim.attacks.search import EFFORTS
from advdim.attacks.simba import SimBA
from advdim.attacks.square import Square
from advdim.errors import InputError, choose
from advdim.models.contract import Logits, Model, evaluating, in_float32

Method = str | PGD | SimBA | Square | HopSkipJump | Callable[..., Tensor]
NAMED: dict[str, Method] = {
    "auto": "auto",
    "pgd": PGD(),
    "simba": SimBA(),
    "square": Square(),
    "hopskipjump": HopSkipJump(),
}
PROBE_SEED = 0x5EED_D1A6  # not a seed that people use, or the probe's noise could be their own first image


def resolve_method(method: Method, constraints: Constraints) -> Method:
    """The method itself, once it is known to support the constraints."""
    if isinstance(method, str):
        method = NAMED[choose("method", method, NAMED)]
    name = type(method).__name__
    norms = {PGD: ("l2",), SimBA: ("l2",), Square: ("l2", "linf"), HopSkipJump: ("l2", "linf")}.get(
        type(method)
    )
    if norms and constraints.norm not in norms:
        raise InputError(
            f"{name} works in {' and '.join(norms)}, not in {constraints.norm}. Use method 'auto'."
        )
    if isinstance(method, PGD | Square | HopSkipJump) and constraints.coupled and constraints.box:
        raise InputError(
            f"{name} clips, which would leave this subspace. Use 'auto' or 'simba', or box=False."
        )
    if getattr(method, "queries", 100) < 50:
        raise InputError(f"{name} needs a budget of at least 50 queries.")
    return method


class Attacker:
    """`probe` holds a few clean images, and `attacks` is the size of the whole job."""

    def __init__(self, model: Model, probe: Tensor, *, attacks: int, batch_size: int | None = None) -> None:
        self.device, self.probe, self.attacks = probe.device, probe, attacks
        with torch.inference_mode(False):
            self.model = in_float32(model, self.device)
        with self.holding(PROBE_SEED), devices.true_float32():
            self.diagnosis = diagnose(self.model, probe)
        self.reference = self.diagnosis.wrap(self.model)
        self.engine = engine_for(self.diagnosis, probe[0])
        self.engine.slots = batch_size or self.engine.slots
        self.random = "random" in self.diagnosis.findings
        share = AFFINE_MARGIN if self.diagnosis.affine else DEEP_MARGIN
        self.judge = Judge(self.reference, self.engine, share, self.diagnosis.jitter, self.random)

    @contextmanager
    def holding(self, seed: int) -> Iterator[None]:
        """Eval mode and our own random stream, whatever context the caller is in."""
        with (
            torch.inference_mode(False),
            torch.autocast(self.device.type, enabled=False),
            torch.no_grad(),
            evaluating(self.model),
            devices.seeded(seed, self.device),
        ):
            yield

    @cached_property
    def fast(self) -> Accelerated:
        with self.holding(0):
            return accelerate(self.model, self.diagnosis, self.probe, self.engine, self.attacks)

    def logits(self, images: Tensor) -> Tensor:
        with self.holding(0):
            return self.judge.logits(images)

    def margin_gradients(self, images: Tensor, label: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The margin of `label` (by default the prediction), (N,), and its gradient, like `images`."""

        def one(rows: Tensor) -> tuple[Tensor, Tensor]:
            logits, gradient = linearize(self._differentiable(self.reference), images[rows])
            goal = {
                "label": logits.argmax(1) if label is None else label[rows],
                "sign": logits.new_ones(len(rows)),
            }
            return margin(logits, goal), gradient(lambda z: margin(z, goal))

        with self.holding(0):
            parts = self.engine.retrying(
                lambda: [one(rows) for rows in torch.arange(len(images)).split(self.engine.slots)]
            )
        return torch.cat([m for m, _ in parts]), torch.cat([g for _, g in parts])

    def run(
        self,
        images: Tensor,
        label: Tensor,
        targeted: Tensor,
        *,
        logits: Tensor,
        method: Method,
        constraints: Constraints,
        effort: str = "default",
        seed: int = 0,
        spot_queries: int = 0,
        guide: Ledger | None = None,
    ) -> Ledger:
        """Leave `label`, or reach it where `targeted`. `logits` are those of the clean images."""
        method = resolve_method(method, constraints)
        if constraints.subspace:
            if constraints.subspace.dimension != images[0].numel():
                given = constraints.subspace.dimension
                raise InputError(
                    f"The subspace lies in {given} dimensions, the images in {images[0].numel()}."
                )
            constraints = replace(constraints, subspace=constraints.subspace.to(self.device))
        with self.holding(seed):
            x = constraints.point(images, torch.zeros_like(images))
            on_grid = size(x - images, "linf") < 1e-6
            if not on_grid.all():
                if constraints.subspace:
                    raise InputError("quantize=True inside a subspace needs 8-bit images to start from.")
                logits = self.judge.logits(x)
            problem = {"x": x, "label": label, "sign": 1.0 - 2.0 * targeted, "logits": logits}
            problem["safety"] = self.judge.safety(logits)
            ledger = Ledger(problem, constraints, self.judge)
            ledger.distance[((logits.argmax(1) == label) == targeted)] = 0.0
            ledger.offer(ledger.rows, torch.zeros_like(x), ledger.distance.isinf() & self.random)
            rows = ledger.rows[ledger.distance.isinf()]
            if len(rows) and isinstance(method, str):
                Automatic(self.diagnosis, self.fast.at(effort), EFFORTS[effort], self.probe, spot_queries)(
                    ledger, rows, guide
                )
            elif len(rows):
                self._dispatch(ledger, rows, method, spot_queries)
            # Off the grid, the search starts from the rounded image, and distance counts from the real one.
            off = ~on_grid & ledger.distance.isfinite()
            ledger.distance[off] = size(ledger.examples[off] - images[off], constraints.norm)
            return ledger

    def _differentiable(self, model: Logits) -> Logits:
        model = self.diagnosis.surrogate or model
        return averaged(model, SEARCH_DRAWS) if self.random else model

    def _dispatch(self, ledger: Ledger, rows: Tensor, method: Any, spot_queries: int) -> None:
        if isinstance(method, PGD):
            self._descend(ledger, rows, method)
        elif isinstance(method, SimBA):
            blackbox.simba(ledger, rows, method)
        elif isinstance(method, Square):
            blackbox.square(ledger, rows, method.queries)
        elif isinstance(method, HopSkipJump):
            blackbox.hop(ledger, rows, method.queries, self.probe)
        else:
            outside.run(ledger, rows, method, self._differentiable(self.reference))
        # The distances stay those of the method that was asked for.
        if spot_queries and blackbox.spot_check(ledger, rows, spot_queries, keep=False):
            ledger.findings["outdone"] = len(rows)

    def _descend(self, ledger: Ledger, rows: Tensor, method: PGD) -> None:
        if "no_gradient" in self.diagnosis.findings:
            raise InputError("The model gives no gradient, which PGD needs. Use method 'auto'.")
        # The error of bfloat16 is as large as several of PGD's steps.
        model = self._differentiable(
            self.fast.exact if self.fast.precision == "bfloat16" else self.fast.model
        )
        found = ledger.solve(
            rows, Descent(method, ledger.constraints), model, capture=self.diagnosis.ordinary
        )
        ledger.steps[rows] -= 1  # the last pass only looks
        ledger.offer_or_lengthen(rows, found["best"], found["distance"].isfinite())
        if method.bisect:
            ledger.trim(rows, 12)
