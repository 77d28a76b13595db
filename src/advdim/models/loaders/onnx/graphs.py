"""Reading a graph: which input takes the image, and which output holds the class scores."""

import math
import re
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from advdim.errors import InputError
from advdim.models.layout import SQUASHES

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze")
WEIGHTED = re.compile(r"Gemm|MatMul|Conv")
SCORES = re.compile(r"logit|score|prob|pred|softmax", re.IGNORECASE)
NOT_SCORES = re.compile(r"feat|embed|hidden|pool|aux", re.IGNORECASE)


def shape_of(value: ValueInfoProto) -> list[int | None]:
    return [size.dim_value if size.dim_value > 0 else None for size in value.type.tensor_type.shape.dim]


def type_name(value: ValueInfoProto) -> str:
    return TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()


def attributes(node: NodeProto) -> dict:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def image_input(model: ModelProto, path: Path) -> ValueInfoProto:
    weights = {tensor.name for tensor in model.graph.initializer}  # old exporters list them as inputs too
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise InputError(f"{path} must take images alone, but takes {[value.name for value in inputs]}.")
    return inputs[0]


def is_channels_last(model: ModelProto, image: ValueInfoProto) -> bool:
    """The order of a flat input: as the graph reshapes it, or else that of the framework it came from."""
    shapes = {tensor.name: tensor for tensor in model.graph.initializer}
    shapes |= {n.output[0]: attributes(n).get("value") for n in model.graph.node if n.op_type == "Constant"}
    for node in model.graph.node:
        if node.op_type == "Reshape" and node.input[0] == image.name and shapes.get(node.input[1]):
            shape = numpy_helper.to_array(shapes[node.input[1]])
            if len(shape) == 4:
                return bool(shape[3] == 3 != shape[1])
    return model.producer_name in ("tf2onnx", "keras2onnx")


def nodes_behind(model: ModelProto, name: str) -> list[NodeProto]:
    """Those that `name` is computed from, in the graph's order."""
    needed, kept = {name}, []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            kept.append(node)
            needed |= _read_by(node)
    return kept[::-1]


def _read_by(node: NodeProto) -> set[str]:
    """The branches of an If or a Loop read from the graph around them."""
    inner = [n for attribute in node.attribute for n in attribute.g.node]
    return set(node.input).union(*map(_read_by, inner))


def behind_squash(model: ModelProto, name: str) -> tuple[str | None, str]:
    """The softmax or sigmoid over classes that computes `name`, if one does, and the name of its input."""
    source = name
    for node in reversed(nodes_behind(model, name)):
        if node.op_type in RESHAPES and source in node.output:
            source = node.input[0]
        elif (
            node.op_type.lower() in SQUASHES
            and source in node.output
            and attributes(node).get("axis", 1) in (1, -1)
        ):
            return node.op_type.lower(), node.input[0]
    return None, name


def scores_output(model: ModelProto, wanted: str | None, path: Path) -> str:
    names = [value.name for value in model.graph.output]
    if wanted is not None and wanted not in names:
        raise InputError(f"{path} has no output {wanted!r}. It has {names}.")
    if wanted is not None:
        return wanted
    vectors = [value for value in model.graph.output if _may_be_scores(value)]
    if not vectors:
        raise InputError(f"{path} has no output of class scores, as floats of shape (N, classes): {names}.")
    wide = [value for value in vectors if math.prod(size or 2 for size in shape_of(value)[1:] or [1]) > 1]
    # Logits and their softmax are one candidate.
    found = list({behind_squash(model, v.name)[1]: v.name for v in reversed(wide or vectors)}.values())[::-1]
    if len(vectors) > 1:
        found = [name for name in found if not NOT_SCORES.search(name)] or [v.name for v in vectors]
    named = [name for name in found if SCORES.search(name)]
    heads = [
        name for name in found if all(_is_head_of(model, name, other) for other in found if other != name)
    ]
    for candidates in (named, heads):
        if len(candidates) == 1:
            return candidates[0]
    raise InputError(f"{path} has the outputs {found}. Name the class scores, as in {path}:{found[-1]}")


def _may_be_scores(value: ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type in FLOATS and sum(n != 1 for n in shape_of(value)[1:]) <= 1


def _is_head_of(model: ModelProto, name: str, features: str) -> bool:
    """Whether a layer of weights lies between the output `features` and the output `name`."""
    producer = nodes_behind(model, features)[-1:]
    reached = {features, *(node.input[0] for node in producer if node.op_type == "Identity")}
    weighted = False
    for node in nodes_behind(model, name):
        if reached.intersection(node.input):
            reached.update(node.output)
            weighted |= bool(WEIGHTED.search(node.op_type))
    return weighted


def ending_at(model: ModelProto, name: str) -> ModelProto:
    """The part of the graph that computes `name`, which is its one output."""
    nodes = nodes_behind(model, name)
    read = set().union(*map(_read_by, nodes))
    weights = [tensor for tensor in model.graph.initializer if tensor.name in read]
    listed = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in listed]
    graph = helper.make_graph(nodes, "scores", inputs, [ValueInfoProto(name=name)], weights)
    return helper.make_model(
        graph,
        opset_imports=model.opset_import,
        functions=model.functions,
        ir_version=max(4, model.ir_version),
    )
