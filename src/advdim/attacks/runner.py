"""Taking a job of any size through the device, a chunk at a time."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.attacker import Attacker
from advdim.attacks.engine.sizes import chunk_size
from advdim.attacks.findings import Audit, merged
from advdim.attacks.judging.results import Results
from advdim.attacks.strategy.audit import Gains
from advdim.attacks.strategy.figures import Quantile, contenders
from advdim.attacks.strategy.stages import Scope

type Columns = dict[str, Tensor]  # with a row for each attack, and among them "distance" and "steps"
# Attacks some rows, which are known to be fooled within the second argument.
type AttackRows = Callable[[Tensor, Tensor, Scope], tuple[Results, Columns]]
log = logging.getLogger(__name__)


class Chunks:
    """How many rows go through the device at once. It halves, and so do the batches, when memory runs out."""

    def __init__(self, attacker: Attacker) -> None:
        self.engine = attacker.engine
        self.size = chunk_size(attacker.probe[0].numel(), attacker.device)

    def fit(self, count: int, work: Callable[[], None]) -> bool:
        """Do `work`, which holds `count` rows, unless memory runs out."""
        sizes = self.engine.sizes
        try:
            work()
            return True
        except (RuntimeError, MemoryError) as error:
            if not devices.out_of_memory(error) or count == sizes[0] == 1:
                raise
        self.size = max(1, count // 2)
        log.info("Out of memory: going on in chunks of %d", self.size)
        self.engine.sizes = sizes  # its batches may have shrunk to nothing for a fault of the chunk's
        self.engine.halve()
        return False

    def map[T](self, work: Callable[[range], T], count: int) -> list[T]:
        """`work` of consecutive rows, until all `count` are done."""
        parts: list[T] = []

        def add(rows: range) -> None:
            parts.append(work(rows))

        waiting = range(count)
        while rows := waiting[: self.size]:
            if self.fit(len(rows), partial(add, rows)):
                waiting = waiting[len(rows) :]
        return parts


class Runner:
    """`columns` ends with the best outcome of each of `count` attacks, on the device `home`."""

    def __init__(
        self, attacker: Attacker, attack: AttackRows, count: int, scope: Scope, home: torch.device
    ) -> None:
        self.attacker, self.attack, self.scope = attacker, attack, scope
        self.chunks = Chunks(attacker)
        self.columns: Columns = {}
        self.distance = torch.full((count,), torch.inf, device=home)
        self.steps = torch.zeros(count, dtype=torch.long, device=home)
        self.filled = torch.zeros(count, dtype=torch.bool, device=home)  # the rows that `columns` hold
        self.findings = Counter(dict.fromkeys(attacker.diagnosis.findings, count))
        self.spot_check: Counter[str] = Counter()
        self.audit: Audit | None = None  # of these attacks alone
        self.loose = False

    def run(self) -> None:
        rows = torch.arange(len(self.distance), device=self.distance.device)
        quantiles = tuple(quantile.to(rows.device) for quantile in self.scope.figures.quantiles)
        if len(rows):
            with self.attacker.engine.graphs.kept():
                self.visit(rows, quantiles)

    def go_on_from(self, distance: Tensor, most: int) -> None:
        """For a job whose parts have run elsewhere, and reached this `distance`. It holds `most` rows."""
        self.distance, self.chunks.size = distance, min(self.chunks.size, most)
        with self.attacker.engine.graphs.kept():
            self.challenge(self.scope.figures.quantiles, self.scope.audit)

    def visit(self, rows: Tensor, quantiles: tuple[Quantile, ...]) -> None:
        """At once if the rows fit. Otherwise in parts, and then again those that decide the `quantiles`."""
        chunks = self.chunks
        if len(rows) <= chunks.size and chunks.fit(len(rows), partial(self.at_once, rows, quantiles)):
            return
        # Parts interleave, so that the first is a fair sample for the audit even of sorted images.
        parts = -(-len(rows) // chunks.size)
        for first in range(parts):
            self.visit(rows[first::parts], ())
        if self.audit:  # only the method auto challenges its figures
            self.challenge(quantiles, self.audit)

    def challenge(self, quantiles: tuple[Quantile, ...], audit: Audit | None) -> None:
        for some in contenders(quantiles, self.distance, self.chunks.size, Gains(audit).largest()):
            self.visit(some, quantiles)

    def at_once(self, rows: Tensor, quantiles: tuple[Quantile, ...]) -> None:
        figures = replace(
            self.scope.figures, quantiles=tuple(q.among(rows, self.distance) for q in quantiles)
        )
        scope = replace(self.scope, figures=figures, audit=self.audit or self.scope.audit)
        self.keep(rows, *self.attack(rows, self.distance[rows], scope))

    def keep(self, rows: Tensor, results: Results, columns: Columns) -> None:
        """All that takes memory comes first, so that running out of it leaves no row half written."""
        home, count = rows.device, len(self.distance)
        first_visit = not self.steps[rows].any()
        steps = self.steps[rows] + columns["steps"].to(home)
        better = (columns["distance"].to(home) <= self.distance[rows]).nonzero()[:, 0]
        improved, kept = rows[better], {}
        for name, values in columns.items():
            if name not in self.columns:
                self.columns[name] = values.new_empty(count, *values.shape[1:], device=home)
            kept[name] = (values if len(better) == len(rows) else values[better.to(values.device)]).to(home)

        for name, values in kept.items():
            self.columns[name][improved] = values
        self.distance[improved], self.filled[improved] = kept["distance"], True
        self.steps[rows] = self.columns["steps"][rows] = steps
        if first_visit:  # a second counts no image twice
            self.findings.update(results.findings)
        self.audit, self.loose = merged(self.audit, results.audit), self.loose or results.loose
        self.spot_check.update(results.spot_check)
