"""`advdim.attack`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from advdim import devices
from advdim.attacks.algorithms.pgd import PGD
from advdim.attacks.algorithms.registry import Method, resolve_method
from advdim.attacks.attacker import Attacker
from advdim.attacks.auto import EFFORTS, Scope
from advdim.attacks.constraints import subspaces
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.feeding import ahead
from advdim.attacks.findings import Verdict, shared
from advdim.attacks.inputs import as_float, check_logits, checked_classes, model_inputs
from advdim.attacks.result import AttackResult
from advdim.attacks.rowwise import NORMS
from advdim.bounds.quantile import quantile
from advdim.data.gathering import is_stream, refuse_shuffled
from advdim.data.pixels import as_tensor
from advdim.errors import InputError, choose
from advdim.models.contract import Model, device_of

STEP_GRID = (0.003, 0.01, 0.03, 0.1)  # the paper's step, and its neighbors
CPU_CHUNK = 2**27  # bytes of images
CHUNK_SHARE = 1 / 40  # of a card: the remedies hold up to 30 tensors of this size


def chunk_size(dimension: int, device: torch.device) -> int:
    """Attacks held on the device at once, so that working memory does not grow with their number."""
    on_gpu = device.type == "cuda"
    room = CHUNK_SHARE * devices.total_memory(device) if on_gpu else CPU_CHUNK
    return max(1, int(room) // (4 * dimension))


def attack(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    target: Any = None,
    norm: str = "l2",
    method: Method = "auto",
    effort: str = "default",
    quantize: bool = False,
    subspace: Any = None,
    box: bool = True,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> AttackResult:
    """Find the smallest change to each image that fools `model`, and verify it.

    Args:
        model: Any module or function from pixels in [0,1] to class scores.
        images: (N, C, H, W), float in [0,1] or uint8; or a list, a Dataset, a DataLoader or the result
            of `load_images`. uint8 examples come back only with `quantize`.
        labels: (N,) or one-hot. By default those that come with the images; without any, the model's own
            predictions are attacked.
        target: A class to reach, or one for each image.
        norm: "l2", "linf", "l1" or "l0".
        method: "auto", "pgd", "simba", "square" or "hopskipjump"; their settings, such as `PGD(step=0.1)`;
            or a function `(model, images, labels[, targeted=True]) -> examples`.
        effort: "quick", "default" or "thorough", for method "auto".
        quantize: Make every example a valid 8-bit image.
        subspace: One of `advdim.subspaces`, or an (n, k) matrix of orthonormal columns.
        box: False lets examples leave [0,1], as the theory of subspaces does.
        device: By default the model's own.
        batch_size: By default found from the model's memory needs.
    """
    check_callable(model)
    if subspace is not None and not isinstance(subspace, subspaces.Subspace):
        subspace = subspaces.basis(subspace)
    constraints = Constraints(choose("norm", norm, NORMS), quantize, subspace, box)
    effort = choose("effort", effort, EFFORTS)
    if resolve_method(method, constraints) and effort != "default":
        raise InputError("effort applies to method 'auto' only.")
    if target is not None and as_tensor(target, "target").ndim:
        refuse_shuffled(images, "targets")
    streamed = is_stream(images)  # and so is read into a tensor of our own
    images, labels = model_inputs(model, images, labels, keep_bytes=quantize, box=box)
    options = {"target": target, "method": method, "in_place": streamed}
    return run_attack(model, images, labels, constraints, Scope(effort), device, batch_size, seed, **options)


def check_callable(model: Any) -> None:
    if not callable(model):
        raise InputError(f"Expected a model to call, got {type(model).__name__}. See advdim.load_model.")


def run_attack(
    model: Model,
    images: Tensor,
    labels: Any,
    constraints: Constraints,
    scope: Scope,
    device: str | torch.device | None,
    batch_size: int | None,
    seed: int,
    *,
    target: Any = None,
    method: Method = "auto",
    in_place: bool = False,
) -> AttackResult:
    """Attack checked `images`, a chunk at a time. `in_place`, each example takes its image's place."""
    quantize, box = constraints.quantize, constraints.box
    where = devices.resolve(device or device_of(model) or images.device)

    count, home = len(images), images.device
    keep_bytes = quantize and images.dtype == torch.uint8
    with torch.inference_mode(False):
        kind = torch.uint8 if keep_bytes else torch.float32
        adversarial = images if in_place else torch.empty(images.shape, dtype=kind, device=home)
        distance, mse, steps = (torch.zeros(count, device=home) for _ in range(3))
        prediction = torch.zeros(count, dtype=torch.long, device=home)
        attacked = prediction > 0
    findings: Counter[str] = Counter()
    verdict: Verdict | None = None
    if count:
        attacker = Attacker(model, as_float(images[:1], where, box=box), attacks=count, batch_size=batch_size)
        findings.update(dict.fromkeys(attacker.diagnosis.findings, count))
        classes = attacker.diagnosis.classes
        labels = None if labels is None else checked_classes("labels", labels, count, classes)
        target = None if target is None else checked_classes("target", target, count, classes)
        # Chunks interleave, so that the first is a fair sample for the audit even of sorted images.
        parts = -(-count // chunk_size(images[0].numel(), where))
        chunks = ahead((images[first::parts] for first in range(parts)), where)
        for first, pixels in enumerate(chunks):
            rows = slice(first, count, parts)
            with attacker.holding(seed):
                x = as_float(pixels, where, box=box)
                logits = check_logits(attacker.logits(x), range(count)[rows])
                own = logits.argmax(1)
                truth = own if labels is None else labels[rows].to(where)
                goal = truth if target is None else target[rows].to(where)
                targeted = torch.full_like(goal, target is not None, dtype=torch.bool)
                results = attacker.run(
                    x,
                    goal,
                    targeted,
                    logits=logits,
                    method=method,
                    constraints=constraints,
                    scope=replace(scope, share=len(x) / count, verdict=shared(verdict)),
                    seed=seed,
                )
                verdict = results.notes.get("audit", verdict)
                adversarial[rows] = (results.examples * 255).round() if keep_bytes else results.examples
                distance[rows], steps[rows], prediction[rows] = results.distance, results.steps, own
                mse[rows] = results.mse(x)
                attacked[rows] = own == truth if target is None else (own != goal) & (truth != goal)
                findings.update(results.findings)
    return AttackResult(
        adversarial,
        distance,
        mse,
        prediction,
        attacked,
        steps.long(),
        constraints.norm,
        quantize,
        dict(findings),
        verdict,
    )


def best_step(outcomes: dict[float, Tensor], rate: float = 0.99) -> float:
    """The step with the lowest MSE90 that fools `rate` of the images; else the most successful."""

    def cost(step: float) -> tuple[float, float, float]:
        mse = outcomes[step].cpu()
        missed = max(0.0, rate - float(mse.isfinite().double().mean()))
        return missed, quantile(mse.numpy(), 0.9).value, -step

    return min(outcomes, key=cost)


def tune_step(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    steps: Sequence[float] = STEP_GRID,
    base: PGD | None = None,
) -> PGD:
    """The paper's PGD with its step chosen on validation `images`. Pass the result as `method`."""
    base, (images, labels) = base or PGD(), model_inputs(model, images, labels)
    results = {step: attack(model, images, labels, method=replace(base, step=step)) for step in steps}
    if not any(result.attacked.any() for result in results.values()):
        raise InputError("Tuning needs at least one correctly classified image.")
    return replace(base, step=best_step({step: r.mse[r.attacked] for step, r in results.items()}))
