"""A quantized or half-precision graph, written again in float32.

A quantized activation is replaced by the real number that it stands for. It saturates as before, which
also keeps a ReLU that the quantizer folded into its range, and is rounded only on request.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from advdim.models.loaders.onnx.graphs import attributes

OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.DOUBLE)
UNARY = ("GlobalAveragePool", "AveragePool", "Sigmoid", "LeakyRelu", "Softmax")
PRIVATE_ATTRIBUTES = ("channels_last", "opset")  # of ONNX Runtime's own QLinear operators


def is_half(model: ModelProto) -> bool:
    return any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)


def is_quantized(model: ModelProto) -> bool:
    return any("quantize" in node.op_type.lower() for node in model.graph.node)


def in_float32(model: ModelProto, *, rounding: bool = False) -> ModelProto:
    writer = _Writer(
        {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}, rounding
    )
    for node in model.graph.node:
        writer.rewrite(node)
    read = {name for node in writer.nodes for name in node.input}
    read |= {name for node in writer.nodes for a in node.attribute for n in a.g.node for name in n.input}
    weights = [
        numpy_helper.from_array(array.astype(np.float32) if array.dtype.kind == "f" else array, name)
        for name, array in writer.constants.items()
        if name in read
    ]
    graph = helper.make_graph(writer.nodes, "twin", model.graph.input, model.graph.output, weights)
    graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT
    return helper.make_model(
        graph, opset_imports=model.opset_import, functions=model.functions, ir_version=model.ir_version
    )


class _Writer:
    def __init__(self, constants: dict[str, np.ndarray], rounding: bool) -> None:
        self.constants, self.rounding = constants, rounding
        self.nodes: list[NodeProto] = []
        self.real: set[str] = set()  # quantized tensors that now hold real numbers, not levels

    def rewrite(self, node: NodeProto) -> None:
        kind, inputs, options = node.op_type, [*node.input, "", "", ""], attributes(node)
        output = node.output[0]
        if kind == "Constant" and "value" in options:
            self.constants[output] = numpy_helper.to_array(options["value"])
        elif kind == "Identity" and inputs[0] in self.constants:
            self.constants[output] = self.constants[inputs[0]]
        elif kind == "Cast" and options["to"] in OTHER_FLOATS:
            self.add("Cast", inputs[:1], output, to=TensorProto.FLOAT)
        elif kind == "QuantizeLinear":
            self.saturate(inputs[0], inputs[1], inputs[2], output)
        elif kind == "DequantizeLinear":
            self.add("Identity", [self.value(inputs[:3], axis=options.get("axis", 1))], output)
        elif kind == "DynamicQuantizeLinear":  # the levels become the values themselves
            self.add("Identity", [self.rounded_to_its_range(inputs[0])], output)
            self.constants |= {
                node.output[1]: np.ones((), np.float32),
                node.output[2]: np.zeros((), np.uint8),
            }
        elif kind in ("ConvInteger", "MatMulInteger"):
            axis = 0 if kind == "ConvInteger" else -1
            operands = [
                self.value([inputs[0], "", inputs[2]]),
                self.value([inputs[1], "", inputs[3]], axis=axis),
            ]
            self.add(kind.removesuffix("Integer"), operands, output, **options)
        elif kind.startswith("QLinear") or kind == "QGemm":
            self.linear(kind.removeprefix("QLinear").removeprefix("Q"), inputs, output, options)
        else:
            self.nodes.append(node)
            if self.real.intersection(node.input) and kind != "Shape":  # pooling and reshaping keep the scale
                self.real.update(node.output)

    def linear(self, kind: str, inputs: list[str], output: str, options: dict[str, Any]) -> None:
        """An operator that takes each operand with its scale and zero point."""
        options = {key: value for key, value in options.items() if key not in PRIVATE_ATTRIBUTES}
        if kind == "Concat":
            operands = [self.value(inputs[i : i + 3]) for i in range(2, len(inputs) - 3, 3)]
            scale, zero = inputs[:2]
        elif kind in UNARY:
            operands, (scale, zero) = [self.value(inputs[:3])], inputs[3:5]
        else:
            axis = 0 if kind == "Conv" or options.get("transB") else -1
            operands = [self.value(inputs[:3]), self.value(inputs[3:6], axis=axis)]
            bias, scale, zero = inputs[6:9] if kind == "Gemm" else (inputs[8], *inputs[6:8])
            if bias:
                step = self.constants[inputs[1]] * self.constants[inputs[4]] * options.get("alpha", 1.0)
                operands.append(self.constant(self.constants[bias] * step))
        if scale:
            self.saturate(self.add(kind, operands, **options), scale, zero, output)
        else:
            self.add(kind, operands, output, **options)

    def value(self, operand: list[str], axis: int = 1) -> str:
        """The name of the real numbers that a tensor, its scale and its zero point stand for."""
        name, scale, zero = operand
        if name in self.real:
            return name
        step = np.asarray(self.constants[scale] if scale else 1, np.float32).squeeze()
        shift = np.asarray(self.constants[zero] if zero else 0, np.float32).squeeze()
        if name not in self.constants:  # an input in uint8, or one that is quantized as it comes
            return self.add("Mul", [self.add("Sub", [name, self.constant(shift)]), self.constant(step)])
        levels = self.constants[name].astype(np.float32)
        shape = [-1 if i == axis % levels.ndim else 1 for i in range(levels.ndim)]
        step, shift = (v.reshape(shape) if v.ndim else v for v in (step, shift))
        return self.constant((levels - shift) * step)

    def saturate(self, name: str, scale: str, zero: str, output: str) -> None:
        shift = self.constants[zero] if zero else np.zeros((), np.uint8)
        if shift.size > 1:  # weights, quantized for each channel as the graph runs
            self.add("Identity", [name], output)
        else:
            levels = np.iinfo(shift.dtype)
            bounds = [
                (level - shift.item()) * self.constants[scale].item() for level in (levels.min, levels.max)
            ]
            if self.rounding:
                name = self.rounded(name, self.constant(self.constants[scale].item()))
            self.add("Clip", [name, *map(self.constant, bounds)], output)
        self.real.add(output)

    def rounded(self, name: str, step: str) -> str:
        return self.add("Mul", [self.add("Round", [self.add("Div", [name, step])]), step])

    def rounded_to_its_range(self, name: str) -> str:
        if not self.rounding:
            return name
        ends = [self.add(kind, [name], keepdims=0) for kind in ("ReduceMax", "ReduceMin")]
        high = self.add("Max", [ends[0], self.constant(np.finfo(np.float32).eps)])
        span = self.add("Sub", [high, self.add("Min", [ends[1], self.constant(0)])])
        return self.rounded(name, self.add("Div", [span, self.constant(255)]))

    def constant(self, values: Any) -> str:
        name = f"advdim_constant_{len(self.constants)}"
        self.constants[name] = np.asarray(values, np.float32)
        return name

    def add(self, kind: str, inputs: Sequence[str], output: str = "", **options: Any) -> str:
        output = output or f"advdim_value_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **options))
        return output
