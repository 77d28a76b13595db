"""A study with the user's own backbone and defense."""

import pytest
import torch
from releases import blank_figures  # noqa: F401
from torch import nn

import advdim
from advdim.errors import InputError
from advdim.models.backbones import head_of
from advdim.models.own_code import Code, own_backbone

pytestmark = pytest.mark.usefixtures("all_unchallenged")

NETS = """
from pathlib import Path
from torch import nn

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        from own_sizes import WIDTH
        self.conv, self.out = nn.Conv2d(3, WIDTH, 3, 2), nn.Linear(4 * WIDTH, classes)

    def forward(self, x):
        x = nn.functional.adaptive_avg_pool2d(self.conv(4 * x - 2).relu(), 2)
        return self.out(x.view(len(x), -1))

def small(classes):
    Path(__file__).with_name("ran").touch()
    return Net(classes)

def blur():
    return nn.AvgPool2d(3, 1, 1, count_include_pad=False)

def darken(images):
    return images / 2

def wide(classes):
    return Net(classes + 1)

def flat(images):
    return images.flatten(1)
"""
SMALL = {"resolutions": [16], "epochs": 15, "limit": 4, "localize": False, "effort": "quick"}


def write_nets(folder):
    (folder / "own_sizes.py").write_text("WIDTH = 8")
    (folder / "nets.py").write_text(NETS)
    return folder / "nets.py"


@pytest.fixture(scope="module")
def study(photos, tmp_path_factory):
    nets = write_nets(tmp_path_factory.mktemp("own"))
    toml = nets.with_name("study.toml")
    toml.write_text(f'images = "{photos}"\nbackbones = "nets.py:small"\nregimes = "standard, nets.py:blur"')
    return advdim.run_study(toml, out=nets.with_name("run"), **SMALL), nets


def test_they_learn_and_reopen_only_with_their_code_named(study, photos, command, tmp_path):
    run, nets = study
    assert run.ok and [(r["model"], r["regime"], r["accuracy"]) for r in run.summary["results"]] == [
        ("nets.py:small", "standard", 1),
        ("nets.py:small", "nets.py:blur", 1),
    ]
    path = run.folder / run.summary["networks"][1]["checkpoint"]
    nets.with_name("ran").unlink()
    status, _, error = command("measure", path, photos, "--out", tmp_path / "no")
    assert status == 2 and "nets.py:small,nets.py:blur --weights" in error
    assert not nets.with_name("ran").exists()

    again = advdim.measure(f"{nets}:small,{nets}:blur", photos, weights=path, out=tmp_path / "again")
    own, split = run.samples.query("regime != 'standard'"), run.tables["split"]
    assert set(again.samples["file"]) == set(split.query("split == 'test'")["file"])
    assert again.samples.set_index("file")["mse"][own["file"]].tolist() == pytest.approx(own["mse"], rel=0.1)
    with pytest.raises(InputError, match="does not give the outputs"):
        advdim.load_model(f"{nets}:small,{nets}:darken", weights=path)


@pytest.mark.parametrize("file", ["nets.py", "own_sizes.py"])
def test_an_edit_to_the_file_or_to_what_it_imports_reuses_no_work(study, file):
    run, nets = study

    def done():
        return set(advdim.plan_study(nets.with_name("study.toml"), out=run.folder, **SMALL)["done"])

    path, text = nets.with_name(file), nets.with_name(file).read_text()
    path.write_text(text + "\nSLOPE = 2")
    assert done() == {False}
    path.write_text(text)
    assert done() == {True}


def test_objects_from_python_are_keyed_by_what_they_build(photos, tmp_path):
    def options(scale):
        def linear(classes, resolution):
            return nn.Sequential(nn.Flatten(), nn.Linear(3 * resolution**2, classes))

        def dim(images):
            return images * scale

        return SMALL | {"backbones": linear, "regimes": [dim], "out": tmp_path, "epochs": 2}

    run = advdim.run_study(photos, **options(0.5))
    assert run.ok and advdim.plan_study(photos, **options(0.5))["done"].all()
    assert advdim.plan_study(photos, **options(0.9))["done"].tolist() == [True, False, False]
    code = [options(0.5)["backbones"], *options(0.5)["regimes"]]
    model = advdim.load_model(code, weights=run.folder / run.summary["networks"][0]["checkpoint"])
    assert (model.regime, model.classes) == ("dim", ["blue", "green", "red"])


ANNOTATED = """
from typing import TYPE_CHECKING
import torch

if TYPE_CHECKING:
    from torch import Tensor, nn

def linear(classes: int, resolution: int) -> nn.Module:
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * resolution**2, classes))

def darken(images: Tensor) -> Tensor:
    return images / 2
"""


def test_annotations_may_name_what_only_a_type_checker_imports(photos, tmp_path):
    (file := tmp_path / "typed.py").write_text(ANNOTATED)
    code = {"backbones": f"{file}:linear", "regimes": f"{file}:darken"}
    run = advdim.run_study(photos, out=tmp_path / "run", **SMALL | code | {"epochs": 2})
    assert run.ok and run.summary["results"][0]["regime"] == "typed.py:darken"


def test_pretrained_layers_are_told_from_fresh_ones_and_never_shared():
    encoder = nn.Conv2d(3, 4, 8)
    code = Code.of(lambda classes: nn.Sequential(encoder, nn.Flatten(), nn.Linear(4, classes)))
    network = own_backbone(code, ["a", "b"], 8).network
    assert [tuple(p.shape) for p in head_of(network)] == [(2, 4), (2,)]
    weight = next(network.parameters())
    assert torch.equal(weight, encoder.weight) and weight is not encoder.weight


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [
        ("--backbones", "smal", "Did you mean 'small'"),
        ("--backbones", "wide", "shape (2, 3)"),
        ("--backbones", "blur", "number of classes"),
        ("--regimes", "flat", "into float images"),
    ],
)
def test_bad_code_is_refused_before_any_work(command, photos, tmp_path, option, name, message):
    out = tmp_path / "run"
    status, _, error = command("study", photos, option, f"{write_nets(tmp_path)}:{name}", "--out", out)
    assert status == 2 and message in error and not out.exists()
