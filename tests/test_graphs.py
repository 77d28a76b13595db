"""Models that come as a graph: .pt2 and ONNX."""

import copy
import io
import pickle
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn

import advdim

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


class Net(nn.Module):
    """`enter` makes (N, C, H, W) of the input, and `leave` makes the outputs of features and logits."""

    def __init__(self, enter=lambda x: x, leave=lambda features, logits: logits, channels=3):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())
        self.pool, self.head = nn.MaxPool2d(4), nn.Linear(32, 4)
        self.enter, self.leave = enter, leave
        self.eval()

    def features(self, images):
        stem = self.stem(images)
        return self.pool(stem + self.block(stem)).reshape(images.shape[0], -1)

    def scores(self, images):
        return self.head(self.features(images))

    def forward(self, given):
        features = self.features(self.enter(given))
        return self.leave(features, self.head(features))


def photos(count=5, channels=3):
    smooth = nn.functional.interpolate(torch.rand(count, channels, 3, 3), 8, mode="bilinear")
    return (smooth * 255).round() / 255


def gradient(model, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(model(images)[:, 1].sum(), images)[0]


def assert_same(model, truth, images):
    with torch.no_grad():
        torch.testing.assert_close(model(images), truth(images))
    torch.testing.assert_close(gradient(model, images), gradient(truth, images))


def as_pt2(path, net, batch=None):
    shapes = None if batch is None else ({0: batch},)
    torch.export.save(torch.export.export(net, (photos(4),), dynamic_shapes=shapes), path / "m.pt2")
    return path / "m.pt2"


def as_onnx(path, net, example, outputs=("y",), free=True):
    axes = {"x": {0: "n"}} if free else None
    names = {"input_names": ["x"], "output_names": list(outputs), "dynamic_axes": axes}
    torch.onnx.export(net, (example,), path / "m.onnx", dynamo=False, **names)
    return path / "m.onnx"


def by_runtime(path, images):
    session = onnxruntime.InferenceSession(path)
    return torch.cat([torch.from_numpy(session.run(None, {"x": x[None].numpy()})[0]) for x in images])


@pytest.mark.parametrize("batch", [None, torch.export.Dim("n"), torch.export.Dim("n", min=3, max=6)])
def test_a_program_takes_any_number_of_images(tmp_path, batch):
    net = Net()
    model = advdim.load_model(as_pt2(tmp_path, net, batch))
    assert model.resolution == 8
    for count in (1, 13):
        assert_same(model, net, photos(count))


@pytest.mark.parametrize(
    "leave", [lambda features, logits: (features, logits), lambda _, logits: (300 * logits).softmax(1)]
)
def test_a_program_is_attacked_like_its_source(tmp_path, leave):
    net, images = Net(leave=leave), photos(5)
    distance = advdim.attack(advdim.load_model(as_pt2(tmp_path, net)), images).distance
    torch.testing.assert_close(distance, advdim.attack(net.scores, images).distance, rtol=0.03, atol=0)


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.Dropout()])
def test_a_program_in_training_mode_is_refused(tmp_path, layer):
    with pytest.raises(advdim.InputError, match=r"training mode.*model\.eval\(\)"):
        advdim.load_model(as_pt2(tmp_path, nn.Sequential(layer, Net())))


def test_a_program_that_takes_uint8(tmp_path):
    net, example = Net(lambda x: x.permute(0, 3, 1, 2).float() / 255), INPUTS["uint8"][0]
    torch.export.save(torch.export.export(net, (example,)), tmp_path / "m.pt2")
    assert_same(advdim.load_model(tmp_path / "m.pt2"), net.scores, photos())
    with pytest.raises(advdim.InputError, match="takes uint8"):
        advdim.load_model(tmp_path / "m.pt2", mean=0.5)


def test_a_program_from_another_device(tmp_path):
    net = Net(leave=lambda _, logits: logits.float() + torch.arange(4, device=logits.device))
    with (
        zipfile.ZipFile(as_pt2(tmp_path, net)) as source,
        zipfile.ZipFile(tmp_path / "gpu.pt2", "w") as moved,
    ):
        for name in source.namelist():
            on_gpu = source.read(name).replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 7')
            moved.writestr(name, on_gpu)
    assert b'"cuda"' in (tmp_path / "gpu.pt2").read_bytes()
    model = advdim.load_model(tmp_path / "gpu.pt2")
    assert_same(model, net, photos())
    assert copy.deepcopy(model).to("meta")(photos().to("meta")).shape == (5, 4)


def test_a_program_with_a_pickled_object_is_refused(tmp_path):
    part = io.BytesIO()
    torch.save(((nn.Identity(),), {}), part)
    with (
        zipfile.ZipFile(as_pt2(tmp_path, Net())) as source,
        zipfile.ZipFile(tmp_path / "o.pt2", "w") as other,
    ):
        for name in source.namelist():
            other.writestr(name, part.getvalue() if name.endswith(".pt") else source.read(name))
    with pytest.raises(advdim.InputError, match="could run code"):
        advdim.load_model(tmp_path / "o.pt2")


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
    net, images = Net(leave=lambda _, logits: (300 * logits).softmax(1)), photos(3)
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
    net, images, path = Net(), photos(), tmp_path / "int8.onnx"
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
