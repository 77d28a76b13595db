"""Each command once through its CUDA branches, on tiny inputs. A real GPU is used if there is one."""

import json
import logging

import pandas as pd
import pytest
import tiny  # noqa: F401
import torch
from pretend_gpu import pretend_gpu, some_gpu

import advdim
from advdim.attacks.attacker import Attacker
from advdim.attacks.judging.results import Results
from advdim.attacks.speedups import copies
from advdim.report import build
from advdim.smoothing.votes import Voting
from advdim.workflows.study import command as study

NET = """
import torch
from torch import nn

def build():
    "It answers with the strongest color, as the photos are labelled."
    net = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    with torch.no_grad():
        net[0].weight.copy_(torch.eye(3).view(3, 3, 1, 1))
        net[4].weight.copy_(10 * torch.eye(3).flip(0))
        net[0].bias.zero_(), net[4].bias.zero_()
    net.resolution = 8
    return net
"""
QUICK = ("--effort", "quick", "--limit", 3, "--allow-chance")
CERTIFY = ("--certify", "--sigma", 0.05, "--draws", 1000)
TINY_STUDY = {"backbones": "tiny_backbone", "resolutions": [16], "limit": 3, "effort": "quick"}
TINY_STUDY |= {"epochs": 4, "learning_rate": 0.01}  # an untrained network is slow to fool
pytestmark = pytest.mark.usefixtures("unchallenged")


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """They are drawn from the rows alone, and would take most of the time."""
    monkeypatch.setattr(build, "_draw_all", lambda plots, folder: ({}, {}))


@pytest.fixture
def gpu():
    with some_gpu():
        yield


@pytest.fixture
def card():
    with pretend_gpu() as machine:
        yield machine.cards[0]


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    path = tmp_path_factory.mktemp("net") / "net.py"
    path.write_text(NET)
    return f"{path}:build"


@pytest.fixture
def summary_of(command, tmp_path):
    """Runs a command, which must choose the GPU by itself and succeed."""

    def run(*arguments):
        status, summary, errors = command(*arguments, "--out", tmp_path / "run", "--json")
        assert status == 0 and not summary.get("failures"), errors
        assert summary["device"] == torch.cuda.get_device_name(0)
        return summary

    return run


def speedups(summary):
    (network,) = summary["networks"]
    return network["search_precision"], network["cuda_graphs"], network["compiled"]


def test_measure_and_report(gpu, summary_of, command, net, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "HALVE_FROM", 0)
    monkeypatch.setattr(copies, "COMPILE_FROM", 0)
    extras = ("--eps", 0.5, "--norm", "l2", "--targets", "all", "--save-examples", *CERTIFY)
    summary, folder = summary_of("measure", net, photos, *QUICK, *extras), tmp_path / "run"
    rows, certificates = (pd.read_parquet(folder / f"{name}.parquet") for name in ("samples", "certificates"))
    assert len(rows) == len(list((folder / "examples").rglob("*.png"))) == 3 * 3
    assert (certificates["radius"] > 0).all() and (certificates["radius"] < certificates["distance"]).all()
    assert summary["robust_accuracy"] and speedups(summary) == ("float16", True, True)

    (folder / "report.html").unlink()
    assert command("report", folder)[0] == 0 and (folder / "report.html").exists()


def test_verbose_says_why_each_speed_up_was_skipped(gpu, command, photos, tmp_path, monkeypatch, caplog):
    logger = logging.getLogger("advdim")
    monkeypatch.setattr(logger, "handlers", [])
    caplog.set_level("DEBUG", "advdim")  # as the option will; this puts it back afterwards
    waiting = (
        "    net.register_forward_pre_hook(lambda _, inputs: inputs[0] * (inputs[0].max().item() < 9))\n"
    )
    (tmp_path / "net.py").write_text(NET.replace("    return net", waiting + "    return net"))
    options = (*QUICK, "--out", tmp_path / "run", "--json", "--verbose")
    status, summary, log = command("measure", f"{tmp_path / 'net.py'}:build", photos, *options)
    assert status == 0 and speedups(summary) == ("float32", False, False)
    assert summary == json.loads((tmp_path / "run/summary.json").read_text())
    assert f"CUDA graphs were skipped: {tmp_path / 'net.py'}:" in log
    assert "Half precision was skipped: the model is linear, or too small to gain" in log
    assert "Compilation was skipped: it is only for a model that runs in CUDA graphs" in log


def test_a_study_of_every_regime(gpu, photos, tmp_path):
    regimes, denoiser = ["standard", "adversarial", "jpeg", "denoise"], {"depth": 3, "width": 4, "steps": 2}
    options = {"regimes": regimes, "further_epochs": 1, "denoiser": denoiser, "validation_limit": 3}
    run = advdim.run_study(photos, out=tmp_path / "run", localize=False, **TINY_STUDY, **options)
    assert run.ok and run.summary["device"] == torch.cuda.get_device_name(0)
    assert set(run.samples["regime"]) == set(regimes)


def test_the_demo(gpu, summary_of, monkeypatch, tmp_path):
    monkeypatch.setenv("ADVDIM_CACHE", str(tmp_path / "cache"))  # the full set must not find this one there
    monkeypatch.setattr(study, "DEMO_PER_CLASS", 15)
    monkeypatch.setattr(study, "DEMO", study.DEMO | TINY_STUDY)
    assert len(summary_of("demo")["networks"]) == 1


def test_harden_and_export(gpu, summary_of, command, net, photos, tmp_path):
    summary_of(
        "harden", net, photos, "--eps", 0.1, "--norm", "l2", "--epochs", 1, "--stages", 2, "--limit", 6
    )
    weights, out = tmp_path / "run/networks/hardened.safetensors", tmp_path / "hardened.pt2"
    assert command("export", net, "--weights", weights, "--out", out)[0] == 0
    exported, images = advdim.load_model(out), torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(exported(images), advdim.load_model(net, weights=weights)(images))
    assert advdim.attack(exported, images, effort="quick", device="cuda").success.all()


def test_subspace(gpu, summary_of, net, photos, tmp_path):
    families = ["random", "pixels", "eigen"]  # test_cuda.py has the kind that dct and upsampled are
    summary_of("subspace", net, photos, *QUICK, "--k", 48, "--draws", 1, "--families", ",".join(families))
    assert set(pd.read_parquet(tmp_path / "run/samples.parquet")["family"]) >= set(families)


@pytest.mark.parametrize("method", ["conformal", "pca-box"])
def test_localize(method, gpu, summary_of, photos, tmp_path):
    few = ("--samples", 500, "--whole-samples", 500, "--subsamples", 1) if method == "pca-box" else ()
    summary_of("localize", photos, "--resolutions", 6, "--method", method, *few)
    assert set(pd.read_parquet(tmp_path / "run/localization.parquet")["resolution"]) == {6}


@pytest.mark.parametrize(("owner", "name"), [(Results, "offer"), (Voting, "noisy")])
def test_a_shard_recovers_its_memory(owner, name, card, summary_of, net, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(owner, name, card.run_out_in(getattr(owner, name)))
    certifying = CERTIFY if owner is Voting else ()
    summary_of("measure", net, photos, *QUICK, *certifying)
    rows = pd.read_parquet(tmp_path / "run/samples.parquet")
    assert card.failures == 1 and len(rows) == 3 and (rows["fooled_as"] != rows["label"]).all()


def test_a_run_resumes_on_a_nearly_full_card_in_smaller_parts(card, photos, tmp_path, monkeypatch):
    chunks, batches, run = [], [], Attacker.run

    def watched(attacker, images, *arguments, **options):
        chunks.append(len(images))
        batches.append(attacker.engine.slots)
        return run(attacker, images, *arguments, **options)

    def finished_jobs():
        chunks.clear(), batches.clear()
        options = TINY_STUDY | {"limit": 9, "localize": False}
        assert advdim.run_study(photos, out=tmp_path / "run", **options).ok
        return sorted((tmp_path / "run/work").glob("attack-*/done.json"))

    monkeypatch.setattr(Attacker, "run", watched)
    jobs, roomy_chunk, roomy_batch = finished_jobs(), max(chunks), max(batches)
    for job in jobs:
        job.unlink()
    # Only the report of free memory changes, so that no recovery can be what makes the parts smaller.
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**19, card.capacity))
    assert finished_jobs() == jobs and max(chunks) < roomy_chunk and max(batches) < roomy_batch
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card.free, card.capacity))
    assert finished_jobs() == jobs and not chunks
