"""One network as a PyTorch module, as ONNX and in int8: what a gradient and a whole attack cost.

    python benchmarks/formats.py PHOTOS [--models timm:NAME,...] [--resolution 64] [--count 8]

Needs the extra `onnx`. Times are CPU seconds, which other work on the machine changes little. The last two
columns are medians over images, of L2 distances and of their ratios to those on the PyTorch module.
"""

import argparse
import copy
import logging
import tempfile
import time
import warnings
from pathlib import Path

import torch
from onnxruntime import quantization
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

import advdim
from advdim.models.adapters import adapted

MODELS = "timm:resnet18.a1_in1k,timm:mobilenetv3_small_100.lamb_in1k"
CALIBRATION_PHOTOS = 32


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, images):
        self.batches = iter({"x": batch.numpy()} for batch in images.split(8))

    def get_next(self):
        return next(self.batches, None)


def forms(model, spare, folder):
    yield "PyTorch", model
    for name, example, axes in (("ONNX", spare[:2], {"x": {0: "n"}}), ("ONNX, batch of 1", spare[:1], None)):
        path = folder / f"{name}.onnx"
        torch.onnx.export(model, (example,), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
        yield name, advdim.load_model(path)
    quantization.quantize_static(
        folder / "ONNX.onnx", folder / "q.onnx", Calibration(spare), per_channel=True
    )
    yield "ONNX, int8", advdim.load_model(folder / "q.onnx")
    observed = quantize_fx.prepare_fx(copy.deepcopy(model.network), get_default_qconfig_mapping(), (spare,))
    observed(model.before(spare))
    yield "PyTorch, int8", adapted(model.rebuilt(list(model.before), quantize_fx.convert_fx(observed)), spare)


def cpu_seconds(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def gradient_seconds(model, images):
    images = images.clone().requires_grad_()
    return min(cpu_seconds(lambda: torch.autograd.grad(model(images).sum(), images))[0] for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--models", default=MODELS)
    parser.add_argument("--resolution", type=int, default=64)
    parser.add_argument("--count", type=int, default=8, help="0 times the gradient alone")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the exporter and the quantizers announce their successors
    logging.disable(logging.WARNING)
    count = options.count or 8
    photos = advdim.load_images(options.photos, options.resolution, limit=count + CALIBRATION_PHOTOS).images
    images, spare = photos[:count], photos[count:]
    print("| Network | Form | Gradient, ms | Attack, s | Distance | Ratio |\n|---|---|---|---|---|---|")
    for name in options.models.split(","):
        first = None
        with tempfile.TemporaryDirectory() as folder:
            for form, model in forms(advdim.load_model(name), spare, Path(folder)):
                row = [name, form, f"{1000 * gradient_seconds(model, images):.0f}"]
                if options.count:
                    seconds, result = cpu_seconds(lambda model=model: advdim.attack(model, images))
                    first = result.distance if first is None else first
                    medians = (d.quantile(0.5) for d in (result.distance, result.distance / first))
                    row += [f"{seconds:.1f}", *(f"{median:.3f}" for median in medians)]
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
