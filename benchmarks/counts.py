"""What makes a job slow on a GPU, counted on a CPU under a GPU's settings.

    python benchmarks/counts.py MODEL IMAGES RESOLUTION [COUNT]

Batch sizes are those for a card of 80 GiB, steps answer late as recorded ones do, and float16 is imitated by
rounding each layer's output.
"""

import math
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from workloads import Workload

from advdim import devices
from advdim.attacks import attacker
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine import graphs, sizes
from advdim.attacks.speedups import copies, folding
from advdim.attacks.strategy.figures import Figures, Quantile
from advdim.attacks.strategy.stages import Scope
from advdim.bounds.quantile import RATES

GPU = torch.device("cuda")
STREAM = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=lambda: None))


def rounding(model: nn.Module, image: torch.Tensor, dtype: torch.dtype) -> nn.Module:
    model = folding.folded(model, image)
    *body, _ = [layer for layer in model.modules() if isinstance(layer, folding.WEIGHTED)]
    for layer in body:
        layer.to(dtype).float().register_forward_hook(lambda _, inputs, output: output.to(dtype).float())
    return model


def main(name: str, source: str, px: str, count: str = "2000") -> None:
    work, shapes = Workload.load(name, source, int(px), int(count)), set()
    work.model.register_forward_pre_hook(lambda _, inputs: shapes.add(len(inputs[0])))
    with (
        mock.patch.object(devices, "free_memory", lambda device: 80 * 2**30),
        mock.patch.object(attacker, "slots_for", lambda device, *job: sizes.slots_for(GPU, *job)),
        mock.patch.object(attacker, "batch_sizes", lambda device, slots: sizes.batch_sizes(GPU, slots)),
        mock.patch.multiple(copies, recordable=lambda *_: True, half_precision=lambda *_: torch.float16),
        mock.patch.object(copies, "_autocast", lambda model, dtype: model),
        mock.patch.object(folding, "halved", rounding),
        mock.patch.object(copies, "COMPILE_FROM", math.inf),  # it changes no count
        mock.patch.object(graphs.Graphs, "record", lambda _, work, device: SimpleNamespace(replay=work)),
        mock.patch.object(torch.cuda, "current_stream", lambda device: STREAM),
    ):
        ready, x, labels = (
            attacker.Attacker(work.model, work.images, attacks=int(count)),
            work.images,
            work.labels,
        )
        results = ready.run(
            x,
            labels,
            labels < 0,
            logits=ready.logits(x),
            method="auto",
            constraints=Constraints(),
            scope=Scope(figures=Figures(quantiles=tuple(Quantile.over(r, labels >= 0) for r in RATES))),
        )
    counts = ready.engine.counts
    print(f"Slot-steps run over those needed: {counts['slots'] / counts['busy']:.2f}")
    print(f"Batch shapes: {sorted(shapes)}")
    print(f"Rows for each image: {counts['float16'] / len(x):.2f} in float16")
    print(f"And in float32, with verification: {counts['float32'] / len(x):.2f}")
    print(f"Steps one after another: {counts['steps']}, for {results.steps.mean():.1f} an image")
    print(f"Of those, replayed: {counts['replayed'] / counts['steps']:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
