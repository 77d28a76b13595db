"""The faster copies that a search runs on. Verification never sees them.

Every choice follows from the device and the model, and is checked on outputs. None depends on a clock.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType

import torch
from torch import Tensor, nn

from advdim.attacks.diagnostics.diagnosis import Diagnosis
from advdim.attacks.diagnostics.outputs import apart
from advdim.attacks.engine.graphs import recordable
from advdim.attacks.engine.queue import Engine
from advdim.attacks.engine.stepping import Network
from advdim.attacks.goal import Goal, linearize
from advdim.attacks.rowwise import dot, size, unit
from advdim.attacks.speedups import folding
from advdim.errors import first_line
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


class Unfit(Exception):
    """Why a way to speed a model up does not serve."""


@dataclass(frozen=True)
class Copies:
    fast: Network
    exact: Network  # in float32, whatever the precision of `fast` is
    scores: Network  # for queries: it takes a batch of any size, and gives no gradient


def copies_of(model: Model, diagnosis: Diagnosis, engine: Engine, attacks: int) -> Copies:
    maker = _Maker(diagnosis, engine, attacks * diagnosis.activations)
    if diagnosis.surrogate or not diagnosis.ordinary:
        found = ", ".join(diagnosis.findings) or "a step function"
        log.info("Half precision and compilation were skipped: the diagnosis found %s", found)
        fast = exact = maker.network(diagnosis.surrogate or diagnosis.wrap(model))
        # A random model's surrogate averages its draws. Any other has the model's own scores, at a price.
        scores = exact if diagnosis.random or not diagnosis.surrogate else maker.whole(model)
    else:
        plain, exact = attempt("Folding", lambda: maker.folded(model)) or (model, maker.whole(model))
        fast = attempt("Half precision", lambda: maker.halved(plain, exact)) or exact
        fast, scores = attempt("Compilation", lambda: maker.compiled(fast)) or fast, exact
    # A model with a twin answers queries itself, so it may wait for the host where its gradient does not.
    query, probe = partial(engine.map, scores), diagnosis.probe
    queries_recordable = scores.recordable and recordable(lambda: query(probe), probe.device)
    return Copies(fast, exact, Network(query, queries_recordable))


def attempt[T](name: str, build: Callable[[], T]) -> T | None:
    try:
        return build()
    except Exception as error:  # any model may object to any of this, and must still run
        log.info("%s was skipped: %s", name, first_line(error))
        return None


@dataclass(frozen=True)
class _Maker:
    diagnosis: Diagnosis
    engine: Engine
    work: int  # bytes of activations over all attacks

    def network(self, logits: Logits) -> Network:
        if self.diagnosis.random:
            log.info("CUDA graphs were skipped: a random model may draw on the host")
            return Network(logits)
        return Network(logits, recordable(lambda: self.gradient(logits), self.diagnosis.probe.device))

    def whole(self, model: Model) -> Network:
        return self.network(self.diagnosis.wrap(model))

    def gradient(self, logits: Logits) -> Tensor:
        """Of the margin, at the probe."""
        true = self.diagnosis.logits
        goal = Goal(true.argmax(1), torch.ones_like(true[:, 0]))
        weights = goal.against(goal.rivals(true))
        return self.engine.map(lambda x, w: linearize(logits, x)[1](w), self.diagnosis.probe, weights)

    def check(self, logits: Logits, precision: str) -> None:
        found = self.engine.map(lambda x: linearize(logits, x)[0], self.diagnosis.probe)
        if not (apart(found, self.diagnosis.logits) <= TOLERANCE[precision]).all():
            raise Unfit(f"the copy's outputs in {precision} differ from the model's")

    def folded(self, model: Model) -> tuple[Model, Network]:
        probe = self.diagnosis.probe
        if not isinstance(model, nn.Module) or self.diagnosis.affine:
            raise Unfit("the model is linear, or no module")
        plain = folding.folded(model, probe[:1])
        if not probe.is_cuda:  # there, its own layout reuses the kernels that verification has planned
            plain.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.check(self.diagnosis.wrap(plain), "float32")
        return plain, self.whole(plain)

    def halved(self, model: Model, exact: Network) -> Network:
        probe, dtype = self.diagnosis.probe, half_precision(model, self.diagnosis)
        depthwise = probe.is_cuda and self.diagnosis.depthwise
        if depthwise and self.work < DEPTHWISE_FROM:
            raise Unfit("cuDNN would take longer to build depthwise kernels than so short a job can save")
        maker = replace(self, engine=Engine(self.engine.sizes[:1])) if depthwise else self

        cast = None  # autocast alone still gives most of the gain
        if isinstance(module := model, nn.Module):
            cast = attempt("Casting the weights", lambda: folding.halved(module, probe[:1], dtype))
        precision = str(dtype).removeprefix("torch.")
        network = Network(_autocast(self.diagnosis.wrap(cast or model), dtype), exact.recordable, precision)
        maker.check(network, precision)

        true = self.gradient(exact)
        if dtype == torch.float16:
            scale = 2.0 ** round(math.log2(SCALED_PEAK / float(size(true, "linf").max())))
            network = replace(network, loss_scale=scale)
        noise = max(0.0, 1 - float(dot(unit(maker.gradient(network)), unit(true))[0]) ** 2)
        if noise > MOST_NOISE:
            raise Unfit(f"the copy's gradient in {precision} differs from the model's")
        logits = self.for_full_batches(network.logits, exact.logits) if depthwise else network.logits
        return replace(network, logits=logits, noise=noise)

    def compiled(self, network: Network) -> Network:
        """For full batches alone, since each further shape would compile again."""
        if not network.recordable:
            raise Unfit("it is only for a model that runs in CUDA graphs")
        if self.work < COMPILE_FROM:
            raise Unfit("it would take longer than so short a job can save")
        batch = self.diagnosis.probe[:1].repeat(self.engine.slots, 1, 1, 1)
        logits = self.for_full_batches(compiled(network, batch), network.logits)
        return replace(network, logits=logits, compiled=True)

    def for_full_batches(self, full: Logits, other: Logits) -> Logits:
        slots = self.engine.slots
        return lambda images: (full if len(images) == slots else other)(images)


def half_precision(model: Model, diagnosis: Diagnosis) -> torch.dtype:
    if diagnosis.affine or diagnosis.activations < HALVE_FROM:
        raise Unfit("the model is linear, or too small to gain")
    if diagnosis.probe.is_cuda:
        return torch.float16
    if not (diagnosis.probe.is_cpu and torch.cpu.get_capabilities().get("avx512_bf16")):
        raise Unfit("this processor has no bfloat16")
    if isinstance(model, nn.Module):
        products, values = folding.multiplications(model, diagnosis.probe[:1])
        if products > DENSE * values:
            return torch.bfloat16
    raise Unfit("on a CPU it pays only for a module with many multiplications for each value")


def _autocast(model: Logits, dtype: torch.dtype) -> Logits:
    def logits(images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, dtype, cache_enabled=False):
            return model(images)

    return logits


def compiled(network: Network, batch: Tensor) -> Logits:
    """For batches like this one."""

    def logits(images: Tensor) -> Tensor:
        return network.logits(images)

    # PyTorch compiles one piece of code only eight times, so each network gets a copy of its own.
    own = FunctionType(logits.__code__.replace(), globals(), closure=logits.__closure__)
    fused = torch.compile(own, dynamic=False, fullgraph=True)  # a part left eager would pass for success
    found, pullback = linearize(fused, batch)
    pullback(torch.ones_like(found))
    if not (apart(found, linearize(logits, batch)[0]) <= TOLERANCE[network.precision]).all():
        raise Unfit("the compiled outputs differ from the model's")
    return fused
