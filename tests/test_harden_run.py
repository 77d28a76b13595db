"""`advdim harden`, as users type it."""

import shlex
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from releases import blank_figures  # noqa: F401
from scipy.stats import binomtest

import advdim
from advdim.training import loop
from advdim.workflows.harden import training

pytestmark = pytest.mark.usefixtures("all_unchallenged")

NET = """
import torch
from torch import nn

def build():
    "Right on every photo, but it also leans on a fine pattern that means nothing."
    net = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    pattern = torch.arange(192) % 2 - 0.5
    with torch.no_grad():
        net[1].weight.copy_(torch.eye(3).flip(0).repeat_interleave(64, 1) / 20)
        net[1].weight += 0.2 * torch.stack([pattern, -pattern, 0 * pattern])
        net[1].bias.zero_()
    net.resolution = 8
    return net
"""
BUDGET = ("--eps", "8/255", "--norm", "linf", "--stages", 1)


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    path = tmp_path_factory.mktemp("harden") / "leaning.py"
    path.write_text(NET)
    return f"{path}:build"


def exact(model, data, files):
    """Robust accuracy of a linear model at 8/255, where the box does not bind."""
    rows = [data.files.index(file) for file in files]
    weight, logits, labels = model.network[1].weight, model(data.images[rows]), data.labels[rows]
    worst = logits + 8 / 255 * (weight[None] - weight[labels][:, None]).abs().sum(2)
    return float((worst.argmax(1) == labels).float().mean())


def test_it_resumes_helps_and_its_file_measures_alike(net, photos, command, tmp_path, monkeypatch):
    arguments = ("harden", net, photos, *BUDGET, "--epochs", 60, "--out", tmp_path / "run")
    steps, rows = [], loop.Schedule.rows

    def counted(schedule, step):
        steps.append(step)
        if len(steps) == 10:
            raise KeyboardInterrupt
        return rows(schedule, step)

    monkeypatch.setattr(loop.Schedule, "rows", counted)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "SAVE_EVERY", 0)
        assert command(*arguments)[0] == 130
    status, summary, _ = command(*arguments, "--json")
    assert status == 0 and summary["helped"] and steps[:12] == [*range(10), 9, 10]

    run, file = advdim.open_run(tmp_path / "run"), tmp_path / "run" / summary["hardened"]
    models = advdim.load_model(net), advdim.load_model(net, weights=file)
    assert models[1].classes == ["blue", "green", "red"] and models[1].resolution == 8
    tested = set(run.tables["split"].query("split == 'test'")["file"])
    assert set(run.samples["file"]) == tested and len(tested) == 9
    data = advdim.load_images(photos, model=models[1])
    for row, model in zip(summary["results"], models, strict=True):
        assert row["robust_accuracy"] == pytest.approx(exact(model, data, tested))
    ends = binomtest(round(9 * row["robust_accuracy"]), 9).proportion_ci()
    assert (row["robust_accuracy_low"], row["robust_accuracy_high"]) == pytest.approx(tuple(ends))

    measuring, exporting = map(shlex.split, summary["plain_words"]["What now?"].splitlines()[1:])
    monkeypatch.chdir(tmp_path)
    assert command(*measuring[1:], "--out", "measured")[0] == 0 and command(*exporting[1:])[0] == 0
    assert set(advdim.open_run(tmp_path / "measured").samples["file"]) == tested


def test_copies_stay_out_of_the_test_and_no_gain_is_called_none(net, photos, tmp_path):
    root, rng = tmp_path / "photos", np.random.default_rng(0)
    shutil.copytree(photos, root / "train")
    for channel, name in enumerate(["red", "green", "blue"]):
        (root / "test" / name).mkdir(parents=True)
        scenes = (rng.uniform(40, 120, (3, 4, 4, 3)) + 90 * np.eye(3)[channel]).astype(np.uint8)
        fresh, same, shrunk = (Image.fromarray(s).resize((96, 96), Image.BICUBIC) for s in scenes)
        for file, image in {"test/new": fresh, "test/same": same, "train/a": same, "train/b": shrunk}.items():
            image.save(root / f"{file.replace('/', f'/{name}/')}.png")
        shrunk.resize((80, 80)).save(root / "test" / name / "shrunk.jpg", quality=95)
    run = advdim.run_harden(net, root, eps=0.01, norm="l2", epochs=1, stages=1, out=tmp_path / "run")
    assert set(run.samples["file"]) == {f"test/{name}/new.png" for name in ("red", "green", "blue")}
    assert not run.summary["helped"] and run.summary["answer"].startswith("Hardening did not help")
    assert "3 more were left out" in run.report.read_text()


@pytest.mark.parametrize("side", [32, 64])
def test_small_jpeg_copies_stay_out_of_the_test(side, net, tmp_path):
    rng, root = np.random.default_rng(side), tmp_path / "photos"
    for channel, name in enumerate(["red", "green", "blue"]):
        for split in ("train", "test"):
            (root / split / name).mkdir(parents=True)
        scenes = (rng.uniform(0, 150, (14, 12, 12, 1)) + rng.uniform(0, 40, (14, 12, 12, 3))).astype(np.uint8)
        scenes[..., channel] += 60
        fresh, *seen = (Image.fromarray(scene).resize((side, side), Image.BICUBIC) for scene in scenes)
        fresh.save(root / "test" / name / "new.jpg")
        for place, image in enumerate(seen):
            image.save(root / "train" / name / f"{place}.png")
            image.save(root / "test" / name / f"{place}.jpg", quality=30 + 5 * place)
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(8), advdim.load_model(net).network)
    options = {"eps": 0.01, "norm": "l2", "epochs": 1, "stages": 1, "resolutions": side, "allow_chance": True}
    run = advdim.run_harden(model, root, out=tmp_path / "run", **options)
    assert set(run.samples["file"]) == {f"test/{name}/new.jpg" for name in ("red", "green", "blue")}


def test_a_class_that_collapses_is_named_and_is_no_help(net, photos, tmp_path, monkeypatch):
    trained = training.train_robustly

    def forgetting_red(copy, *arguments):
        notes = trained(copy, *arguments)
        copy.network[1].bias.data[2] = -100
        return notes

    monkeypatch.setattr(training, "train_robustly", forgetting_red)
    for split in ("train", "test"):
        for place, file in enumerate(sorted(photos.glob("*/*.png"))):
            if place % 2 == (split == "test"):
                (folder := tmp_path / "set" / split / file.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copy(file, folder)
    run = advdim.run_harden(
        net, tmp_path / "set", eps="8/255", norm="linf", epochs=60, stages=1, out=tmp_path / "run"
    )
    assert run.summary["gain"]["robust_accuracy_low"] > 0 and not run.summary["helped"]
    assert run.summary["collapsed"] == ["red"] and "red (100% to 0%)" in run.summary["answer"]
    assert "100.0% to 0.0% (collapsed)" in run.report.read_text()


def test_a_file_that_was_trained_through_the_users_code_asks_for_it(net, photos, command, tmp_path):
    (tmp_path / "mine.py").write_text("def corner(image):\n    return image.crop((0, 0, 8, 8))\n")
    own = ("--transform", f"{tmp_path}/mine.py:corner")
    status, summary, log = command(
        "harden", net, photos, *BUDGET, *own, "--epochs", 2, "--out", tmp_path / "run", "--json"
    )
    assert status == 0 and "Trained epoch 2 of 2" in log
    file = advdim.export(net, tmp_path / "m.pt2", weights=tmp_path / "run" / summary["hardened"]).path
    measuring = ("measure", file, photos, "--limit", 3, "--no-8bit", "--out", tmp_path / "measured")
    status, _, error = command(*measuring)
    assert status == 2 and "Give that code as --transform" in error
    assert command(*measuring, *own)[0] == 0


def test_a_graph_is_hardened_into_a_graph(net, photos, tmp_path):
    graph = advdim.export(net, tmp_path / "net.pt2").path
    run = advdim.run_harden(
        graph, photos, eps=0.1, norm="l2", epochs=3, stages=2, limit=3, out=tmp_path / "run"
    )
    hardened, images = advdim.load_model(run.folder / run.summary["hardened"]), torch.rand(2, 3, 8, 8)
    assert run.ok and hardened.classes == ["blue", "green", "red"]
    assert not torch.allclose(hardened(images), advdim.load_model(graph)(images))


def test_bad_input_leaves_no_folder(net, color_model, photos, command, tmp_path):
    for model, images, message in (
        (color_model, photos, "cannot be trained"),
        (net, photos / "red", "class of"),
    ):
        status, _, error = command("harden", model, images, *BUDGET, "--out", tmp_path / "run")
        assert status == 2 and message in error and not (tmp_path / "run").exists()
