"""A model made ready for attack once, and then attacked batch after batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks import subspaces
from advdim.attacks.acceleration import Accelerated, accelerate, engine_for
from advdim.attacks.automatic import SEARCH_DRAWS, Automatic
from advdim.attacks.constraints import Constraints
from advdim.attacks.diagnosis import diagnose
from advdim.attacks.engine import Rule
from advdim.attacks.goal import linearize, margin
from advdim.attacks.hopskipjump import Hopping, HopSkipJump
from advdim.attacks.interception import averaged
from advdim.attacks.judge import AFFINE_MARGIN, DEEP_MARGIN, Judge
from advdim.attacks.ledger import Ledger
from advdim.attacks.pgd import PGD, Descent
from advdim.attacks.rowwise import State, size
from advdim.attacks.search import EFFORTS
from advdim.attacks.simba import Probing, SimBA
from advdim.attacks.square import Square, Squares
from advdim.attacks.starts import from_other_classes
from advdim.errors import InputError, choose
from advdim.models.contract import Logits, Model, evaluating, in_float32, scores_of

Method = str | PGD | SimBA | Square | HopSkipJump | Callable[..., Tensor]
NAMED: dict[str, Method] = {
    "auto": "auto",
    "pgd": PGD(),
    "simba": SimBA(),
    "square": Square(),
    "hopskipjump": HopSkipJump(),
}
TRIM_QUERIES = 8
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


class _AsModule(torch.nn.Module):
    """What an outside attack is handed: a module that returns logits, as other libraries expect."""

    def __init__(self, logits: Logits, device: torch.device) -> None:
        super().__init__()
        self.logits = logits
        self.anchor = torch.nn.Parameter(torch.empty(0, device=device))  # they read the device from it
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(images)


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
            if len(rows):
                self._dispatch(ledger, rows, method, effort, spot_queries)
            # Off the grid, the search starts from the rounded image, and distance counts from the real one.
            off = ~on_grid & ledger.distance.isfinite()
            ledger.distance[off] = size(ledger.examples[off] - images[off], constraints.norm)
            return ledger

    def _differentiable(self, model: Logits) -> Logits:
        model = self.diagnosis.surrogate or model
        return averaged(model, SEARCH_DRAWS) if self.random else model

    def _dispatch(self, ledger: Ledger, rows: Tensor, method: Method, effort: str, spot_queries: int) -> None:
        constraints, problem = ledger.constraints, ledger.part(rows)

        def solve(rule: Rule, model: Logits, part: State, at: Tensor, capture: bool = False) -> State:
            found = self.engine.solve(rule, model, part, capture=capture)
            ledger.steps[at] += found["steps"]
            return found

        def trim(halvings: int) -> None:
            held = rows[ledger.distance[rows].isfinite()]
            ledger.offer(
                held, self.judge.along_ray(ledger.part(held), ledger.delta(held), constraints, 0, 1, halvings)
            )
            ledger.steps[held] += halvings

        if isinstance(method, str):
            auto = Automatic(
                self.diagnosis,
                self.engine,
                self.fast,
                self.reference,
                EFFORTS[effort],
                self.probe,
                spot_queries,
            )
            auto(ledger, rows)
        elif isinstance(method, PGD):
            if "no_gradient" in self.diagnosis.findings:
                raise InputError("The model gives no gradient, which PGD needs. Use method 'auto'.")
            rule = Descent(method, constraints)
            # The error of bfloat16 is as large as several of PGD's steps.
            model = self.reference if self.fast.precision == "bfloat16" else self.fast.model
            found = solve(rule, self._differentiable(model), problem, rows, not self.diagnosis.findings)
            ledger.steps[rows] -= 1  # the last pass only looks
            ledger.offer_or_lengthen(rows, found["best"], found["distance"].isfinite())
            if method.bisect:
                trim(12)
        elif isinstance(method, SimBA):
            shape = problem["x"].shape[1:]
            basis = constraints.subspace or subspaces.dct(shape, min(shape.numel(), method.queries // 2))
            probing = Probing(method, constraints, basis.to(self.device), method.queries - TRIM_QUERIES)
            found = solve(probing, self.reference, problem, rows)
            ledger.offer(rows, found["best"], found["distance"].isfinite())
            trim(TRIM_QUERIES)
        elif isinstance(method, Square):
            found = solve(Squares(constraints, method.queries), self.reference, problem, rows)
            ledger.offer(rows, found["best"], found["distance"].isfinite())
        elif isinstance(method, HopSkipJump):
            from_other_classes(ledger, rows, self.probe)
            ledger.steps[rows] += 11
            rows = rows[ledger.distance[rows].isfinite()]
            hopping = Hopping(constraints, method.queries - 11, self.engine.slots)
            found = solve(hopping, self.reference, ledger.part(rows) | {"origin": ledger.delta(rows)}, rows)
            ledger.offer(rows, found["best"])
        else:
            self._outside(ledger, rows, method)

    def _outside(self, ledger: Ledger, rows: Tensor, method: Callable[..., Tensor]) -> None:
        model = _AsModule(self._differentiable(self.reference), self.device)
        for targeted in (False, True):
            chosen = rows[(ledger.problem["sign"][rows] < 0) == targeted]
            for batch in chosen.split(self.engine.slots) if len(chosen) else ():
                x, label = ledger.problem["x"][batch], ledger.problem["label"][batch]
                with torch.enable_grad():
                    output = method(model, x.clone(), label, **({"targeted": True} if targeted else {}))
                examples = scores_of(output).detach().to(x)
                if examples.shape != x.shape:
                    raise InputError(
                        f"Expected the attack to return {tuple(x.shape)}, got {tuple(examples.shape)}."
                    )
                delta = examples.nan_to_num() - x
                # Other attacks stop on the boundary itself, short of our margin. A real miss stays a miss.
                near = self.judge.fooled(ledger.constraints.point(x, delta * 1.03), ledger.part(batch))
                ledger.offer(batch, delta)
                ledger.offer_or_lengthen(batch, delta, near)
