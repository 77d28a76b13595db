"""Attacking a tensor of any size, a chunk at a time."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.algorithms.registry import Method
from advdim.attacks.attacker import Attacker
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.feeding import ahead
from advdim.attacks.findings import Audit, merged
from advdim.attacks.inputs import as_float, check_logits, checked_classes, checked_multi_hot, is_multi_hot
from advdim.attacks.result import AttackResult
from advdim.attacks.strategy.figures import RATES, Quantile, contenders
from advdim.attacks.strategy.stages import Scope
from advdim.errors import InputError
from advdim.models.contract import Model, device_of

CPU_CHUNK = 2**27  # bytes of images
CHUNK_SHARE = 1 / 40  # of a card: a challenge holds up to 30 tensors of this size


def chunk_size(dimension: int, device: torch.device) -> int:
    """Attacks held on the device at once, so that working memory does not grow with their number."""
    room = CHUNK_SHARE * devices.total_memory(device) if device.type == "cuda" else CPU_CHUNK
    return max(1, int(room) // (4 * dimension))


def run_attack(
    model: Model,
    images: Tensor,
    labels: Any,
    constraints: Constraints,
    scope: Scope,
    device: str | torch.device | None,
    batch_size: int | None,
    seed: int,
    target: Any = None,
    method: Method = "auto",
) -> AttackResult:
    """`images` have been checked, and the rest not."""
    count, where = len(images), devices.resolve(device or device_of(model) or images.device)
    multi_label = is_multi_hot(labels, count)
    if multi_label and target is not None:
        raise InputError("With multi-hot labels, the goal is to flip any one of them, so there is no target.")
    if not count:
        return _nothing_yet(images, None, constraints)
    probe = as_float(images[:1], where, box=constraints.box)
    attacker = Attacker(model, probe, attacks=count, batch_size=batch_size, multi_label=multi_label)
    classes = attacker.diagnosis.classes
    if multi_label:
        labels = checked_multi_hot(labels, classes - 1)
    elif labels is not None:
        labels = checked_classes("labels", labels, count, classes)
    target = None if target is None else checked_classes("target", target, count, classes)
    return _Chunks(attacker, images, labels, target, method, constraints, scope, seed).run()


class _Chunks:
    def __init__(
        self,
        attacker: Attacker,
        images: Tensor,
        labels: Tensor | None,
        target: Tensor | None,
        method: Method,
        constraints: Constraints,
        scope: Scope,
        seed: int,
    ) -> None:
        self.attacker, self.images, self.labels, self.target = attacker, images, labels, target
        self.method, self.constraints, self.scope, self.seed = method, constraints, scope, seed
        self.found = _nothing_yet(images, labels, constraints)
        self.findings: Counter[str] = Counter(dict.fromkeys(attacker.diagnosis.findings, len(images)))
        self.audit: Audit | None = None
        self.loose = False

    def run(self) -> AttackResult:
        images, found, device = self.images, self.found, self.attacker.device
        size, rows = chunk_size(images[0].numel(), device), torch.arange(len(images), device=images.device)
        # Chunks interleave, so that the first is a fair sample for the audit even of sorted images.
        parts = -(-len(images) // size)
        for first, pixels in enumerate(ahead((images[first::parts] for first in range(parts)), device)):
            self.findings.update(self.attack(rows[first::parts], pixels, None if parts == 1 else ()))
        if parts > 1 and self.method == "auto":
            quantiles = self.quantiles(found.attacked)
            for some in contenders(quantiles, found.distance, size):
                self.attack(some, images[some], tuple(q.among(some, found.distance) for q in quantiles))
        return replace(found, findings=dict(self.findings), audit=self.audit, loose=self.loose)

    def quantiles(self, attacked: Tensor) -> tuple[Quantile, ...]:
        return tuple(Quantile.over(rate, attacked) for rate in RATES) if self.scope.figures.least else ()

    def attack(self, rows: Tensor, pixels: Tensor, quantiles: tuple[Quantile, ...] | None) -> dict[str, int]:
        """Without `quantiles`, these rows are the whole job. Returns the findings."""
        attacker, device, found = self.attacker, self.attacker.device, self.found
        with attacker.holding(self.seed):
            x = as_float(pixels, device, box=self.constraints.box)
            logits = check_logits(attacker.logits(x), rows.tolist())
            own = (logits[:, 1:] > 0).long() if found.prediction.ndim > 1 else logits.argmax(1)
            truth = own if self.labels is None else self.labels[rows.cpu()].to(device)
            goal = truth if self.target is None else self.target[rows.cpu()].to(device)
            right = (own == truth).view(len(x), -1).all(1)
            attacked = right if self.target is None else (own != goal) & (truth != goal)

            quantiles = self.quantiles(attacked) if quantiles is None else quantiles
            scope = replace(
                self.scope, figures=replace(self.scope.figures, quantiles=quantiles), audit=self.audit
            )
            targeted = torch.full_like(right, self.target is not None)
            results = attacker.run(
                x,
                goal,
                targeted,
                logits=logits,
                method=self.method,
                constraints=self.constraints,
                scope=scope,
                seed=self.seed,
            )

            home, examples = rows.device, results.examples
            if found.adversarial.dtype == torch.uint8:
                examples = (examples * 255).round().to(torch.uint8)
            better = results.distance <= found.distance[rows].to(device)
            kept = rows[better.to(home)]
            found.adversarial[kept] = examples[better].to(home)
            found.distance[kept], found.mse[kept] = (
                results.distance[better].to(home),
                results.mse(x)[better].to(home),
            )
            found.prediction[rows], found.attacked[rows] = own.to(home), attacked.to(home)
            found.steps[rows] += results.steps.long().to(home)
        self.audit, self.loose = merged(self.audit, results.audit), self.loose or results.loose
        return results.findings


def _nothing_yet(images: Tensor, labels: Tensor | None, constraints: Constraints) -> AttackResult:
    count, home = len(images), images.device
    keep_bytes = constraints.quantize and images.dtype == torch.uint8
    with torch.inference_mode(False):
        return AttackResult(
            adversarial=torch.empty(
                images.shape, dtype=torch.uint8 if keep_bytes else torch.float32, device=home
            ),
            distance=torch.full((count,), torch.inf, device=home),
            mse=torch.full((count,), torch.inf, device=home),
            prediction=torch.zeros(
                (count,) if labels is None else labels.shape, dtype=torch.long, device=home
            ),
            attacked=torch.zeros(count, dtype=torch.bool, device=home),
            steps=torch.zeros(count, dtype=torch.long, device=home),
            norm=constraints.norm,
            quantized=constraints.quantize,
            findings={},
        )
