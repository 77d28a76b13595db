"""The record of a run, and running it again from that."""

import html
import json
import shutil
import tomllib
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
from conftest import write_photos
from releases import Colors, blank_figures  # noqa: F401

import advdim
from advdim import storage
from advdim.jobs.execution import InProcess
from advdim.report import methods
from advdim.runs.redaction import redacted
from advdim.workflows.study import command as study_command
from advdim.workflows.study.settings import study_settings

pytestmark = pytest.mark.usefixtures("unchallenged")

NET = """
import torch
from scale import SCALE
from torch import nn

def build():
    net = backbone(3)
    net.resolution = (4, 6)
    return net

def square():
    net = backbone(3)
    net.resolution = 4
    return net

def backbone(classes):
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, classes))
    net[2].weight.data, net[2].bias.data = SCALE * torch.eye(3).flip(0), torch.zeros(3)
    return net

def blur():
    return nn.AvgPool2d(3, 1, 1, count_include_pad=False)
"""
MEASURE = "measure net.py:build photos --weights best.pt --no-8bit --effort quick"
COMMANDS = {  # with values that settings.toml must hold
    "measure": (
        f"{MEASURE} --eps 1/255 --norm linf --limit 2",
        {"resolutions": [4], "sizes": [[4, 6]], "weights": "best.pt", "norm": "linf"},
    ),
    "several": (
        "measure net.py:build net.py:square photos --no-8bit --method simba --limit 1",
        {"queries": 10_000},
    ),
    "study": (
        "study photos --backbones net.py:backbone --regimes standard,net.py:blur --effort quick --limit 1",
        {"epochs": 9, "further_epochs": {"net.py:blur": 3}, "learning_rate": 6e-4, "resolutions": [8]},
    ),
    "harden": (
        "harden net.py:square photos --eps 8/255 --norm linf --limit 1 --stages 2",
        {"epochs": 11, "learning_rate": 5e-3},
    ),
    "subspace": ("subspace net.py:square photos --families dct --limit 2 --effort quick", {"k": [12]}),
    "localize": ("localize photos --resolutions 4,8 --coverage 0.5", {"method": "conformal"}),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, in which everything goes by a relative path."""
    folder = tmp_path / "project"
    write_photos(folder / "photos", 6, side=8)
    (folder / "net.py").write_text(NET)
    (folder / "scale.py").write_text("SCALE = 10.0\n")
    save_weights(folder, 12)
    monkeypatch.chdir(folder)
    return folder


def save_weights(folder, scale):
    torch.save({"2.weight": scale * torch.eye(3).flip(0), "2.bias": torch.zeros(3)}, folder / "best.pt")


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("kind", COMMANDS)
def test_a_rerun_gives_the_same_rows_from_any_directory(kind, project, command, tmp_path, monkeypatch):
    line, expected = COMMANDS[kind]
    monkeypatch.setattr("advdim.training.hardening.MOST_EPOCHS", 11)
    monkeypatch.setattr("advdim.training.finetune.STEPS", 9)
    start = datetime.now(UTC).replace(microsecond=0)
    assert command(*line.split(), "--out", "run")[0] == 0
    saved = tomllib.loads((project / "run/settings.toml").read_text())
    first, record = advdim.open_run(project / "run"), saved["record"]
    assert {key: saved.get(key) for key in expected} == expected and saved["device"] != "auto"
    assert record["command"] == f"advdim {line} --out run" and datetime.fromisoformat(record["date"]) >= start
    assert record["versions"]["advdim"] == advdim.__version__ and record["device"] == first.summary["device"]
    assert record["photos"] and bool(record["weights"]) == (kind != "localize")
    assert methods.paragraph(first) in html.unescape(first.report.read_text())
    if kind == "study":
        assert study_settings(first.folder / "settings.toml", {}).images == str(project / "photos")

    before = files_of(first.folder)
    monkeypatch.chdir(tmp_path)
    status, out, _ = command("rerun", "project/run", "--out", "again")
    assert status == 0 and "The rows are the same" in out and "Nothing that advdim records has changed" in out
    again = advdim.open_run("again")
    assert first.tables and all(rows.equals(again.tables[name]) for name, rows in first.tables.items())
    assert Path.cwd() == tmp_path and files_of(first.folder) == before


def test_a_rerun_names_what_has_changed(project, command):
    command(*MEASURE.split(), "--out", "run")
    summary = json.loads((project / "run/summary.json").read_text())
    assert summary["record"]["files"]["best.pt"] == storage.digest_of(project / "best.pt")
    summary["versions"]["torch"], summary["device"] = "1.0", "CPU (AVX2, 999 threads)"
    (project / "run/summary.json").write_text(json.dumps(summary))
    save_weights(project, 13)
    (project / "scale.py").write_text("SCALE = 11.0  # edited\n")
    shutil.move(project / "photos/red/0.png", project / "photos/red/1.png")
    edit(project / "run/settings.toml", "seed = 0", "seed = 5")

    again = advdim.rerun("run", "again")
    told = again.summary["rerun"]
    assert not told["same_rows"] and told["changed"][:5] == [
        "The setting seed was 0, and is 5.",
        "The weights of net.py:build have changed.",
        "The file best.pt has changed.",
        "The file scale.py has changed.",
        "The photos have changed: 1 altered (red/1.png); 1 no longer used (red/0.png).",
    ]
    assert "torch was 1.0" in told["changed"][5] and "999 threads" in told["changed"][6]
    assert "The file scale.py has changed." in again.report.read_text()


def test_mistakes_are_named_and_the_run_is_never_replaced(project, command):
    command(*MEASURE.split(), "--limit", 2, "--out", "run")
    path = project / "run/settings.toml"
    text = path.read_text()
    for old, new, message in (
        ("seed = 0", "sed = 0", "settings.toml: Unknown setting 'sed'. Did you mean 'seed'?"),
        ("seed = 0", 'seed = "one"', "settings.toml: seed: expected"),
        ('"quick"', "quick", "settings.toml is not valid TOML"),
        ('images = "photos"', "", "The setting 'images' is missing"),
        ('kind = "measure"', 'kind = "mesure"', "Did you mean 'measure'?"),
    ):
        edit(path, old, new)
        status, _, error = command("rerun", "run", "--out", "again")
        assert status == 2 and message in error and not (project / "again").exists()
        path.write_text(text)
    for out in ("run", "photos/../run", "run/inside", "."):
        status, _, error = command("rerun", "run", "--out", out)
        assert status == 2 and "never writes over" in error


def test_a_moved_project_and_a_copied_report_rerun(project, command, tmp_path, monkeypatch):
    command(*MEASURE.split(), "--limit", 2, "--out", "run")
    advdim.build_report("run", out="copy")
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    assert Path("copy/settings.toml").exists() and advdim.rerun("copy", "again").summary["rerun"]["same_rows"]


def test_objects_in_memory_must_be_given_again(project, command):
    advdim.measure(Colors(), "photos", out="run", resolutions=4, eight_bit=False, limit=2)
    status, _, error = command("rerun", "run", "--out", "again")
    assert status == 2 and "took its model from memory" in error and "model=..." in error
    told = advdim.rerun("run", "again", model=Colors()).summary["rerun"]
    assert told["same_rows"] and not told["changed"]


def test_the_demo_renders_its_images_again(project, monkeypatch):
    monkeypatch.setattr(study_command, "DEMO_PER_CLASS", 3)
    options = {"backbones": "net.py:backbone", "resolutions": 4, "epochs": 1, "localize": False}
    edit(
        project / "net.py",
        "torch.eye(3).flip(0), torch.zeros(3)",
        "torch.eye(classes, 3), torch.zeros(classes)",
    )
    monkeypatch.setenv("ADVDIM_CACHE", str(project / "cache"))
    advdim.run_demo("run", **options)
    shutil.rmtree(project / "cache")
    assert advdim.rerun("run", "again").summary["rerun"]["same_rows"]


def test_no_secret_is_recorded_and_text_stays_text(project, command, monkeypatch):
    monkeypatch.setattr("advdim.jobs.cluster.pool_for", lambda *_: nullcontext(InProcess()))
    name = '<b>"my" $photos \\ 猫'
    (project / "photos").rename(project / name)
    arguments = ("--no-8bit", "--limit", 2, "--ray=ray://me:hunter2@head.invalid:10001?token=hunter2")
    assert command("measure", "net.py:build", name, *arguments, "--out", "run")[0] == 0
    assert not any(b"hunter2" in content for content in files_of(project / "run").values())
    saved = tomllib.loads((project / "run/settings.toml").read_text(encoding="utf-8"))
    assert (saved["ray"], saved["images"]) == ("ray://head.invalid:10001", name)
    run = advdim.open_run("run")
    assert "<b>" not in run.report.read_text() and f"2 images from {name} at 4x6 px" in methods.paragraph(run)


def test_addresses_lose_only_their_secrets():
    assert redacted("--ray=me:secret@head:6379") == "--ray=head:6379"
    assert redacted("Cannot reach ray://me:se/cr@et@head:1 now") == "Cannot reach ray://head:1 now"
    links = {"https://host/get?id=1&to=a@b&key=secret": 1, "https://host/get?id=2": 2}
    assert redacted(links) == {"https://host/get": 1, "https://host/get (2)": 2}
    harmless = ["hf:team/model@main", "photos/icon@2x.png", "timm:resnet50", "Which one? #2"]
    assert redacted(harmless) == harmless


def test_the_methods_follow_the_settings(project):
    options = {"method": "square", "queries": 200, "norm": "linf", "defense": "jpeg", "jpeg_quality": 90}
    run = advdim.measure("net.py:square", "photos", out="run", eight_bit=False, limit=1, seed=3, **options)
    words = methods.paragraph(run)
    for fact in ("L-infinity", "Square Attack", "200 queries", "quality 90", "seed 3", advdim.__version__):
        assert fact in words
    assert "minimum-norm" not in words and "smoothing" not in words


def test_a_copied_checkpoint_leaves_its_training_photos_out(project):
    options = {"backbones": "net.py:backbone", "epochs": 1, "effort": "quick", "localize": False}
    study = advdim.run_study("photos", out="study", fit="crop", **options)
    copy = shutil.copy(study.folder / study.summary["networks"][0]["checkpoint"], "copy.safetensors")
    assert b"red/0.png" not in Path(copy).read_bytes()
    run = advdim.measure("net.py:backbone", "photos", weights=copy, out="run", eight_bit=False)
    assert set(run.samples["file"]) == set(study.samples["file"]) and run.summary["data"]["resize"] == "crop"

    loaded = advdim.load_model("net.py:backbone", weights=copy)
    again = advdim.measure(loaded, "photos", out="again", eight_bit=False)
    data = advdim.load_images("photos", model=loaded)
    assert again.summary["data"]["resize"] == "crop" and set(data.files) == set(run.samples["file"])
    assert data.preprocessing == advdim.load_images("photos", model=loaded, fit="crop").preprocessing


@pytest.mark.parametrize("suffix", [".pt2", ".safetensors"])
def test_a_hardened_model_is_kept_and_knows_its_photos_anywhere(suffix, project):
    original = advdim.export("net.py:square", "net.pt2").path if suffix == ".pt2" else "net.py:square"
    first = advdim.run_harden(original, "photos", eps=0.05, norm="l2", epochs=1, stages=1, out="run")
    copy = Path(shutil.copy(first.folder / first.summary["hardened"], f"copy{suffix}"))
    advdim.run_harden(original, "photos", eps=0.05, norm="l2", epochs=1, stages=1, seed=1, out="run")
    kept = project / f"run/networks/hardened.{storage.digest_of(copy)[:8]}{suffix}"
    assert storage.same_content(kept, copy)
    model, weights = (copy, None) if suffix == ".pt2" else (original, copy)
    run = advdim.measure(model, "photos", weights=weights, out="measured", eight_bit=False)
    assert set(run.samples["file"]) == set(first.samples["file"])
