"""Models that come as an ONNX graph."""

import copy
import pickle

import numpy as np
import pytest
import torch
from graphs import Net, assert_same, clear_photos, gradient, photos
from torch import nn

import advdim

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Converting a tensor")


def as_onnx(path, net, example, outputs=("y",), free=True):
    axes = {"x": {0: "n"}} if free else None
    names = {"input_names": ["x"], "output_names": list(outputs), "dynamic_axes": axes}
    torch.onnx.export(net, (example,), path / "m.onnx", dynamo=False, **names)
    return path / "m.onnx"


def by_runtime(path, images):
    session = onnxruntime.InferenceSession(path)
    return torch.cat([torch.from_numpy(session.run(None, {"x": x[None].numpy()})[0]) for x in images])


INPUTS = {  # the example, and how the graph reads it
    "plain": (torch.rand(2, 3, 8, 8), lambda x: x),
    "channels last": (torch.rand(2, 8, 8, 3), lambda x: x.permute(0, 3, 1, 2)),
    "uint8": (torch.ones(2, 8, 8, 3, dtype=torch.uint8), lambda x: x.permute(0, 3, 1, 2).float() / 255),
    "flat": (torch.rand(2, 192), lambda x: x.reshape(-1, 3, 8, 8)),
    "flat, channels last": (torch.rand(2, 192), lambda x: x.reshape(-1, 8, 8, 3).permute(0, 3, 1, 2)),
    "flat gray": (torch.rand(2, 64), lambda x: x.reshape(-1, 1, 8, 8)),
    "gray with no channel axis": (torch.rand(2, 8, 8), lambda x: x[:, None]),
}


@pytest.mark.parametrize("free", [True, False], ids=["any batch", "fixed batch"])
@pytest.mark.parametrize("kind", INPUTS)
def test_onnx_has_the_scores_and_gradient_of_its_source(tmp_path, kind, free):
    (example, enter), channels = INPUTS[kind], 1 if "gray" in kind else 3
    net = Net(enter, channels=channels)
    model = advdim.load_model(as_onnx(tmp_path, net, example, free=free))
    assert (model.resolution, model.channels) == (8, channels)
    assert_same(model, net.scores, photos(5, channels))


def test_onnx_scores_are_the_runtimes_own_even_in_a_copy(tmp_path):
    path, images = as_onnx(tmp_path, Net(), photos(1), free=False), photos()
    model = advdim.load_model(path)
    with torch.no_grad():
        for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert same(images).equal(by_runtime(path, images))


@pytest.mark.parametrize(
    ("names", "leave"),
    [
        (["a", "b"], lambda features, logits: (features, logits)),
        (["a", "b"], lambda features, logits: (logits, features)),
        (["embedding", "b"], lambda features, logits: (features / features.norm(dim=1)[:, None], logits)),
        (["label", "b", "c"], lambda _, logits: (logits.argmax(1), logits, logits.softmax(1))),
        (["score", "b"], lambda _, logits: (logits.softmax(1).amax(1), logits)),
    ],
)
def test_onnx_scores_are_found_among_several_outputs(tmp_path, names, leave):
    net = Net(leave=leave)
    assert_same(advdim.load_model(as_onnx(tmp_path, net, photos(), names)), net.scores, photos())


def test_onnx_outputs_that_could_both_be_scores_must_be_named(tmp_path):
    net = Net(leave=lambda features, logits: (features[:, :4] * 2, logits))
    path = as_onnx(tmp_path, net, photos(), ["a", "b"])
    with pytest.raises(advdim.InputError, match=r"\['a', 'b'\].*m\.onnx:b"):
        advdim.load_model(path)
    assert_same(advdim.load_model(f"{path}:b"), net.scores, photos())


def test_onnx_that_ends_in_a_softmax_is_attacked_like_its_source(tmp_path):
    net = Net(leave=lambda _, logits: (300 * logits).softmax(1))
    images = clear_photos(net, 3)
    path = as_onnx(tmp_path, net, images)
    result = advdim.attack(advdim.load_model(path), images)
    assert (by_runtime(path, result.adversarial).argmax(1) != by_runtime(path, images).argmax(1)).all()
    torch.testing.assert_close(result.distance, advdim.attack(net.scores, images).distance, rtol=0.03, atol=0)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": photos(64).numpy()}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantized_onnx_has_the_runtimes_scores_and_a_float_gradient(tmp_path, form):
    # Rounded weights move a pool's maximum here and there, which many images average out.
    net, images, path = Net(), photos(64), tmp_path / "int8.onnx"
    source, uint8 = as_onnx(tmp_path, net, images), quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=uint8)
    else:
        options = {"per_channel": True, "reduce_range": True, "activation_type": uint8}
        quantization.quantize_static(source, path, Calibration(), quantization.QuantFormat[form], **options)
    model, truth = advdim.load_model(path), by_runtime(path, images)
    with torch.no_grad():
        assert model(images).equal(truth)
    assert (model(images) - truth).norm() < 0.03 * truth.norm()
    assert (
        torch.cosine_similarity(gradient(model, images).flatten(), gradient(net, images).flatten(), 0) > 0.95
    )


@pytest.mark.parametrize("form", ["static", "dynamic"])
def test_the_twin_of_onnx_rounds_where_rounding_decides_the_scores(tmp_path, form):
    net, images, path = Net(), photos(), tmp_path / "int8.onnx"
    net.stem[2], net.stem[1].bias.data[0] = nn.ReLU(), 150.0  # one loud channel coarsens all the others
    net.block[0].weight.data[:, 0] = net.head.weight.data[:, :4] = 0
    source, uint8 = as_onnx(tmp_path, net, images), quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=uint8)
    else:
        quantization.quantize_static(source, path, Calibration(), activation_type=uint8, reduce_range=True)
    model, truth = advdim.load_model(path), by_runtime(path, images)
    assert (model(images) - truth).norm() < 0.03 * truth.norm() < (net(images) - truth).norm() / 4
    assert gradient(model, images).any()


def test_onnx_whose_softmax_is_quantized_is_fooled(tmp_path):
    net, images, path = Net(leave=lambda _, logits: (5 * logits).softmax(1)), photos(2), tmp_path / "q.onnx"
    options = {"reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(as_onnx(tmp_path, net, images), path, Calibration(), **options)
    result = advdim.attack(advdim.load_model(path), images, effort="quick")
    assert (by_runtime(path, result.adversarial).argmax(1) != by_runtime(path, images).argmax(1)).all()


def test_onnx_that_cannot_be_converted_is_attacked_with_no_gradient(tmp_path):
    helper, weight = onnx.helper, torch.randn(48, 2)
    weight -= weight.mean(0)
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["x"], ["flat"]),
            helper.make_node("FusedMatMul", ["flat", "w"], ["z"], domain="com.microsoft"),
        ],
        "linear",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 3, 4, 4])],
        [helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, ["n", 2])],
        [onnx.numpy_helper.from_array(np.asarray(weight), "w")],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), tmp_path / "m.onnx")
    model, images = advdim.load_model(tmp_path / "m.onnx"), 0.4 + 0.2 * torch.rand(2, 3, 4, 4)
    assert "no gradient" in model.notes[0] and "FusedMatMul" in model.notes[0]
    exact = (images.flatten(1) @ weight.diff()).abs()[:, 0] / weight.diff().norm()
    torch.testing.assert_close(advdim.attack(model, images).distance, exact, rtol=0.05, atol=0)


def test_a_twin_that_disagrees_with_the_runtime_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr("advdim.models.loaders.onnx.loader.converted", lambda graph: Net())
    path, images = as_onnx(tmp_path, Net(), photos()), photos()
    model = advdim.load_model(path)
    assert "differ from ONNX Runtime" in model.notes[0]
    torch.testing.assert_close(model(images), by_runtime(path, images))
