"""`method="auto"`: the search, and then the remedies that its own results call for."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.acceleration import Accelerated
from advdim.attacks.coupled import Coupled
from advdim.attacks.diagnosis import Diagnosis
from advdim.attacks.engine import Engine, Rule
from advdim.attacks.geometry import Euclidean, Stairs
from advdim.attacks.hopskipjump import Hopping
from advdim.attacks.interception import averaged
from advdim.attacks.ledger import Ledger
from advdim.attacks.rowwise import State, scaled, unit
from advdim.attacks.search import EFFORTS, Effort, Search, geometry_for
from advdim.attacks.square import Squares
from advdim.attacks.starts import from_other_classes
from advdim.models.contract import Logits

# A linear model's passes are cheap, and its optimum is within reach.
AFFINE = Effort(40, 1500, 100, tolerance=1e-4, exhaustive=True)
PLAUSIBLE = (0.25, 25.0)  # distance found over distance predicted by the first gradient, on ordinary networks
SEARCH_DRAWS = 8
FREE_QUERIES = 10_000
SPOT_IMAGES, SPOT_SHARE, SPOT_RADIUS = 3, 0.04, 0.9


@dataclass(frozen=True)
class Automatic:
    diagnosis: Diagnosis
    engine: Engine
    fast: Accelerated
    reference: Logits
    effort: Effort
    spare: Tensor  # images to start from, besides the batch's own
    spot_queries: int  # the least that the spot check spends on each of its images

    def __call__(self, ledger: Ledger, rows: Tensor) -> None:
        findings, constraints = self.diagnosis.findings, ledger.constraints
        if "no_gradient" in findings:
            self._gradient_free(ledger, rows)
            return
        predicted = self._search(ledger, rows, self._rule(ledger))
        if self.diagnosis.affine:
            return

        rough = rows[predicted.isnan() & ledger.distance[rows].isfinite()]
        if len(rough):  # come back along the ray, and search again from there
            ledger.offer(
                rough, ledger.judge.along_ray(ledger.part(rough), ledger.delta(rough), constraints, 0, 1, 8)
            )
            again = replace(self._rule(ledger), effort=replace(EFFORTS["default"], rivals=0))
            self._search(ledger, rough, again, origin=ledger.delta(rough))

        suspect = ledger.distance[rows].isinf() | ("ranked" in findings)
        if constraints.norm == "l2" and not (
            constraints.quantize or constraints.subspace or self.diagnosis.stairs
        ):
            ratio = ledger.distance[rows] / predicted
            farther = torch.where(
                ledger.problem["sign"][rows] < 0, 4.0, 1.0
            )  # a target lies well past the nearest class
            suspect |= ((ratio < PLAUSIBLE[0]) | (ratio > PLAUSIBLE[1] * farther)) & (
                ledger.distance[rows] > 0
            )
        if suspect.any():
            ledger.findings["no_room" if constraints.subspace else "poor_fit"] = int(suspect.sum())
            self._remedies(ledger, rows[suspect])
            lost = rows[ledger.distance[rows].isinf()]
            if len(lost) and not constraints.subspace:
                self._gradient_free(ledger, lost)
        if self._spot_check(ledger, rows):
            ledger.findings["spot_check"] = len(rows)
            self._remedies(ledger, rows[~suspect])
            if self._spot_check(ledger, rows):
                self._gradient_free(ledger, rows)

    def _rule(self, ledger: Ledger) -> Search:
        constraints, stairs = ledger.constraints, self.diagnosis.stairs
        geometry = geometry_for(constraints)
        if stairs and constraints.norm == "l2" and not (constraints.quantize or constraints.subspace):
            geometry = Stairs(constraints, *stairs)
        if isinstance(geometry, Coupled) and self.diagnosis.affine:
            geometry = replace(geometry, iterations=120)
        if "random" in self.diagnosis.findings:
            return Search(geometry, replace(self.effort, steps=self.effort.steps + 60), keep_from=0.9)
        if not self.diagnosis.affine:
            return Search(geometry, self.effort)
        # Only these two can tell a tie between rivals from a straight way; the others always take it all.
        return Search(
            geometry, AFFINE if isinstance(geometry, Euclidean | Coupled) else replace(AFFINE, bent_steps=120)
        )

    def _solve(self, ledger: Ledger, rows: Tensor, rule: Rule, model: Logits, **extra: Tensor) -> State:
        capture = model is self.fast.model and not self.diagnosis.findings and not ledger.constraints.coupled
        found = self.engine.solve(rule, model, ledger.part(rows) | extra, capture=capture)
        ledger.steps[rows] += found["steps"]
        return found

    def _search(self, ledger: Ledger, rows: Tensor, rule: Search, **extra: Tensor) -> Tensor:
        """Search, land on the user's own model where need be, and verify. Returns the linear prediction."""
        exact = self.diagnosis.surrogate or self.reference
        model = self.diagnosis.surrogate or self.fast.model
        if "random" in self.diagnosis.findings:
            found = self._solve(ledger, rows, rule, averaged(model, SEARCH_DRAWS), **extra)
            claimed = found["distance"].isfinite()
            ledger.offer_or_lengthen(rows, found["best"], claimed)
            return found["fit"]

        found = self._solve(ledger, rows, rule, model, **extra)
        again = found["distance"].isfinite()
        if self.fast.precision == "float32":
            again = ledger.offer(rows, found["best"], again)
        if again.any():
            begin = 1.0 if self.fast.precision == "float32" else 0.8
            landing = Search(rule.geometry, replace(rule.effort, rivals=0), begin=begin)
            with devices.true_float32():
                landed = self._solve(ledger, rows[again], landing, exact, origin=found["best"][again])
            ledger.offer_or_lengthen(rows[again], landed["best"], landed["distance"].isfinite())
            lost = again & ledger.distance[rows].isinf()
            ledger.offer_or_lengthen(rows, found["best"], lost)
        return found["fit"]

    def _remedies(self, ledger: Ledger, rows: Tensor) -> None:
        if not len(rows):
            return
        constraints, rule = ledger.constraints, self._rule(ledger)
        x = ledger.problem["x"][rows]

        def noise() -> Tensor:
            known = ledger.delta(rows).flatten(1).norm(dim=1)
            length = known.where(known > 0, 0.1 * x[0].numel() ** 0.5)
            room = constraints.room(x)
            start = scaled(unit(constraints.project(torch.randn_like(x))), length)
            return start if constraints.coupled else start.clamp(room["low"], room["high"])

        if constraints.subspace:  # a small subspace often holds no example at all, so one restart must do
            self._search(ledger, rows, replace(rule, effort=replace(rule.effort, forget=0.6)), origin=noise())
            return
        long = Effort(30 / rule.geometry.patience, 220 / rule.geometry.patience, rivals=2)
        bold = replace(rule, effort=replace(long, forget=0.6))
        self._search(ledger, rows, replace(bold, blur=1.0), origin=noise())
        self._search(ledger, rows, bold, origin=noise())
        other = Ledger(ledger.problem, constraints, ledger.judge)
        from_other_classes(other, rows, self.spare)
        started = rows[other.distance[rows].isfinite()]
        if len(started):
            ledger.offer(started, other.delta(started))
            self._search(ledger, started, bold, origin=other.delta(started))
        held = rows[ledger.distance[rows].isfinite()]
        if len(held):
            self._search(
                ledger, held, replace(rule, effort=replace(long, forget=0.15)), origin=ledger.delta(held)
            )

    def _gradient_free(self, ledger: Ledger, rows: Tensor) -> None:
        constraints = ledger.constraints
        if constraints.norm in ("l2", "linf"):
            found = self._solve(ledger, rows, Squares(constraints, FREE_QUERIES // 4), self.reference)
            ledger.offer_or_lengthen(rows, found["best"], found["distance"].isfinite())
        from_other_classes(ledger, rows, self.spare)
        rows = rows[ledger.distance[rows].isfinite()]
        if len(rows):
            rule = Hopping(constraints, FREE_QUERIES, self.engine.slots)
            found = self._solve(ledger, rows, rule, self.reference, origin=ledger.delta(rows))
            ledger.offer_or_lengthen(rows, found["best"])

    def _spot_check(self, ledger: Ledger, rows: Tensor) -> bool:
        """Whether random search fools the most robust-looking images well inside their reported distance."""
        constraints = ledger.constraints
        distance = ledger.distance[rows].nan_to_num(posinf=0.0)
        rows = rows[distance.topk(min(SPOT_IMAGES, int((distance > 0).sum()))).indices]
        # A query costs half a gradient, so this share of the steps is 2% of the time.
        queries = max(self.spot_queries, min(300, int(SPOT_SHARE * ledger.steps.sum()) // SPOT_IMAGES))
        if queries < 8 or not len(rows):
            return False
        before = ledger.distance[rows]
        length = ledger.delta(rows).flatten(1).norm(dim=1) if constraints.norm != "linf" else before
        sphere = replace(constraints, norm="linf" if constraints.norm == "linf" else "l2")
        problem = ledger.part(rows) | {"radius": SPOT_RADIUS * length}
        found = self.engine.solve(Squares(sphere, queries), self.reference, problem)
        ledger.offer(rows, found["best"], found["distance"].isfinite())
        ledger.spot_checked, ledger.spot_queries = len(rows), queries * len(rows)
        return bool((ledger.distance[rows] < before).any())
