"""The trade between clean and robust accuracy, and training for certificates, on tasks with known answers."""

import json
import shlex

import numpy as np
import pytest
import torch
from releases import blank_figures  # noqa: F401
from scipy.stats import norm
from torch import nn

import advdim
from advdim.training.trade import most_robust_within

pytestmark = pytest.mark.usefixtures("all_unchallenged")

NET = """
import torch

def build():
    "It sums all pixels of an image whose class shows in their level."
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 2))
    net[1].weight.data = torch.tensor([[-1.0], [1.0]]).expand(2, 36).clone()
    net[1].bias.data = 18 * torch.tensor([1.0, -1.0])
    return net
"""
LEANING = """
    net[1].weight.data[1, -6:] += torch.tensor([100, -100] * 3)  # on a pattern that only noise has
    for parameter in net.parameters():
        parameter.data /= 200
"""
OPTIONS = {"norm": "linf", "epochs": 8, "learning_rate": 0.1}


def two_cues(count, seed=0):
    """After Tsipras et al.: all pixels tell the class by 0.12, and the top row by 0.25, but in 80% only."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    sign = (2.0 * labels - 1).view(-1, 1, 1, 1)
    images = 0.5 + 0.12 * sign + 0.01 * torch.randn(count, 1, 6, 6, generator=generator)
    honest = (torch.arange(count) % 10 < 8).view(-1, 1, 1, 1)
    images[:, :, :1] += 0.25 * sign.where(honest, -sign)
    return (255 * images).round() / 255, labels


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    arrays = {}
    for seed, (split, count) in enumerate({"train": 320, "val": 40, "test": 40}.items()):
        images, labels = two_cues(count, seed)
        arrays |= {f"{split}_images": (255 * images[:, 0]).round().byte(), f"{split}_labels": labels}
    np.savez("set.npz", **arrays)
    return [
        "harden",
        "net.py:build",
        "set.npz",
        "--epochs",
        8,
        "--learning-rate",
        0.1,
        "--out",
        "run",
        "--json",
    ]


def exact(file, eps):
    """The robust accuracy in L-infinity of a linear model, from its file."""
    (images, labels), linear = (
        two_cues(40, seed=2),
        advdim.load_model("net.py:build", weights=file).network[1],
    )
    logits, weight = linear(images.flatten(1)), linear.weight[1] - linear.weight[0]
    return float(((logits[:, 1] - logits[:, 0]) * (2 * labels - 1) > eps * weight.abs().sum()).float().mean())


def test_one_run_shows_the_trade_and_max_drop_chooses_from_it(project, command, tmp_path):
    budget = ("--eps", 0.2, "--norm", "linf")
    status, summary, _ = command(*project, *budget)
    _, mild, _, last = summary["trade"]
    assert status == 0 and last["kept"] and last["file"] == summary["hardened"]
    assert mild["accuracy"] == 1 and last["accuracy"] < 0.95 and last["robust_at_0.2"] == pytest.approx(0.8)
    for row in summary["trade"][1:]:
        for eps in (0.05, 0.1, 0.2):
            assert row[f"robust_at_{eps}"] == pytest.approx(exact(tmp_path / "run" / row["file"], eps))
    assert {"trade.csv", "hardening_by_class.csv"} <= {path.name for path in tmp_path.glob("run/tables/*")}
    run = advdim.open_run(tmp_path / "run")
    largest = next(line for line in run.plot("trade").axes[0].lines if line.get_label() == "attacked at 0.2")
    assert largest.get_xydata().tolist() == [
        [row["accuracy"], row["robust_at_0.2"]] for row in summary["trade"]
    ]
    curves = [line.get_ydata().tolist() for line in run.plot("training").axes[0].lines]
    assert curves == [stage["losses"] for stage in summary["stages"]]

    status, summary, log = command(*project, *budget, "--max-drop", 0.05)
    assert status == 0 and summary["budget"] < 0.2 and "Trained epoch" not in log
    assert exact(tmp_path / "run" / summary["hardened"], 0) == 1


def test_where_no_model_is_within_max_drop_none_is_kept(project, command, tmp_path):
    status, summary, error = command(
        *project, "--eps", 0.2, "--norm", "linf", "--stages", 1, "--max-drop", 0.05
    )
    assert status == 1 and "loses at most 5 points" in error
    assert summary["hardened"] is None and not summary["helped"]
    assert [path.name for path in tmp_path.glob("run/networks/*")] == ["hardened-at-0.2.safetensors"]


def test_the_function_chooses_too(project):
    model, (images, labels) = advdim.load_model("net.py:build"), two_cues(400)
    for max_drop in (None, 0.02):
        hardened = advdim.harden(model, images, labels, eps=0.2, max_drop=max_drop, **OPTIONS)
        assert (hardened(images).argmax(1) == labels).all() == bool(max_drop)
    with pytest.raises(advdim.InputError, match="no hardened model"):
        advdim.harden(model, images, labels, eps=0.9, max_drop=0.02, **OPTIONS)


def test_a_stage_that_gives_up_a_class_is_never_chosen():
    original = {"accuracy": 1.0, "robust_accuracy": 0.0, "right": [97, 3]}
    sound, without = (original | {"robust_accuracy": share} for share in (0.5, 0.9))
    without |= {"accuracy": 0.97, "right": [97, 0]}
    assert most_robust_within(0.05, original, [sound, without]) == 0


def test_training_on_noise_gives_certificates_that_the_exported_classifier_bears_out(
    project, command, tmp_path
):
    (tmp_path / "net.py").write_text(NET.replace("    return net", LEANING + "    return net"))
    status, summary, _ = command(*project, "--sigma", 0.1, "--draws", 500, "--limit", 20)
    before, after = (row["robust_accuracy"] for row in summary["results"])
    assert status == 0 and summary["helped"] and before < 0.2 and after >= 0.8
    assert "consistency loss" in (tmp_path / "run/report.html").read_text()

    exporting = shlex.split(summary["plain_words"]["What now?"].splitlines()[-1])
    assert command(*exporting[1:], "--draws", 4000)[0] == 0
    extras, linear = (
        {"advdim.json": ""},
        advdim.load_model("net.py:build", weights=f"run/{summary['hardened']}"),
    )
    smoothed = torch.export.load("hardened.pt2", extra_files=extras).module()
    assert json.loads(extras["advdim.json"])["smoothing"] == {"sigma": 0.1, "draws": 4000}
    images, weight = 0.5 + 0.1 * torch.randn(3, 1, 6, 6), linear.network[1].weight.detach().diff(dim=0)
    margins = linear(images).detach().diff(dim=1)[:, 0]
    assert smoothed(images)[:, 1].numpy() == pytest.approx(
        norm.cdf(margins / (0.1 * weight.norm())), abs=0.03
    )


def test_the_smoothed_classifier_runs_in_onnx_runtime(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    network = nn.Sequential(nn.Flatten(), nn.Linear(3, 2, bias=False))
    network[1].weight.data = torch.tensor([[0.0, 0, 0], [1, 0, 0]])
    file = advdim.export(network, tmp_path / "m.onnx", resolution=1, sigma=0.5, draws=4000).path
    levels = np.float32([0, 0.25, 0.5])
    (votes,) = runtime.InferenceSession(file).run(
        None, {"images": np.ones((3, 3, 1, 1), "f") * levels[:, None, None, None]}
    )
    assert votes[:, 1] == pytest.approx(norm.cdf(levels / 0.5), abs=0.03)
    with pytest.raises(advdim.InputError, match="Weights alone"):
        advdim.export(network, tmp_path / "m.safetensors", resolution=1, sigma=0.5)
