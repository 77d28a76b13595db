"""From a float32 graph to a PyTorch module, through onnx2pytorch."""

import copy
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx2pytorch
import onnxruntime
import torch
from onnx import ModelProto, numpy_helper
from torch import Tensor, nn

from advdim.models.contract import Rounded

# Their second input is a shape or a list of axes, which the converter reads number by number.
SHAPED = ("Reshape", "Expand", "Squeeze", "Unsqueeze", "Split", "Pad", "ReduceMean", "ReduceSum", "ReduceMax")


def converted(model: ModelProto) -> nn.Module:
    # It warns in every pass, of nothing that a user can change. Its result is checked instead.
    warnings.filterwarnings("ignore", module="onnx2pytorch")
    module = onnx2pytorch.ConvertModel(_folded(model))
    graph = module.onnx_model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Round":
            setattr(module, module.mapping[node.output[0]], Rounded())
        elif node.op_type in SHAPED and len(node.input) > 1 and node.input[1] in constants:
            shape = torch.tensor(numpy_helper.to_array(constants[node.input[1]]))
            operator = getattr(module, module.mapping[node.output[0]])
            operator.register_forward_pre_hook(partial(_with_shape, shape))
    return module.eval().requires_grad_(False)


def _with_shape(shape: Tensor, operator: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """`shape` stays on the host. Reading the converter's own from a GPU would rule out CUDA graphs."""
    return (inputs[0], shape, *inputs[2:])


def _folded(model: ModelProto) -> ModelProto:
    """The converter needs each layer's weights as initializers, and not as the result of other nodes."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    # This level folds constants, and brings in no operator of ONNX Runtime's own.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder) / "folded.onnx")
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)


def with_free_batch(model: ModelProto, batch: int) -> ModelProto:
    """A guess, to be checked: each reshape to the fixed batch size keeps that of its input instead."""
    model = copy.deepcopy(model)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for index, node in enumerate(model.graph.node):
        if node.op_type == "Reshape" and node.input[1] in weights:
            shape = numpy_helper.to_array(weights[node.input[1]]).copy()
            if shape[:1].tolist() == [batch]:
                shape[0], node.input[1] = 0, f"advdim_shape_{index}"
                model.graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
                node.ClearField("attribute")  # allowzero
    return model
