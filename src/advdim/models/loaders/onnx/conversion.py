"""From a float32 graph to a PyTorch module, through onnx2pytorch."""

import copy
import tempfile
import warnings
from pathlib import Path

import onnx
import onnx2pytorch
import onnxruntime
from onnx import ModelProto, numpy_helper
from torch import nn

from advdim.models.contract import Rounded


def converted(model: ModelProto) -> nn.Module:
    # It warns in every pass, of nothing that a user can change. Its result is checked instead.
    warnings.filterwarnings("ignore", module="onnx2pytorch")
    module = onnx2pytorch.ConvertModel(_folded(model))
    for node in module.onnx_model.graph.node:
        if node.op_type == "Round":
            setattr(module, module.mapping[node.output[0]], Rounded())
    return module.eval().requires_grad_(False)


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
