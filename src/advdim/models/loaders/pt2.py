"""A program saved by torch.export.save."""

import io
import json
import logging
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from advdim.errors import InputError, first_line
from advdim.models.contract import Classifier, Levels, Resolution, scores_of
from advdim.models.exporting.description import KEY, as_described, parsed
from advdim.models.layout import SQUASHES, Arranged, Layout, described, layout_of, squashed
from advdim.models.outputs import scores_index
from advdim.models.weights import unreadable

CPU = {"type": "cpu", "index": None}  # a device, as the archive writes it
SMALLEST_FREE_BATCH = 2  # export treats a size of 1 as a special case


class Program(nn.Module):
    def __init__(self, graph: fx.GraphModule, dtype: torch.dtype, index: int) -> None:
        super().__init__()
        self.graph, self.dtype, self.index = graph, dtype, index

    def train(self, mode: bool = True) -> "Program":
        """An exported graph keeps the mode that it was exported in."""
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        # No gradient crosses uint8, so a pass that needs one takes the same levels as floats.
        as_given = self.dtype.is_floating_point or torch.is_grad_enabled()
        outputs = self.graph(pixels if as_given else pixels.to(self.dtype))
        return scores_of(outputs[self.index] if self.index else outputs)


def load_pt2(path: Path, resolution: Resolution | None) -> Classifier:
    logging.getLogger("torch.export").setLevel(logging.ERROR)  # it logs a traceback before it raises
    extras = {KEY: ""}
    try:
        program = torch.export.load(_safe_copy_on_cpu(path), extra_files=extras)
    except InputError:
        raise
    except Exception as error:  # PyTorch raises any type on a damaged or a newer archive
        raise unreadable(path, error) from error
    if len(inputs := program.graph_signature.user_inputs) != 1:
        raise InputError(f"{path} must take images alone, but takes {', '.join(map(str, inputs))}.")
    if training := [node for node in program.graph.nodes if _is_training(node, program.graph_module)]:
        raise InputError(
            f"{path} was exported in training mode ({training[0].name}), so an image's scores depend on "
            "chance or on its batch. Call model.eval() before torch.export.export."
        )
    example = next(node for node in program.graph.nodes if node.name == inputs[0]).meta["val"]
    layout = _with_batch_range(layout_of(example.shape, path, resolution), example.shape[0], program)
    graph = _following_its_input(program.module())
    index = _scores_index(graph, program.example_inputs, path)
    squash = _cut_squash(graph)
    network = squashed(Arranged(Program(graph, example.dtype, index), layout), squash)
    notes = [f"The class scores are output {index} of {path.name}; its first holds features."] * bool(index)
    model = described(network, layout, [] if example.dtype.is_floating_point else [Levels()], notes)
    return as_described(model, parsed(extras[KEY], path)) if extras.get(KEY) else model


def _safe_copy_on_cpu(path: Path) -> io.BytesIO:
    """torch.export.load has no map_location, and would unpickle some parts with no restriction."""
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as written:
        for name in archive.namelist():
            if "aotinductor/" in name:
                raise InputError(f"{path} holds compiled code. Save the program with torch.export.save.")
            content = archive.read(name)
            if name.endswith(".pt") and content:
                part = io.BytesIO()
                torch.save(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True), part)
                content = part.getvalue()
            elif name.endswith(".json") and "/extra/" not in name:
                content = json.dumps(json.loads(content, object_hook=lambda o: _checked(o, path))).encode()
            written.writestr(name, content)
    copy.seek(0)
    return copy


def _checked(entry: dict[str, Any], path: Path) -> dict[str, Any]:
    if entry.get("use_pickle"):
        raise InputError(f"{path} holds pickled objects, which could run code. Export plain tensors.")
    return CPU if entry.keys() == CPU.keys() and entry["type"] != "meta" else entry


def _is_training(node: fx.Node, root: nn.Module) -> bool:
    if not any(word in str(node.target) for word in ("batch_norm", "dropout", "scaled_dot_product")):
        return False
    call = node.normalized_arguments(root, normalize_to_only_use_kwargs=True)
    given = call.kwargs if call else {}
    # With no running statistics, a normalization takes those of its input in either mode.
    learning = given.get("training") and given.get("running_mean") is not None
    return bool(learning or (given.get("train") and given.get("p")) or given.get("dropout_p"))


def _with_batch_range(layout: Layout, batch: Any, program: Any) -> Layout:
    if not isinstance(batch, torch.SymInt):
        return layout
    sizes = {str(symbol): bounds for symbol, bounds in program.range_constraints.items()}
    if (bounds := sizes.get(str(batch))) is None:
        return replace(layout, smallest=SMALLEST_FREE_BATCH)
    largest = int(bounds.upper) if bounds.upper < 2**31 else None
    return replace(layout, smallest=max(SMALLEST_FREE_BATCH, int(bounds.lower)), largest=largest)


def _following_its_input(module: fx.GraphModule) -> fx.GraphModule:
    """Export writes the device into each operator that makes a tensor, and asserts types and devices."""
    graph = module.graph
    (images,) = graph.find_nodes(op="placeholder")
    with graph.inserting_after(images):
        device = graph.call_function(getattr, (images, "device"))
    for node in graph.nodes:
        if "assert_tensor_metadata" in str(node.target):
            graph.erase_node(node)
            continue
        arguments: Any = (node.args, node.kwargs)
        node.args, node.kwargs = fx.node.map_aggregate(
            arguments, lambda value: device if isinstance(value, torch.device) else value
        )
    module.recompile()
    return module


def _cut_squash(module: fx.GraphModule) -> str | None:
    """End a graph of one output before its last softmax or sigmoid, and say which it was."""
    output = module.graph.output_node()
    if len(output.all_input_nodes) != 1:
        return None
    (scores,) = output.all_input_nodes
    kind = str(scores.target).removeprefix("aten.").partition(".")[0].replace("_", "")
    if kind not in SQUASHES or scores.args[1:2] not in ((), (1,), (-1,)):
        return None
    output.replace_input_with(scores, scores.all_input_nodes[0])
    module.graph.erase_node(scores)
    module.recompile()
    return kind


def _scores_index(graph: fx.GraphModule, examples: Any, path: Path) -> int:
    if not examples or len(graph.graph.output_node().all_input_nodes) < 2:
        return 0
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return scores_index(graph(*examples[0], **examples[1]))
    except RuntimeError as error:
        raise InputError(f"{path} fails on its own example: {first_line(error)}") from error
