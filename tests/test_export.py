"""`advdim export`: files that stand on their own, and that advdim reads back whole."""

import resource
import subprocess
import sys

import numpy as np
import pytest
import timm
import tiny  # noqa: F401
import torch
from PIL import Image
from releases import blank_figures  # noqa: F401
from torch import nn

import advdim
from advdim.errors import InputError
from advdim.models import backbones
from advdim.models.checkpoint import save_checkpoint
from advdim.models.defenses import behind
from advdim.models.denoiser import DnCNN
from advdim.models.own_code import Code, own_backbone, own_defense

pytestmark = pytest.mark.usefixtures("all_unchallenged")

FORMATS = ("safetensors", "pt2", "onnx")
CLASSES = ["blue", "green", 'ré"d, ish']
WITHOUT_ADVDIM = """
import json, sys
sys.modules["advdim"] = None
import onnxruntime, PIL.Image, safetensors.torch, timm, torch

about = json.loads(safetensors.safe_open("m.safetensors", "pt").metadata()["advdim.json"])
network = timm.create_model(about["architecture"].removeprefix("timm:"), num_classes=len(about["classes"]))
network.eval().load_state_dict(safetensors.torch.load_file("m.safetensors"))
mean, std = (torch.tensor(about[key]).view(-1, 1, 1) for key in ("mean", "std"))
extras = {"advdim.json": ""}
program = torch.export.load("m.pt2", extra_files=extras).module()
session = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
for text in (extras["advdim.json"], session.get_modelmeta().custom_metadata_map["advdim.json"]):
    assert json.loads(text)["classes"] == about["classes"] and json.loads(text)["input_size"] == [3, 32, 32]
images, truth = torch.load("truth.pt")
steps = about["resize"]
assert steps.pop("kind") == "timm" and steps.pop("words") and steps.pop("channels") == 3
prepare = timm.data.create_transform(tuple(about["input_size"]), normalize=False, **steps)
images[0] = prepare(PIL.Image.open("photos/photo.jpg")) / 255
for count in (1, 3, 37):
    x = images[:count]
    for scores in (network((x - mean) / std), program(x), session.run(["scores"], {"images": x.numpy()})[0]):
        assert torch.allclose(torch.as_tensor(scores), truth[:count], atol=1e-4)
"""
NETS = """
import torch
def small(classes=3):
    return torch.nn.Sequential(torch.nn.Conv2d(3, classes, 8), torch.nn.Flatten())
def darken(images):
    return images ** 2
def noisy(images):
    return images + torch.rand_like(images)
def through_numpy(images):
    return torch.from_numpy(images.detach().numpy().round(1))
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    pytest.importorskip("onnxruntime")
    folder, network = tmp_path_factory.mktemp("exported"), timm.create_model("test_resnet", num_classes=3)
    network(torch.randn(8, 3, 32, 32))  # for batch statistics that matter
    torch.save(network.eval().state_dict(), folder / "best.pth")
    told = {"weights": folder / "best.pth", "mean": 0.4, "std": (0.2, 0.3, 0.4), "resolution": 32}
    for ending in FORMATS:
        advdim.export("timm:test_resnet", folder / f"m.{ending}", classes=CLASSES, **told)
    (folder / "photos").mkdir()
    Image.fromarray(torch.randint(256, (50, 70, 3)).byte().numpy()).save(folder / "photos/photo.jpg")
    model = advdim.load_model("timm:test_resnet", **told)
    images = torch.cat([advdim.load_images(folder / "photos", model=model).images, torch.rand(36, 3, 32, 32)])
    truth = network((images - 0.4) / torch.tensor(told["std"]).view(3, 1, 1)).detach()
    torch.save((images, truth), folder / "truth.pt")
    return folder, model


@pytest.fixture
def nets(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    return tmp_path / "nets.py"


def test_every_format_runs_without_advdim_at_any_batch_size(exported):
    subprocess.run([sys.executable, "-c", WITHOUT_ADVDIM], cwd=exported[0], check=True)
    for ending in FORMATS:
        assert b"site-packages" not in (exported[0] / f"m.{ending}").read_bytes()


@pytest.mark.parametrize("ending", FORMATS)
def test_advdim_reads_back_classes_preprocessing_and_gradients(exported, few_photos, ending):
    folder, original = exported
    model = advdim.load_model(folder / f"m.{ending}")
    assert (model.classes, model.resolution, model.recipe) == (CLASSES, 32, original.recipe)
    images = advdim.load_images(few_photos / "red", model=model).images.requires_grad_()
    assert torch.equal(images, advdim.load_images(few_photos / "red", model=original).images)
    ours, theirs = (torch.autograd.grad(m(images)[:, 0].sum(), images)[0] for m in (model, original))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_a_studys_network_keeps_its_crop_and_its_regime(photos, tmp_path, command):
    options = {"backbones": "tiny_backbone", "resolutions": [16], "epochs": 1, "limit": 2, "localize": False}
    run = advdim.run_study(photos, out=tmp_path / "run", fit="crop", effort="quick", **options)
    source = run.folder / run.summary["networks"][0]["checkpoint"]
    status, done, _ = command("export", source, "--out", tmp_path / "m.pt2", "--images", photos, "--json")
    assert (status, done["checked"], done["classes"]) == (0, 40, ["blue", "green", "red"])
    advdim.export(tmp_path / "m.pt2", tmp_path / "again.pt2")
    model = advdim.load_model(tmp_path / "again.pt2")
    assert model.regime == "standard" and "center" in str(model.recipe)
    before = source.read_bytes()
    (tmp_path / "link.safetensors").symlink_to(source)
    for out in (source, tmp_path / "link.safetensors"):
        status, _, error = command("export", source, "--out", out, "--overwrite")
        assert status == 2 and "never replaced" in error and source.read_bytes() == before
    assert "--overwrite" in command("export", source, "--out", tmp_path / "m.pt2")[2]


def test_defenses_are_exported_faithfully_or_refused_by_name(tmp_path, nets):
    plain = backbones.build("tiny_backbone", CLASSES, 8, frozen=False, pretrained=False).eval()
    denoiser, images = DnCNN.untrained(3, 4), torch.rand(4, 3, 8, 8)
    for weight in (plain.network[-1].weight, denoiser.layers[-1].weight):
        nn.init.normal_(weight)

    def own(name):
        model = behind(own_defense(Code(f"{nets}:{name}"), 8), plain)
        model.regime = name
        return model

    for model in (behind(denoiser, plain), own("darken")):
        path = advdim.export(model, tmp_path / "m.pt2", overwrite=True).path
        assert torch.allclose(torch.export.load(path).module()(images), model(images), atol=1e-5)
        assert not torch.allclose(model(images), plain(images), atol=1e-3)
    for model, ending, name in [
        (advdim.defend(plain, "jpeg"), "pt2", "JPEG defense"),
        (behind(denoiser, plain), "safetensors", "DnCNN"),
        (own("noisy"), "pt2", "defense noisy"),
        (own("through_numpy"), "pt2", "defense through_numpy"),
    ]:
        with pytest.raises(InputError, match=name):
            advdim.export(model, tmp_path / "refused" / f"m.{ending}")
    assert not list(tmp_path.glob("refused/*"))


def test_a_file_that_gives_other_scores_is_not_published(tmp_path):
    class Shifty(nn.Module):
        def forward(self, images):
            return images.mean((2, 3)) + 0.01 * torch.compiler.is_exporting()

    (tmp_path / "m.pt2").write_text("the earlier export")
    with pytest.raises(InputError, match="other scores"):
        advdim.export(Shifty(), tmp_path / "m.pt2", resolution=8, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the earlier export"]


def test_weights_of_the_users_own_code_reopen_with_that_code(tmp_path, nets, command):
    code, images = Code(f"{nets}:small"), torch.rand(4, 3, 8, 8)
    studied, module = own_backbone(code, CLASSES, 8), code.function().train()
    save_checkpoint(tmp_path / "study.safetensors", studied, code.label, "standard", {"backbone": code})
    a, b = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    assert command("export", code.name, "--weights", tmp_path / "study.safetensors", "--out", a)[0] == 0
    advdim.export(module, b, resolution=8, classes=CLASSES, mean=0.5, std=0.25)
    assert module.training
    for path, truth in ((a, studied(images)), (b, module(4 * images - 2))):
        with pytest.raises(InputError, match="--weights"):
            advdim.load_model(path)
        model = advdim.load_model(code.name, weights=path)
        assert model.classes == CLASSES and np.allclose(model(images).detach(), truth.detach(), atol=1e-5)


def test_a_masked_class_is_exported_and_a_full_disk_is_named(tmp_path):
    network = nn.Sequential(nn.Flatten(), nn.Linear(48, 3))
    network[1].bias.data[2] = -torch.inf
    file = advdim.export(network, tmp_path / "masked.pt2", resolution=4).path
    images = torch.rand(2, 3, 4, 4)
    assert torch.equal(torch.export.load(file).module()(images), network(images))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            advdim.export(network, tmp_path / "full.pt2", resolution=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["masked.pt2"]
