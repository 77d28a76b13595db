"""The faster copies that a search runs on. Verification never sees them.

Every choice follows from the device and the model, and is checked on outputs. None depends on a clock.
"""

import logging
import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from advdim.attacks.diagnostics.diagnosis import Diagnosis
from advdim.attacks.diagnostics.outputs import apart
from advdim.attacks.engine import folding
from advdim.attacks.engine.queue import Engine
from advdim.attacks.engine.stepping import Network, never_waits
from advdim.attacks.goal import Goal, linearize
from advdim.attacks.rowwise import dot, size, unit
from advdim.models.contract import Logits, Model

# On logits, as a share of those in play. Most of half precision's error is a bias, which the search removes.
TOLERANCE = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.15}
MOST_NOISE = 0.25  # squared sine of a half-precision gradient's error; past it the search loses its way
HALVE_FROM = 2**18  # bytes of activations for an image; under that, casting costs more than it saves
DENSE = 100  # multiplications for each activation, from which bfloat16 pays on a CPU. MobileNets have 40
SCALED_PEAK = 4.0  # of a scaled input gradient: 2^14 under float16's largest, and 2^16 over its least
# Bytes of activations over all attacks, of which a GPU goes through 10^10 to 10^11 a second. cuDNN takes 5 s
# to build depthwise kernels in half precision for each batch shape, and compiling takes half a minute.
DEPTHWISE_FROM, COMPILE_FROM = 15 * 10**10, 2 * 10**12
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Copies:
    fast: Network
    exact: Network  # in float32, whatever the precision of `fast` is


_kept: dict[object, Copies] = {}  # of the latest model alone, so that no pile of graphs fills the card


def copies_of(model: Model, diagnosis: Diagnosis, engine: Engine, attacks: int) -> Copies:
    """They are kept for the next call, for as long as the model lives and stays the same."""
    if diagnosis.surrogate or not diagnosis.ordinary:
        return Copies(*[Network(diagnosis.surrogate or diagnosis.wrap(model))] * 2)
    work = attacks * diagnosis.activations
    if not (diagnosis.probe.is_cuda and isinstance(model, nn.Module)):  # only graphs are dear to make
        return _build(model, diagnosis, engine, work)[0]
    # The outputs on noise, which is the same in every call, reveal a change of code or of buffers.
    contents = torch.cat([diagnosis.logits[1], *(p.detach().sum()[None] for p in model.parameters())])
    key = (
        id(model),
        diagnosis.probe.shape,
        work >= DEPTHWISE_FROM,
        work >= COMPILE_FROM,
        diagnosis.findings,
        contents.cpu().numpy().tobytes(),
    )
    if key not in _kept:
        _kept.clear()
        copies, independent = _build(model, diagnosis, engine, work)
        if not independent:  # keeping these would keep the model alive
            return copies
        _kept[key] = copies
        weakref.finalize(model, _kept.pop, key, None)
    return _kept[key]


def _build(model: Model, diagnosis: Diagnosis, engine: Engine, work: int) -> tuple[Copies, bool]:
    """The copies, and whether they are free of the model itself."""
    probe, device = diagnosis.probe, diagnosis.probe.device
    goal = Goal(diagnosis.logits.argmax(1), torch.ones(len(probe), device=device))
    weights = goal.against(goal.rivals(diagnosis.logits))

    def slope(network: Logits, engine: Engine = engine) -> Tensor:
        return engine.map(lambda x, w: linearize(network, x)[1](w), probe, weights)

    def checked(build: Callable[[], Network], engine: Engine = engine) -> Network | None:
        try:
            network = build()
            logits = engine.map(lambda x: linearize(network, x)[0], probe)
            if not (apart(logits, diagnosis.logits) <= TOLERANCE[network.precision]).all():
                raise ArithmeticError(f"its {network.precision} outputs differ from the model's")
            network.recordable = never_waits(lambda: slope(network, engine), device)
            return network
        except Exception as error:  # any model may object to any of this, and must still run
            log.info("A faster copy was skipped: %s", error)
            return None

    plain = model
    if isinstance(model, nn.Module) and not diagnosis.affine:
        with suppress(Exception):  # it cannot be copied
            plain = folding.folded(model, probe[:1])
            # On a GPU, the model's own layout reuses the kernels that verification has planned.
            plain = plain if probe.is_cuda else plain.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    exact = checked(lambda: Network(diagnosis.wrap(plain)))
    if not exact:
        plain, exact = model, Network(diagnosis.wrap(model))
        exact.recordable = never_waits(lambda: slope(exact), device)

    def half(dtype: torch.dtype) -> Network:
        inner = plain
        if isinstance(plain, nn.Module):
            with suppress(Exception):  # autocast alone still gives most of the gain
                inner = folding.halved(plain, probe[:1], dtype).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        network, true = (
            Network(_autocast(diagnosis.wrap(inner), dtype), False, str(dtype).removeprefix("torch.")),
            slope(exact),
        )
        if dtype == torch.float16:
            network.loss_scale = 2.0 ** round(math.log2(SCALED_PEAK / float(size(true, "linf").max())))
        network.noise = max(0.0, 1 - float(dot(unit(slope(network, halving)), unit(true))[0]) ** 2)
        if network.noise > MOST_NOISE:
            raise ArithmeticError(f"its {network.precision} gradient differs from the model's")
        return network

    dtype, depthwise = half_precision(plain, diagnosis), probe.is_cuda and diagnosis.depthwise
    halving = Engine(engine.sizes[:1]) if depthwise else engine
    fast = (
        dtype and (work >= DEPTHWISE_FROM or not depthwise) and checked(lambda: half(dtype), halving)
    ) or exact
    if depthwise and fast is not exact:
        fast = _for_full_batches(fast, fast.logits, exact.logits, engine.slots)
    if probe.is_cuda and work >= COMPILE_FROM and fast.recordable:
        fast = _compiled(fast, probe[:1].expand(engine.slots, -1, -1, -1).contiguous()) or fast
    return Copies(fast, exact), plain is not model


def half_precision(model: Model, diagnosis: Diagnosis) -> torch.dtype | None:
    if diagnosis.affine or diagnosis.activations < HALVE_FROM:
        return None
    if diagnosis.probe.is_cuda:
        return torch.float16
    features = torch.cpu.get_capabilities()
    if diagnosis.probe.is_cpu and isinstance(model, nn.Module) and features.get("avx512_bf16"):
        products, values = folding.multiplications(model, diagnosis.probe[:1])
        return torch.bfloat16 if products > DENSE * values else None
    return None


def _autocast(model: Logits, dtype: torch.dtype) -> Logits:
    def logits(images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, dtype, cache_enabled=False):
            return model(images)

    return logits


def _compiled(network: Network, batch: Tensor) -> Network | None:
    """For full batches alone, since each further shape would compile again."""
    eager, slots = network.logits, len(batch)
    try:
        compiled = torch.compile(eager, dynamic=False)
        logits, pullback = linearize(compiled, batch)
        pullback(torch.ones_like(logits))
        if not (apart(logits, linearize(eager, batch)[0]) <= TOLERANCE[network.precision]).all():
            raise ArithmeticError("its outputs differ from the model's")
    except Exception as error:  # no compiler, no memory, a model that cannot be traced
        log.info("Compilation was skipped: %s", error)
        return None
    return _for_full_batches(network, compiled, eager, slots)


def _for_full_batches(network: Network, full: Logits, other: Logits, slots: int) -> Network:
    return replace(
        network, logits=lambda images: (full if len(images) == slots else other)(images), steppers={}
    )
