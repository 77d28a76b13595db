"""A faster copy of the model for the search. Verification never sees it."""

import copy
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from advdim import devices, storage
from advdim.attacks import kernels, winograd
from advdim.attacks.diagnosis import Diagnosis
from advdim.attacks.engine import Engine
from advdim.attacks.goal import linearize
from advdim.attacks.rowwise import dot, unit
from advdim.models.contract import Logits, Model

TYPICAL_STEPS = 25
COMPILE_AFTER = {"cuda": 120.0, "cpu": 2400.0}  # seconds of eager work that repay a compilation
REDUCE_FROM = 2**23  # bytes of activations in a batch; under that, casting costs more than it saves
TRIAL_FROM = 4  # attacks
TOLERANCE = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.05}  # as a share of the largest logit
WORTHWHILE = 1.25  # speed-up that a trial must show
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Accelerated:
    model: Logits
    exact: Logits  # in float32, whatever `precision` is
    precision: str = "float32"
    compiled: bool = False
    logit_error: float = 0.0  # of `model`, as a share of the largest logit
    false_bend: float = 0.0  # squared sine of its gradient's error, which a search would take for a bend

    def in_float32(self) -> "Accelerated":
        return self if self.precision == "float32" else Accelerated(self.exact, self.exact)

    def at(self, effort: str) -> "Accelerated":
        """Reduced precision costs up to a percent in distance, which is what a thorough search is for."""
        return self.in_float32() if effort == "thorough" else self


def engine_for(diagnosis: Diagnosis, image: Tensor) -> Engine:
    """Slots follow from sizes and not from timings, so that one machine always batches alike."""
    need = diagnosis.bytes_per_image + 16 * image.nbytes
    if image.device.type == "cuda":
        fits = torch.cuda.get_device_properties(image.device).total_memory * 0.3 / need
        slots = min(512, 2 ** max(0, int(fits).bit_length() - 1))
    else:  # beyond a few hundred megabytes a CPU only loses its caches
        slots = min(256, max(320 * 2**20 // need, min(4, 2**32 // need), 1))
    on_gpu = image.device.type == "cuda"
    return Engine(1 if "batch" in diagnosis.findings else slots, fixed_shape=on_gpu, graphs=on_gpu)


def accelerate(
    model: Model, diagnosis: Diagnosis, probe: Tensor, engine: Engine, attacks: int
) -> Accelerated:
    """Fold, reduce the precision and compile, each only if the outputs agree and the job repays it."""
    reference = diagnosis.wrap(model)
    if not isinstance(model, nn.Module) or diagnosis.affine or not diagnosis.ordinary:
        return Accelerated(reference, reference)
    probe = torch.cat([probe[:1], torch.rand_like(probe[:1])])[: engine.slots]
    with torch.no_grad():
        truth = reference(probe)

    def checked(build: Callable[[], Logits], tolerance: float) -> Logits | None:
        try:
            candidate = build()
            logits, gradient = linearize(candidate, probe)
            agrees = ((logits - truth).abs().amax(1) <= tolerance * truth.abs().amax(1)).all()
            return candidate if agrees and gradient(lambda z: z[:, 0] - z[:, 1]).any() else None
        except Exception as error:  # any model may object to any of this, and must still run
            log.info("Acceleration skipped: %s", error)
            return None

    def folded(dtype: torch.dtype, amend: Callable[[nn.Module], nn.Module]) -> Logits:
        return _fast(diagnosis.wrap(amend(_folded(model, probe, dtype))), dtype)

    def copy_in(precision: str, amend: Callable[[nn.Module], nn.Module]) -> Logits | None:
        return checked(lambda: folded(getattr(torch, precision), amend), TOLERANCE[precision])

    def seconds(name: str, candidate: Logits, count: int) -> float:
        batch = probe[:1].expand(count, -1, -1, -1).contiguous()
        key = (repr(model), tuple(batch.shape), devices.describe(probe.device), torch.__version__, name)
        return _remembered(key, lambda: gradient_seconds(candidate, batch))

    on_cpu, count = probe.device.type == "cpu", min(engine.slots, attacks)
    tuned = kernels.pack if on_cpu else _same  # a GPU's own library already chooses among kernels
    exact = copy_in("float32", tuned) or copy_in("float32", _same) or reference
    best = Accelerated(exact, exact)
    if attacks >= TRIAL_FROM and diagnosis.bytes_per_image * count >= REDUCE_FROM:
        # A trial must stay cheap beside the job, and a CPU is full at a small batch.
        few = min(count, 4) if on_cpu else count
        dtype = _reduced_precision(probe.device)
        reduced = str(dtype).removeprefix("torch.")
        half = dtype and copy_in(reduced, tuned)
        if half and seconds("half", half, few) * WORTHWHILE < seconds("float32", exact, few):
            best = _with_errors(Accelerated(half, exact, reduced), probe)
        elif on_cpu and not half and any(map(winograd.suits, model.modules())):
            quick = checked(lambda: folded(torch.float32, lambda copy: tuned(winograd.transform(copy))), 1e-4)
            if quick and seconds("winograd", quick, few) < seconds("float32", exact, few):
                best = Accelerated(quick, quick)

    if attacks >= 16 * engine.slots and not diagnosis.findings:
        eager = seconds(f"eager {best.precision}", best.model, count)
        if eager * TYPICAL_STEPS * attacks / count > COMPILE_AFTER.get(probe.device.type, torch.inf):
            plain = copy_in(best.precision, _same) if on_cpu else best.model  # without our own kernels
            compiled = _compiled(plain or reference, count)
            if seconds(f"compiled {best.precision}", compiled, count) * WORTHWHILE < eager:
                best = replace(best, model=compiled, compiled=True)
    return best


def _with_errors(half: Accelerated, probe: Tensor) -> Accelerated:
    (rough, rough_slope), (true, true_slope) = linearize(half.model, probe), linearize(half.exact, probe)
    top = true.topk(2).indices
    gradients = [slope(lambda z: z.gather(1, top).diff())[:1] for slope in (rough_slope, true_slope)]
    return replace(
        half,
        logit_error=float(((rough - true).abs().amax(1) / true.abs().amax(1)).max()),
        false_bend=min(0.25, 1 - float(dot(*map(unit, gradients))) ** 2),
    )


def _same(model: nn.Module) -> nn.Module:
    return model


def _reduced_precision(device: torch.device) -> torch.dtype | None:
    if device.type == "cpu":
        return torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else None
    return torch.float16


def _folded(model: nn.Module, probe: Tensor, dtype: torch.dtype) -> nn.Module:
    """A frozen, channels-last copy, with each batch normalization folded into the convolution before it."""
    model = copy.deepcopy(model).requires_grad_(False)
    convolutions: list[nn.Conv2d] = []
    latest: list[Tensor] = []
    pairs: dict[nn.Module, nn.Conv2d] = {}

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            convolutions.append(module)
            latest[:] = [output]
        elif latest and inputs[0] is latest[0] and module.running_mean is not None:
            pairs[module] = convolutions[-1]

    watched = [
        m for m in model.modules() if isinstance(m, nn.Conv2d) or type(m) in (nn.BatchNorm2d, BatchNormAct2d)
    ]
    hooks = [module.register_forward_hook(watch) for module in watched]
    with torch.no_grad():
        model(probe[:1].clone())
    for hook in hooks:
        hook.remove()
    for parent in list(model.modules()):
        for name, norm in parent.named_children():
            if conv := pairs.get(norm):
                stats: Any = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
                conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *stats)
                setattr(parent, name, getattr(norm, "act", nn.Identity()))
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.to(dtype)
    return model.to(memory_format=torch.channels_last)


def _fast(model: Logits, dtype: torch.dtype) -> Logits:
    def logits(images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            return model(images)

    return logits


def _compiled(model: Logits, slots: int) -> Logits:
    """Compiled for full batches alone, since each new shape would compile again."""
    compiled = torch.compile(model, dynamic=False)
    return lambda images: (compiled if len(images) == slots and images.requires_grad else model)(images)


def gradient_seconds(model: Logits, batch: Tensor) -> float:
    times = []
    for _ in range(2 if batch.device.type == "cpu" else 4):
        start = time.perf_counter()
        float(linearize(model, batch)[1](lambda z: z[:, 0]).sum())  # reading the sum waits for the device
        times.append(time.perf_counter() - start)
    return min(times)


def _remembered(key: tuple[object, ...], trial: Callable[[], float]) -> float:
    """A trial's seconds, kept on disk: timings vary, and the same seed must give the same rows."""
    path = storage.cache_folder() / "trials" / f"{storage.key_of(key)}.json"
    if path.exists():
        return json.loads(path.read_text())
    try:
        result = trial()
        storage.write_text(path, json.dumps(result))
    except Exception as error:  # no compiler, no memory for the batch, a read-only cache
        log.info("Trial skipped: %s", error)
        return torch.inf
    return result
