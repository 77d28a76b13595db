import copy
import io
import os
import shlex
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from truth import convnet, on_grid

import advdim
from advdim.models import backbones
from advdim.models.checkpoint import save_checkpoint
from advdim.models.denoiser import DnCNN, load_denoiser
from advdim.models.jpeg import JPEG

MEAN, STD = (
    torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1),
    torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1),
)


def test_timm_normalizes_by_its_own_configuration():
    images, network = (
        torch.rand(2, 3, 32, 32),
        timm.create_model("test_resnet.r160_in1k", pretrained=True).eval(),
    )
    model = advdim.load_model("timm:test_resnet.r160_in1k")
    torch.testing.assert_close(model(images), network((images - 0.5) / 0.5))
    assert model.resolution == 160 and model.classes[0].startswith("tench")


def test_local_weights(tmp_path):
    images = torch.rand(2, 3, 32, 32)
    ours, theirs = (
        timm.create_model("resnet10t", num_classes=3).eval(),
        torchvision.models.resnet18(num_classes=3).eval(),
    )
    save_file(ours.state_dict(), tmp_path / "a.safetensors")
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in theirs.state_dict().items()}},
        tmp_path / "b.pth",
    )
    for name, file, network in (
        ("timm:resnet10t", "a.safetensors", ours),
        ("torchvision:resnet18", "b.pth", theirs),
    ):
        torch.testing.assert_close(
            advdim.load_model(name, weights=tmp_path / file)(images), network((images - MEAN) / STD)
        )
    with pytest.raises(advdim.InputError, match=r"a\.safetensors does not fit"):
        advdim.load_model("timm:resnet18", weights=tmp_path / "a.safetensors")


def test_transformers_matches_its_own_processor(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=16, patch_size=8, id2label={0: "cat", 1: "dog"}, **sizes)
    network = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.1, 0.2, 0.3])
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    images, model = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8), advdim.load_model(f"hf:{tmp_path}")
    torch.testing.assert_close(
        model(images / 255), network(**processor(list(images), return_tensors="pt")).logits
    )
    assert model.classes == ["cat", "dog"] and model(torch.rand(1, 3, 24, 24)).shape == (1, 2)


@pytest.mark.parametrize("suffix", [".safetensors", ".pth", ".pt2", ".onnx"])
@pytest.mark.parametrize("content", [b"<!DOCTYPE html><html>Not found</html>", b"PK\x03\x04 cut short", b""])
def test_a_broken_file_is_named(tmp_path, suffix, content):
    if suffix == ".onnx":
        pytest.importorskip("onnxruntime")
    (tmp_path / f"broken{suffix}").write_bytes(content)
    with pytest.raises(advdim.InputError, match=rf"broken\{suffix} (is a web page|cannot be read)"):
        advdim.load_model(tmp_path / f"broken{suffix}")


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_torchscript_is_named_with_the_formats_that_replace_it(tmp_path, suffix):
    path = tmp_path / f"m{suffix}"
    torch.save({}, path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("m/constants.pkl", b"")  # by this part PyTorch knows TorchScript
    with pytest.raises(advdim.InputError, match=r"is TorchScript.*\.pt2.*ONNX"):
        advdim.load_model(path)


def test_a_checkpoint_from_before_pytorch_1_6_is_converted_by_the_command_given(tmp_path):
    network, path = timm.create_model("test_resnet", num_classes=3), tmp_path / "old one.pth"
    torch.save({"state_dict": network.state_dict()}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(advdim.InputError, match=r"before PyTorch 1\.6.*If you trust it") as refusal:
        advdim.load_model("timm:test_resnet", weights=path)
    arguments = shlex.split(str(refusal.value).partition(": python ")[2])
    subprocess.run([sys.executable, *arguments], check=True)
    model = advdim.load_model("timm:test_resnet", weights=arguments[-1])
    torch.testing.assert_close(model.network.state_dict(), network.state_dict())


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_never_run(tmp_path, zipped):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"weight": Makes()}, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(advdim.InputError, match=r"w\.pth"):
        advdim.load_model("timm:resnet10t", weights=tmp_path / "w.pth")
    assert not (tmp_path / "made").exists()


@given(st.sampled_from([1, 3]), st.integers(1, 40), st.integers(1, 40), st.integers(1, 100))
def test_jpeg_equals_the_real_codec_with_and_without_a_gradient(channels, height, width, quality):
    image, file = on_grid(1, channels, height, width), io.BytesIO()
    levels = (image[0] * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy()
    Image.fromarray(levels).save(file, "JPEG", quality=quality)
    real = torch.from_numpy(np.atleast_3d(np.array(Image.open(file)))).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        assert JPEG(quality)(image).equal(real)
    assert JPEG(quality)(image.requires_grad_()).equal(real)


def test_the_gradient_through_jpeg_predicts_the_real_codec():
    images, weights, codec = (
        (0.3 + 0.4 * on_grid(4, 3, 32, 27)).requires_grad_(),
        torch.randn(4, 3, 32, 27),
        JPEG(75),
    )
    (gradient,) = torch.autograd.grad((codec(images) * weights).sum(), images)
    with torch.no_grad():
        gain = ((codec(images + 0.02 * gradient) - codec(images)) * weights).sum()
        blind = (
            (codec(images + 0.02 * weights * gradient.norm() / weights.norm()) - codec(images)) * weights
        ).sum()
    assert gain > blind and 0.5 < gain / (0.02 * gradient.square().sum()) < 1.5


def test_attacks_go_through_jpeg():
    model, images = advdim.defend(convnet(), "jpeg"), on_grid(12, 3, 16, 16)
    result = advdim.attack(model, images)
    assert result.success.all() and (model(result.adversarial).argmax(1) != result.prediction).all()


def test_black_and_white_pixels_have_a_gradient_behind_a_denoiser():
    images = torch.randint(2, (1, 3, 4, 4)).float().requires_grad_()
    DnCNN.untrained(3, 4).eval()(images).sum().backward()  # it starts as the identity
    assert (images.grad == 1).all()


def test_a_published_style_of_gray_dncnn_loads(tmp_path):
    layers = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1))
    torch.save(
        {f"model.{name}": value for name, value in layers.state_dict().items()}, tmp_path / "dncnn.pth"
    )
    images = torch.rand(2, 3, 8, 8)
    expected = torch.cat([plane - layers(plane) for plane in images.split(1, 1)], 1).clamp(0, 1)
    torch.testing.assert_close(load_denoiser(tmp_path / "dncnn.pth")(images), expected)


@pytest.mark.parametrize(
    "wrap", [lambda net: lambda x: net(x), lambda net: net.forward], ids=["lambda", "method"]
)
def test_a_defense_leaves_a_training_network_behind_a_function_untouched(wrap, unchallenged):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    before = copy.deepcopy(net.state_dict())
    advdim.attack(advdim.defend(wrap(net), "jpeg"), on_grid(2, 3, 8, 8))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in net.modules())


def test_a_defense_keeps_what_is_known_of_the_model():
    model = advdim.load_model("timm:test_resnet.r160_in1k", resolution=(24, 32))
    defended = advdim.defend(model, "jpeg")
    assert defended.resolution == (24, 32) and defended.classes == model.classes
    assert defended.recipe == model.recipe and defended.notes == model.notes != []


@pytest.mark.parametrize("name", ["levit_128s", "repvit_m0_9", "test_resnet"])
def test_a_backbone_starts_from_equal_scores_and_its_head_can_learn(name):
    model, images = (
        backbones.build(name, ["a", "b"], 32, frozen=False, pretrained=False),
        torch.rand(4, 3, 32, 32),
    )
    scores = model.train()(images)
    nn.functional.cross_entropy(scores, torch.tensor([0, 1, 0, 1])).backward()
    assert not scores.any()
    assert any(p.ndim > 1 and p.grad is not None and p.grad.any() for p in backbones.head_of(model.network))


def test_a_checkpoint_remembers_its_regime(tmp_path):
    model = backbones.build("test_resnet", ["a", "b"], 32, frozen=False, pretrained=False)
    save_checkpoint(tmp_path / "m.safetensors", model, "test_resnet", "adversarial")
    loaded = advdim.load_model(tmp_path / "m.safetensors")
    assert (loaded.regime, loaded.recipe) == ("adversarial", None)
    assert advdim.defend(loaded, "jpeg").regime == "adversarial"


def test_a_factory_gets_a_normalization_in_front(color_model):
    images = torch.rand(2, 3, 4, 4)
    model = advdim.load_model(color_model, mean=(0.1, 0.2, 0.3), std=0.5)
    expected = advdim.load_model(color_model)((images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5)
    torch.testing.assert_close(model(images), expected)
    assert "mean (0.1, 0.2, 0.3) and std (0.5)" in model.notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": (123.7, 116.3, 103.5)}, "by 255"),
        ({"mean": (0.5, 0.5)}, "one number or 3"),
        ({"std": 0}, "positive"),
        ({"std": float("nan")}, "one number or 3"),
        ({"resolution": (3, 32, 32)}, "height, width"),
        ({"resolution": 0}, "between 1 and 4096"),
        ({"classes": "a,b,c"}, "a list"),
    ],
)
def test_a_wrong_description_is_named(color_model, options, message):
    with pytest.raises(advdim.InputError, match=message):
        advdim.load_model(color_model, **options)


def test_a_typo_in_a_backbones_tag_is_named():
    assert backbones.checked_backbone("timm:test_resnet.r160_in1k") == "test_resnet.r160_in1k"
    with pytest.raises(advdim.InputError, match=r"Did you mean 'test_resnet\.r160_in1k'"):
        backbones.checked_backbone("test_resnet.r160_in1x")
