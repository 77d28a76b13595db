"""Searches of several kinds as the rows of one queue, from their starts to their verified examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from advdim.attacks.algorithms import starts
from advdim.attacks.algorithms.schedule import Effort, Efforts
from advdim.attacks.algorithms.search import Search, Searching
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.goal import Problem
from advdim.attacks.judging.results import Results

# How much longer a ray is tried first, since the copy's rounding flattered the point that the search kept.
ALLOWANCE = {"float32": 0.0, "float16": 0.004, "bfloat16": 0.008}
MISLED = 0.05  # a line search that moves an example by more shows that half precision misled the search
FINISH = Effort(5, 30, begin=0.75)  # in float32, from where such a search ended
COARSE = ("bfloat16", Constraints())  # in plain L2 it costs 4% in distance, so all its searches finish so


ORIGINS: dict[str, Callable[[Results, Tensor], Tensor]] = {
    "clean": lambda results, rows: torch.zeros_like(results.problem.x[rows]),
    "noise": starts.noise,
    "other class": lambda results, rows: starts.toward_other_classes(results, rows, nearest=False),
    "best": Results.delta,
}


class Start(NamedTuple):
    origin: str
    effort: Effort


@dataclass(frozen=True)
class Restarts:
    results: Results
    exact: bool = False  # never in half precision

    @property
    def rule(self) -> Search:
        diagnosis = self.results.ready.diagnosis
        return Search(diagnosis.affine, diagnosis.random)

    def __call__(self, rows: Tensor, kinds: Sequence[Start], origins: Tensor | None = None) -> Tensor:
        """Search each of `rows` from each start. Returns those whose search doubts itself.

        `origins` stand in for the best examples held.
        """
        results = self.results
        if not len(rows):
            return rows
        if origins is None and any(kind.origin != "clean" for kind in kinds):
            origins = torch.cat([ORIGINS[kind.origin](results, rows) for kind in kinds])
        efforts = torch.tensor([kind.effort for kind in kinds], dtype=torch.float32, device=rows.device)
        plans, queue = Efforts(*efforts.repeat_interleave(len(rows), 0).T), rows.repeat(len(kinds))

        def start(problem: Problem, at: Tensor) -> Searching:
            origin = None if origins is None else origins[at]
            return self.rule.start(problem, results.constraints, plans.take(at), origin)

        network = results.ready.copies.exact if self.exact else results.ready.copies.fast
        found = results.run(self.rule, network, queue, start)
        results.steps.index_add_(0, queue, found.steps)
        allowance = ALLOWANCE[network.precision]
        if (network.precision, replace(results.constraints, enough=0)) == COARSE:
            tried = again = found.distance < (1 + MISLED) * results.distance[queue]
        else:
            line_search = (
                {"first": 1 + allowance, "tolerance": 3 * allowance, "nudge": allowance} if allowance else {}
            )
            verified = results.offer(queue, found.best, found.distance, None, **line_search)
            tried, again = ~verified.isnan(), (verified / found.distance).log().abs() > MISLED
        if allowance:
            replace(self, exact=True)(queue[again], [Start("best", FINISH)], found.best[again])
        return queue[found.doubtful & tried]
