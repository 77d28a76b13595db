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
from advdim.attacks.engine.ledger import Ledger
from advdim.attacks.goal import Problem

# How much longer a ray is tried first, since the copy's rounding flattered the point that the search kept.
ALLOWANCE = {"float32": 0.0, "float16": 0.004, "bfloat16": 0.008}
MISLED = 0.05  # a landing that moves an example by more shows that half precision misled the search
FINISH = Effort(5, 30, begin=0.75)  # in float32, from where such a search ended
COARSE = ("bfloat16", Constraints())  # in plain L2 it costs 4% in distance, so all its searches finish so


ORIGINS: dict[str, Callable[[Ledger, Tensor], Tensor]] = {
    "clean": lambda ledger, rows: torch.zeros_like(ledger.problem.x[rows]),
    "noise": starts.noise,
    "other class": lambda ledger, rows: starts.toward_other_classes(ledger, rows, nearest=False),
    "best": Ledger.delta,
}


class Start(NamedTuple):
    origin: str
    effort: Effort


@dataclass(frozen=True)
class Restarts:
    ledger: Ledger
    rule: Search
    exact: bool = False  # never in half precision

    def __call__(self, rows: Tensor, kinds: Sequence[Start], origins: Tensor | None = None) -> Tensor:
        """Search each of `rows` from each start. Returns those whose search doubts itself.

        `origins` stand in for the best examples held.
        """
        ledger = self.ledger
        if not len(rows):
            return rows
        if origins is None and any(kind.origin != "clean" for kind in kinds):
            origins = torch.cat([ORIGINS[kind.origin](ledger, rows) for kind in kinds])
        efforts = torch.tensor([kind.effort for kind in kinds], dtype=torch.float32, device=rows.device)
        plans, queue = Efforts(*efforts.repeat_interleave(len(rows), 0).T), rows.repeat(len(kinds))

        def start(problem: Problem, at: Tensor) -> Searching:
            origin = None if origins is None else origins[at]
            return self.rule.start(problem, ledger.constraints, plans.take(at), origin)

        network = ledger.ready.copies.exact if self.exact else ledger.ready.copies.fast
        found = ledger.run(self.rule, network, queue, start)
        ledger.steps.index_add_(0, queue, found.steps)
        ledger.engine.counts[f"{network.precision} searches"] += len(queue)
        allowance = ALLOWANCE[network.precision]
        if (network.precision, ledger.constraints) == COARSE:
            tried = again = found.distance < (1 + MISLED) * ledger.distance[queue]
        else:
            landing = {"first": 1 + allowance, "tolerance": 3 * allowance, "nudge": allowance}
            landed = ledger.offer(queue, found.best, found.distance, **(landing if allowance else {}))
            tried, again = ~landed.isnan(), (landed / found.distance).log().abs() > MISLED
        if allowance:
            replace(self, exact=True)(queue[again], [Start("best", FINISH)], found.best[again])
        return queue[found.doubtful & tried]
