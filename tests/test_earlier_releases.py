"""Run folders and checkpoints as earlier releases wrote them. runs/releases/store.py made them."""

import json
import shutil
from pathlib import Path

import pytest
import tiny  # noqa: F401
import torch
from releases import blank_figures  # noqa: F401

import advdim

pytestmark = pytest.mark.usefixtures("unchallenged")

STORED = Path(__file__).parent / "runs" / "releases"
RELEASES = ["0.1.0", "0.2.0"]
RUNS = sorted(path.parent.relative_to(STORED).as_posix() for path in STORED.glob("*/*/summary.json"))
MODEL, BACKBONE = "colors.py:build", "colors.py:backbone"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "releases"))


@pytest.mark.parametrize("folder", RUNS)
def test_a_run_opens_whole(folder, command):
    stored, run = json.loads(Path(folder, "summary.json").read_text()), advdim.open_run(folder)
    assert list(run.tables) == stored["tables"] and all(len(rows) for rows in run.tables.values())
    assert run.summary["versions"]["advdim"] == Path(folder).parent.name
    status, rebuilt, _ = command("report", folder, "--json")
    assert status == 0 and not rebuilt.get("failures") and run.report.exists()
    assert rebuilt.get("gate", {}).get("passed") == stored.get("gate", {}).get("passed")
    if stored["kind"] in ("measure", "study"):
        assert rebuilt["results"][0]["accuracy"] == stored["results"][0]["accuracy"]


@pytest.mark.parametrize("release", RELEASES)
def test_its_networks_predict_as_they_did(release):
    images, stored = advdim.load_images("photos", 8).images[::6], Path(release, "logits.json").read_text()
    for name, logits in json.loads(stored).items():
        path = Path(release, name)
        code = {"harden": MODEL, "own": BACKBONE}.get(path.parts[1])
        model = advdim.load_model(code, weights=path) if code else advdim.load_model(path)
        torch.testing.assert_close(model(images), torch.tensor(logits), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("release", RELEASES)
def test_an_unchanged_model_passes_against_its_run(release):
    quick = {"eight_bit": False, "effort": "quick", "resolutions": 8}
    assert advdim.measure(MODEL, "photos", baseline=f"{release}/measure", out="new", **quick).ok
    study = advdim.open_run(f"{release}/study")
    network = study.folder / study.summary["networks"][0]["checkpoint"]
    run = advdim.measure(network, "photos", baseline=study.folder, out="net", allow_chance=True, **quick)
    assert set(run.samples["file"]) == set(study.samples["file"]) and run.summary["gate"]["conditions"]


@pytest.mark.parametrize("folder", ["0.1.0/measure", "0.2.0/harden"])
def test_a_run_is_rerun_from_its_summary(folder, command):
    status, summary, _ = command("rerun", folder, "--out", "new", "--json")
    changed = " ".join(summary["rerun"]["changed"])
    assert status == 0 and f"advdim was {Path(folder).parent}" in changed and "photos" not in changed


def test_what_cannot_be_rerun_says_why(command):
    assert "compares other runs" in command("rerun", "0.2.0/comparison", "--out", "new")[2]
    shutil.rmtree("photos")
    status, _, error = command("rerun", "0.2.0/measure", "--out", "new")
    assert status == 2 and "photos does not exist" in error and "from where it was run" in error


def test_a_settings_file_of_the_users_own_stays():
    Path("0.2.0/localize/settings.toml").write_text("mine")
    advdim.run_localize("photos", out="0.2.0/localize", resolutions=4, coverage=0.8)
    assert [path.read_text() for path in Path("0.2.0/localize").glob("settings.*.toml")] == ["mine"]
