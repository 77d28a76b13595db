"""Taking a job of any size through the device, a chunk at a time."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.attacker import Attacker
from advdim.attacks.engine.results import Results
from advdim.attacks.engine.sizes import chunk_size
from advdim.attacks.findings import Audit, merged
from advdim.attacks.strategy.audit import Gains
from advdim.attacks.strategy.figures import Quantile, contenders
from advdim.attacks.strategy.stages import Scope

type Columns = dict[str, Tensor]  # with a row for each attack, and among them "distance" and "steps"
# Attacks some rows, which are known to be fooled within the second argument.
type AttackRows = Callable[[Tensor, Tensor, Scope], tuple[Results, Columns]]
log = logging.getLogger(__name__)


class Runner:
    """`columns` ends with the best outcome of each of `count` attacks, on the device `home`."""

    def __init__(
        self, attacker: Attacker, attack: AttackRows, count: int, scope: Scope, home: torch.device
    ) -> None:
        self.attacker, self.attack, self.scope = attacker, attack, scope
        self.chunk = chunk_size(attacker.probe[0].numel(), attacker.device)
        self.columns: Columns = {}
        self.distance = torch.full((count,), torch.inf, device=home)
        self.steps = torch.zeros(count, dtype=torch.long, device=home)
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

    def visit(self, rows: Tensor, quantiles: tuple[Quantile, ...]) -> None:
        """At once if the rows fit. Otherwise in parts, and then again those that decide the `quantiles`."""
        if len(rows) <= self.chunk and self.fits(rows, quantiles):
            return
        # Parts interleave, so that the first is a fair sample for the audit even of sorted images.
        parts = -(-len(rows) // self.chunk)
        for first in range(parts):
            self.visit(rows[first::parts], ())
        if self.audit:  # only the method auto challenges its figures
            for some in contenders(quantiles, self.distance, self.chunk, Gains(self.audit).largest()):
                self.visit(some, quantiles)

    def fits(self, rows: Tensor, quantiles: tuple[Quantile, ...]) -> bool:
        """Attack the rows, unless memory runs out."""
        engine, sizes = self.attacker.engine, self.attacker.engine.sizes
        figures = replace(
            self.scope.figures, quantiles=tuple(q.among(rows, self.distance) for q in quantiles)
        )
        scope = replace(self.scope, figures=figures, audit=self.audit or self.scope.audit)
        try:
            self.keep(rows, *self.attack(rows, self.distance[rows], scope))
            return True
        except (RuntimeError, MemoryError) as error:
            if len(rows) == 1 or not devices.out_of_memory(error):
                raise
        self.chunk = len(rows) // 2
        log.info("Out of memory: going on in chunks of %d attacks", self.chunk)
        engine.sizes = sizes  # its batches may have shrunk to nothing for a fault of the chunk's
        engine.halve()
        return False

    def keep(self, rows: Tensor, results: Results, columns: Columns) -> None:
        home, count = rows.device, len(self.distance)
        if not self.steps[rows].any():  # a second visit counts no image twice
            self.findings.update(results.findings)
        self.steps[rows] += columns["steps"].to(home)
        better = (columns["distance"].to(home) <= self.distance[rows]).nonzero()[:, 0]
        for name, values in columns.items():
            if name not in self.columns:
                self.columns[name] = values.new_empty(count, *values.shape[1:], device=home)
            kept = values if len(better) == len(rows) else values[better.to(values.device)]
            self.columns[name][rows[better]] = kept.to(home)
        self.distance[rows], self.columns["steps"][rows] = self.columns["distance"][rows], self.steps[rows]
        self.audit, self.loose = merged(self.audit, results.audit), self.loose or results.loose
        self.spot_check.update(results.spot_check)
