"""The best verified example for each problem, whichever attack offered it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.diagnostics.diagnosis import Diagnosis
from advdim.attacks.engine.queue import Engine
from advdim.attacks.engine.state import Found, Rule, State
from advdim.attacks.engine.stepping import Network
from advdim.attacks.findings import Audit
from advdim.attacks.goal import Problem
from advdim.attacks.judging.verification import LineSearch, Verifier
from advdim.attacks.rowwise import size
from advdim.attacks.speedups.copies import Copies


class Ready(Protocol):
    """A model that is ready for attack."""

    engine: Engine
    verifier: Verifier
    diagnosis: Diagnosis
    reference: Network  # the user's own, which verifies

    @property
    def copies(self) -> Copies: ...


class Results:
    def __init__(self, problem: Problem, constraints: Constraints, ready: Ready) -> None:
        self.problem, self.constraints, self.ready, self.engine = problem, constraints, ready, ready.engine
        x = problem.x
        self.verifier = ready.verifier
        self.rows = torch.arange(len(x), device=x.device)
        self.examples = x.clone()
        self.distance = x.new_full((len(x),), torch.inf)
        self.steps = x.new_zeros(len(x))
        self.findings: dict[str, int] = {}  # images concerned, by finding
        self.audit: Audit | None = None  # of the method auto
        self.loose = False  # a figure was still falling, or nothing shows that it is not
        self.wanted = torch.inf  # no example that is claimed to be larger gets verified
        self.deepest: Tensor | None = None  # a random model's worst point at each budget
        self.spot_check: Counter[str] = Counter()  # the images and the queries of random search

    def blank(self, rows: Tensor | None = None, **constraints: Any) -> "Results":
        """Empty results for the same problems, or of some `rows`, perhaps under other constraints."""
        problem = self.problem if rows is None else self.problem.take(rows)
        return Results(problem, replace(self.constraints, **constraints), self.ready)

    def delta(self, rows: Tensor) -> Tensor:
        return self.examples[rows].sub_(self.problem.x[rows])

    def mse(self, images: Tensor) -> Tensor:
        squares = size(self.examples - images) ** 2
        return (squares / images[0].numel()).where(self.distance.isfinite(), torch.inf)

    def held(self, rows: Tensor) -> Tensor:
        """Those of `rows` that have an example."""
        return rows[self.distance[rows].isfinite()]

    def missing(self, rows: Tensor) -> Tensor:
        return rows[self.distance[rows].isinf()]

    def run(
        self,
        rule: Rule,
        network: Network,
        rows: Tensor,
        start: Callable[[Problem, Tensor], State],
        constraints: Constraints | None = None,
        passes: int = 1,
    ) -> Found:
        """Run `rule` on `rows`, which may repeat. `start` gets their problems and their places in `rows`."""
        return self.engine.run(
            rule,
            network,
            constraints or self.constraints,
            lambda at: start(self.problem.take(rows[at]), at),
            self.problem.x[0],
            len(rows),
            passes,
        )

    def offer(
        self,
        rows: Tensor,
        delta: Tensor,
        claimed: Tensor | None = None,
        constraints: Constraints | None = None,
        **line_search: Any,
    ) -> Tensor:
        """Verify each perturbation on the user's model, and keep it if it is smaller than the one held.

        `claimed` are the distances that the attack found: only an image's least is tried, if it could win.
        Returns what each one measured there; infinity if it failed, and NaN if it was not tried.
        """
        places = torch.arange(len(rows), device=rows.device)
        if claimed is not None:
            least = self.distance.scatter_reduce(0, rows, claimed, "amin")
            wins = (claimed == least[rows]) & (claimed < self.distance[rows].clamp(max=self.wanted))
            first = torch.full_like(self.rows, len(rows)).scatter_reduce(0, rows[wins], places[wins], "amin")
            places = first[first < len(rows)]
        rule, tried = LineSearch(self.verifier, **line_search), rows[places]
        found = self.run(
            rule,
            self.ready.reference,
            tried,
            lambda part, at: rule.start(part, delta[places[at]]),
            constraints,
        )
        better = (found.distance < self.distance[tried]).nonzero()[:, 0]
        self.examples[tried[better]], self.distance[tried[better]] = (
            found.best[better],
            found.distance[better],
        )
        return self.distance.new_full((len(rows),), torch.nan).index_copy(0, places, found.distance)

    def adopt(self, rows: Tensor, other: "Results") -> None:
        """Take the smaller examples from the results of just these `rows`."""
        better = (other.distance < self.distance[rows]).nonzero()[:, 0]
        self.examples[rows[better]], self.distance[rows[better]] = (
            other.examples[better],
            other.distance[better],
        )

    def trim(self, rows: Tensor, passes: int) -> None:
        """Bring each example back along its ray, as far as it still holds."""
        rows = self.held(rows)
        self.offer(rows, self.delta(rows), tolerance=0.0, most=1.0, passes=passes)
        self.steps[rows] += passes

    def remeasure(self, images: Tensor, rows: Tensor) -> None:
        """Count the distances of `rows` from `images`, where the search had to start from their rounding."""
        rows = self.held(rows)
        self.distance[rows] = size(self.examples[rows] - images[rows], self.constraints.norm)
