"""A torch.ao int8 model run in float32, on its dequantized weights.

Each quantized operator is replaced as it runs, which serves eager and FX quantization alike. Activations
saturate where int8 would, which also gives a fused ReLU6 its ceiling, and are rounded only on request.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from advdim.models.contract import Model, Rounded, clamped

# Operators with no packed weights. Each takes the arguments of its quantized namesake, less the output's
# scale and zero point.
FLOAT_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "add_scalar": torch.add,
    "mul_scalar": torch.mul,
    "matmul": torch.matmul,
    "cat": torch.cat,
    "batch_norm2d": lambda x, w, b, mean, var, eps: functional.batch_norm(x, mean, var, w, b, eps=eps),
    "layer_norm": functional.layer_norm,
    "group_norm": functional.group_norm,
    "instance_norm": lambda x, weight, bias, eps: functional.instance_norm(
        x, None, None, weight, bias, eps=eps
    ),
    "hardswish": functional.hardswish,
    "leaky_relu": lambda x, slope, inplace: functional.leaky_relu(x, slope),
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "relu6": lambda x, inplace=False: functional.relu6(x),
    "prelu": lambda x, weight: functional.prelu(x, weight.dequantize().to(x.device)),
}
UNSCALED = ("add_scalar", "mul_scalar", "relu6")  # these are given no scale for their output
# By name, because PyTorch has deprecated these, and a float model must not need them.
LEVELS = {"torch.quint8": (0, 255), "torch.qint8": (-128, 127), "torch.qint32": (-(2**31), 2**31 - 1)}
MARKERS = ("FloatFunctional", "FXFloatFunctional")  # these only mark a place in a float model


def is_quantized(module: nn.Module) -> bool:
    if type(module).__name__ in MARKERS:
        return False
    path = type(module).__module__.split(".")
    return path[:3] == ["torch", "ao", "nn"] and "quantized" in path and "reference" not in path


def is_dynamic(module: nn.Module) -> bool:
    return is_quantized(module) and "dynamic" in type(module).__module__.split(".")


class Dequantized(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.rounding = model, False
        self.layers: dict[tuple[int, torch.device], tuple[Any, Callable[[Tensor], Tensor]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"layers": {}}  # a copy has packed weights of its own

    def forward(self, images: Tensor) -> Any:
        with _InFloat(self):
            return self.model(images)

    def layer(self, packed: Any, name: str, device: torch.device) -> Callable[[Tensor], Tensor]:
        """Unpacking takes longer than a pass, so it is done once."""
        key = (id(packed), device)
        if key not in self.layers:
            self.layers[key] = (packed, _unpacked(packed, name, device))
        return self.layers[key][1]


def _unpacked(packed: Any, name: str, device: torch.device) -> Callable[[Tensor], Tensor]:
    kind = name.split("_")[0] if "transpose" not in name else name[: len("conv_transpose2d")]
    unpack = getattr(torch.ops.quantized, f"{kind}_unpack{'_fp16' if name.endswith('fp16') else ''}")
    weight, bias = unpack(packed)
    weight, bias = weight.dequantize().to(device), None if bias is None else bias.detach().to(device)
    if kind == "linear":
        return lambda x: functional.linear(x, weight, bias)
    rank = weight.ndim - 2  # a one-dimensional convolution is packed as a two-dimensional one
    names = ("stride", "padding", "dilation", *["output_padding"] * ("transpose" in kind))
    options = {key: getattr(packed, key)()[-rank:] for key in names} | {"groups": packed.groups()}
    return lambda x: getattr(functional, kind)(x, weight, bias, **options)


class _InFloat(TorchFunctionMode):
    def __init__(self, owner: Dequantized) -> None:
        super().__init__()
        self.owner, self.levels = owner, LEVELS["torch.quint8"]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.quantize_per_tensor:
            self.levels = LEVELS[str(args[3])]
            return self._saturated(*args[:3])
        if func in (torch.dequantize, Tensor.dequantize) and not args[0].is_quantized:
            return args[0]
        if getattr(func, "__module__", "").endswith("ops.quantized"):
            named = sorted(kwargs, key=lambda key: (key.endswith("zero_point"), key.endswith("scale")))
            return self._operator(func.__name__, [*args, *map(kwargs.get, named)])
        return func(*args, **kwargs)

    def _saturated(self, values: Tensor, scale: Any, zero_point: Any) -> Tensor:
        low, high = (float(scale) * (level - int(zero_point)) for level in self.levels)
        if self.owner.rounding:
            values = Rounded()(values / float(scale)) * float(scale)
        return clamped(values, low, high)

    def _operator(self, name: str, args: list[Any]) -> Tensor:
        plain = name if name == "leaky_relu" else name.removesuffix("_relu")
        if name.startswith(("conv", "linear")) and not any(f in name for f in ("_add", "leaky", "tanh")):
            values, output = self.owner.layer(args[1], name, args[0].device)(args[0]), args[2:]
            output = [] if "dynamic" in name else output
        elif plain == "elu":  # alone in taking its own argument last
            values, output = functional.elu(args[0], *args[3:4]), args[1:3]
        elif plain in FLOAT_OPERATORS:
            cut = len(args) if plain in UNSCALED else -2
            values, output = FLOAT_OPERATORS[plain](*args[:cut]), args[cut:]
        else:
            raise NotImplementedError(f"quantized::{name} has no differentiable twin")
        if "_relu" in name and name != "leaky_relu":
            values = values.relu()
        return self._saturated(values, *output) if output else values
