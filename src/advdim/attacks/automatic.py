"""`method="auto"`: the search, and then the remedies that its own results call for."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks import blackbox
from advdim.attacks.acceleration import Accelerated
from advdim.attacks.coupled import Coupled
from advdim.attacks.diagnosis import Diagnosis
from advdim.attacks.geometry import Euclidean, Grid, Stairs
from advdim.attacks.goal import margin
from advdim.attacks.interception import averaged
from advdim.attacks.ledger import Ledger
from advdim.attacks.rowwise import State, scaled, unit
from advdim.attacks.search import EFFORTS, Effort, Search, geometry_for
from advdim.attacks.starts import from_other_classes

# A linear model's passes are cheap, and its optimum is within reach.
AFFINE = Effort(40, 1500, 100, tolerance=1e-4, exhaustive=True)
PLAUSIBLE = (0.25, 25.0)  # distance found over distance predicted by the first gradient, on ordinary networks
NARROW = 2.0  # margins under this many times the error of reduced precision are searched in float32
RARE = 0.2  # share of suspect images, above which one that is not cleared casts doubt on all
AGREEMENT = (0.85, 2.0)  # a restart's distance over the first
GRID_BEGIN = 0.75
SEARCH_DRAWS = 8
FREE_QUERIES = 10_000


@dataclass(frozen=True)
class Automatic:
    diagnosis: Diagnosis
    fast: Accelerated
    effort: Effort
    spare: Tensor  # images to start from, besides the batch's own
    spot_queries: int  # the least that the spot check spends on each of its images

    def __call__(self, ledger: Ledger, rows: Tensor, guide: Ledger | None = None) -> None:
        """`guide` holds float examples of the same problems, for an 8-bit search to start from."""
        if "no_gradient" in self.diagnosis.findings:
            self._gradient_free(ledger, rows)
            blackbox.spot_check(ledger, rows, self.spot_queries)
            return
        rule = self._rule(ledger)
        if isinstance(rule.geometry, Grid) and self.diagnosis.ordinary and not self.diagnosis.affine:
            self._from_floats(ledger, rows, rule, guide)
        predicted, logits = torch.ones_like(ledger.distance), ledger.problem["logits"]
        error = self.fast.logit_error * logits.abs().amax(1)
        narrow = (margin(logits, ledger.problem) < NARROW * error)[rows]
        self._first_searches(ledger, rows[~narrow], predicted)
        replace(self, fast=self.fast.in_float32())._first_searches(ledger, rows[narrow], predicted)

        suspect = self._suspect(ledger, rows, predicted[rows])
        inside = ledger.constraints.subspace is not None
        if suspect.any():
            ledger.findings["no_room" if inside else "poor_fit"] = int(suspect.sum())
            suspect = self._unconfirmed(ledger, rows, suspect)
            self._remedies(ledger, rows[suspect])
            lost = rows[ledger.distance[rows].isinf()]
            if len(lost) and not inside:
                self._gradient_free(ledger, lost)
        if blackbox.spot_check(ledger, rows, self.spot_queries):
            ledger.findings["spot_check"] = len(rows)
            self._remedies(ledger, rows[~suspect])
            if blackbox.spot_check(ledger, rows, self.spot_queries):
                self._gradient_free(ledger, rows)

    def _first_searches(self, ledger: Ledger, rows: Tensor, predicted: Tensor) -> None:
        """Those without an example. `predicted` is filled with what their first gradients predict."""
        rule = self._rule(ledger)
        usual = replace(rule, effort=EFFORTS["default"])
        # A quick search that fails gets the usual one, which costs far less than the remedies.
        for attempt in [rule, usual] if rule.effort.steps < usual.effort.steps else [rule]:
            waiting = rows[ledger.distance[rows].isinf()]
            if not len(waiting):
                break
            found = self._search(ledger, waiting, attempt)
            predicted[waiting], rough = found["fit"], ledger.held(waiting[found["rough"]])
            if len(rough):  # come back along the ray, and search again from there
                ledger.trim(rough, 8)
                self._search(ledger, rough, usual.without_rivals(), origin=ledger.delta(rough))

    def _from_floats(self, ledger: Ledger, rows: Tensor, rule: Search, guide: Ledger | None) -> None:
        """A float example has found the class and the direction, so the grid needs only the last steps."""
        if guide is None:
            guide = Ledger(ledger.problem, replace(ledger.constraints, quantize=False), ledger.judge)
            self(guide, rows)
            ledger.steps += guide.steps
            ledger.findings |= guide.findings
        rows = guide.held(rows)
        if len(rows):
            last_steps = replace(rule.without_rivals(), begin=GRID_BEGIN)
            found = self._search(ledger, rows, last_steps, origin=guide.delta(rows))
            rough = rows[found["rough"]]
            if len(rough):
                self._search(ledger, rough, rule)

    def _suspect(self, ledger: Ledger, rows: Tensor, predicted: Tensor) -> Tensor:
        constraints, distance = ledger.constraints, ledger.distance[rows]
        suspect = distance.isinf() | ("ranked" in self.diagnosis.findings)
        if constraints.norm != "l2" or constraints.quantize or constraints.subspace or self.diagnosis.stairs:
            return suspect
        # The first gradient says less about a target, which lies well past the nearest class.
        slack, ratio = torch.where(ledger.problem["sign"][rows] < 0, 4.0, 1.0), distance / predicted
        return suspect | (ratio < PLAUSIBLE[0] / slack) | (ratio > PLAUSIBLE[1] * slack)

    def _unconfirmed(self, ledger: Ledger, rows: Tensor, suspect: Tensor) -> Tensor:
        """Which of `rows` need the remedies.

        An ordinary network has its outliers too, and a restart that ends about as far away clears one.
        """
        if "ranked" in self.diagnosis.findings or ledger.constraints.subspace:
            return suspect
        doubted = rows[suspect]
        before = ledger.distance[doubted]
        restart = replace(self._rule(ledger), effort=replace(EFFORTS["default"], rivals=0, forget=0.6))
        second = Ledger(ledger.problem, ledger.constraints, ledger.judge)
        self._search(second, doubted, restart, origin=_noise(ledger, doubted))
        ledger.offer(doubted, second.delta(doubted), second.distance[doubted].isfinite())
        ledger.steps += second.steps
        ratio = second.distance[doubted] / before
        left = suspect.masked_scatter(suspect, ~((ratio > AGREEMENT[0]) & (ratio < AGREEMENT[1])))
        return left | (left.any() & (suspect.float().mean() > RARE))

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

    def _search(self, ledger: Ledger, rows: Tensor, rule: Search, **extra: Tensor) -> State:
        """Search, land on the user's own model where need be, and verify."""
        # On the grid, a last few steps in float32 cannot make up for coarse ones.
        fast = self.fast.in_float32() if ledger.constraints.quantize else self.fast
        model = self.diagnosis.surrogate or fast.model
        if "random" in self.diagnosis.findings:
            found = ledger.solve(rows, rule, averaged(model, SEARCH_DRAWS), capture=False, **extra)
            ledger.offer_or_lengthen(rows, found["best"], found["distance"].isfinite())
            return found

        capture = self.diagnosis.ordinary and not ledger.constraints.coupled
        reduced = fast.precision != "float32"
        found = ledger.solve(rows, replace(rule, false_bend=fast.false_bend), model, capture=capture, **extra)
        again = found["distance"].isfinite()
        if not reduced:
            again = ledger.offer(rows, found["best"], again)
        if again.any():
            begin = 0.8 if reduced else 1.0
            landing = Search(rule.geometry, rule.effort, begin=begin).without_rivals()
            exact = self.diagnosis.surrogate or (fast.exact if reduced else ledger.judge.model)
            with devices.true_float32():
                landed = ledger.solve(rows[again], landing, exact, origin=found["best"][again])
            ledger.offer_or_lengthen(rows[again], landed["best"], landed["distance"].isfinite())
            ledger.offer_or_lengthen(rows, found["best"], again & ledger.distance[rows].isinf())
        return found

    def _remedies(self, ledger: Ledger, rows: Tensor) -> None:
        if not len(rows):
            return
        constraints, rule = ledger.constraints, self._rule(ledger)
        if constraints.subspace:  # a small subspace often holds no example at all, so one restart must do
            self._search(
                ledger,
                rows,
                replace(rule, effort=replace(rule.effort, forget=0.6)),
                origin=_noise(ledger, rows),
            )
            return
        long = Effort(30 / rule.geometry.patience, 220 / rule.geometry.patience, rivals=2)
        bold = replace(rule, effort=replace(long, forget=0.6))
        self._search(ledger, rows, replace(bold, blur=1.0), origin=_noise(ledger, rows))
        self._search(ledger, rows, bold, origin=_noise(ledger, rows))
        other = Ledger(ledger.problem, constraints, ledger.judge)
        from_other_classes(other, rows, self.spare)
        started = other.held(rows)
        if len(started):
            ledger.offer(started, other.delta(started))
            self._search(ledger, started, bold, origin=other.delta(started))
        held = ledger.held(rows)
        if len(held):
            self._search(
                ledger, held, replace(rule, effort=replace(long, forget=0.15)), origin=ledger.delta(held)
            )

    def _gradient_free(self, ledger: Ledger, rows: Tensor) -> None:
        if ledger.constraints.norm in ("l2", "linf"):
            blackbox.square(ledger, rows, FREE_QUERIES // 4)
        blackbox.hop(ledger, rows, FREE_QUERIES, self.spare)


def _noise(ledger: Ledger, rows: Tensor) -> Tensor:
    """A random start, as far out as the example held."""
    constraints, x = ledger.constraints, ledger.problem["x"][rows]
    known = ledger.delta(rows).flatten(1).norm(dim=1)
    length = known.where(known > 0, 0.1 * x[0].numel() ** 0.5)
    room = constraints.room(x)
    start = scaled(unit(constraints.project(torch.randn_like(x))), length)
    return start if constraints.coupled else start.clamp(room["low"], room["high"])
