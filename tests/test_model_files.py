"""What a model's file says of itself is used, or the run stops and names it."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from releases import blank_figures, measure  # noqa: F401
from torch import nn
from torchvision import transforms

import advdim

MEAN, STD = [0.3, 0.4, 0.5], [0.2, 0.1, 0.3]
IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
FACTORY = "import timm\ndef build():\n    return timm.create_model('test_resnet', num_classes=2)\n"


@pytest.fixture(params=["timm", "factory"])
def name(request, tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    return "timm:test_resnet" if request.param == "timm" else f"{tmp_path}/net.py:build"


@pytest.fixture
def network():
    return timm.create_model("test_resnet", num_classes=2, zero_init_last=False).eval()


def test_a_checkpoint_of_madrylabs_robustness(name, network, tmp_path):
    statistics = {"new_mean": torch.tensor(MEAN).view(3, 1, 1), "new_std": torch.tensor(STD).view(3, 1, 1)}
    parts = {"normalizer": statistics, "model": network.state_dict()}
    parts |= {"attacker.normalize": statistics, "attacker.model": network.state_dict()}
    state = {f"module.{part}.{key}": value for part, values in parts.items() for key, value in values.items()}
    torch.save({"model": state, "epoch": 90}, tmp_path / "robust.pt")
    model = advdim.load_model(name, weights=tmp_path / "robust.pt")
    torch.testing.assert_close(model(IMAGES), network(transforms.Normalize(MEAN, STD)(IMAGES)))


@pytest.mark.parametrize("scale", [1, 255])
def test_entries_beside_the_weights(name, network, tmp_path, scale):
    about = {"mean": [scale * value for value in MEAN], "std": torch.tensor(STD) * scale, "img_size": 32}
    about["class_to_idx"] = {"dog": 1, "cat": 0}
    torch.save({"state_dict": network.state_dict()} | about, weights := tmp_path / "best.pt")
    told = {}
    if "net.py" in name:  # which may normalize for itself
        with pytest.raises(advdim.InputError, match="states the mean"):
            advdim.load_model(name, weights=weights)
        told = {"mean": MEAN, "std": STD}
    model = advdim.load_model(name, weights=weights, **told)
    torch.testing.assert_close(model(IMAGES), network(transforms.Normalize(MEAN, STD)(IMAGES)))
    assert (model.resolution, model.classes) == (32, ["cat", "dog"])


def test_an_entry_that_cannot_be_read_is_named_until_the_user_gives_it(network, tmp_path):
    torch.save({"state_dict": network.state_dict(), "mean": np.array(MEAN)}, weights := tmp_path / "best.pt")
    with pytest.raises(advdim.InputError, match=r"'mean'.*--mean"):
        advdim.load_model("timm:test_resnet", weights=weights)
    assert "0.3, 0.4, 0.5" in advdim.load_model("timm:test_resnet", weights=weights, mean=MEAN).notes[-1]


def test_a_checkpoint_of_13_bands(tmp_path):
    network, images = timm.create_model("test_resnet", in_chans=13).eval(), torch.rand(2, 13, 32, 32)
    torch.save(network.state_dict(), tmp_path / "bands.pt")
    model = advdim.load_model("timm:test_resnet", weights=tmp_path / "bands.pt", mean=[0.1] * 13, std=1)
    torch.testing.assert_close(model(images), network(images - 0.1))


def as_onnx(path, shape, weight, **metadata):
    """A linear layer on the flattened input. Returns it as ONNX Runtime runs it."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper = onnx.helper
    nodes = [helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("MatMul", ["flat", "w"], ["z"])]
    ends = [("x", shape), ("z", [shape[0], weight.shape[1]])]
    inputs, outputs = (
        [helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, size)] for end, size in ends
    )
    graph = helper.make_graph(
        nodes, "linear", inputs, outputs, [onnx.numpy_helper.from_array(weight.numpy(), "w")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    session = runtime.InferenceSession(path)
    return lambda x: torch.cat(
        [torch.from_numpy(session.run(None, {"x": one[None].numpy()})[0]) for one in x]
    )


def test_an_ultralytics_classifier(tmp_path):
    about = {"author": "Ultralytics", "task": "classify", "imgsz": "[8, 8]", "names": "{0: 'hen', 1: 'fox'}"}
    run = as_onnx(tmp_path / "yolo.onnx", [1, 3, 8, 8], torch.randn(192, 2), **about)
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 34, 3), dtype=np.uint8))
    photo.save(tmp_path / "photo.png")
    model = advdim.load_model(tmp_path / "yolo.onnx")
    own = transforms.Compose([transforms.Resize(8), transforms.CenterCrop(8), transforms.ToTensor()])
    torch.testing.assert_close(model(advdim.load_images(tmp_path, model=model).images), run(own(photo)[None]))
    assert model.classes == ["hen", "fox"]


def test_the_range_and_the_order_that_onnx_defines(tmp_path):
    about = {"Image.NominalPixelRange": "NominalRange_0_255", "Image.BitmapPixelFormat": "Bgr8"}
    run = as_onnx(tmp_path / "net.onnx", [1, 3, 32, 32], torch.randn(3072, 2) / 1000, **about)
    found = advdim.load_model(tmp_path / "net.onnx")(IMAGES)
    torch.testing.assert_close(found, run(255 * IMAGES.flip(1)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [[1, 784, 1], [1, 1, 784], [1, 784, 1, 1], ["n", 784]])
def test_flat_digits_with_axes_left_over(tmp_path, shape):
    run, digits = as_onnx(tmp_path / "net.onnx", shape, torch.randn(784, 10)), torch.rand(3, 1, 28, 28)
    model = advdim.load_model(tmp_path / "net.onnx")
    assert (model.resolution, model.channels) == (28, 1)
    torch.testing.assert_close(model(digits), run(digits.reshape(3, *shape[1:])))


class Caffe(nn.Module):
    """Right on the tinted photos only if it gets blue first, from 0 to 255."""

    def forward(self, images):
        return (images.mean((2, 3)) - 100).relu()


@pytest.mark.usefixtures("unchallenged")
def test_a_caffe_network_is_advised_to_an_option_that_works(photos, tmp_path):
    with pytest.raises(advdim.InputError, match=r"--mean 0 --std 1/255 --bgr, accuracy is 100%"):
        measure(Caffe(), photos, tmp_path)
    run = measure(Caffe(), photos, tmp_path, mean=0, std="1/255", bgr=True, limit=12)
    assert run.summary["results"][0]["accuracy"] == 1
