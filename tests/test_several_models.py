import json
import sys

import numpy as np
import pytest
import torch
from releases import QUICK, Colors, blank_figures, exported, measure  # noqa: F401
from safetensors.torch import save_file

import advdim

pytestmark = pytest.mark.usefixtures("all_unchallenged")


class Reversed(torch.nn.Module):
    """`Colors` with another order of classes, and a size of its own."""

    classes, resolution = ("red", "green", "blue"), 2

    def forward(self, x):
        return 10 * x.mean((2, 3))


def test_each_model_gets_the_rows_that_it_would_get_alone(photos, tmp_path):
    models = {"fair": Colors(), "<b>leaning": Colors((0, 0, 1.0))}
    run = measure(models, photos, tmp_path / "both", limit=40, eps=0.3, norm="l2", targets=1)
    alone = [
        measure(model, photos, tmp_path / "one", limit=40, eps=0.3, norm="l2").samples
        for model in models.values()
    ]
    for name, rows in zip(models, alone, strict=True):
        own = run.by_model()[name].samples.query("target.isna()")
        assert list(own["file"]) == list(rows["file"])
        np.testing.assert_allclose(own["distance"], rows["distance"], rtol=1e-3)

    (paired,), (a, b) = run.summary["paired"], (rows["distance"] for rows in alone)
    assert paired["typical"] == pytest.approx(np.exp(np.log((b / a)[b > 0]).mean()), rel=1e-3)
    assert paired["accuracy_change"] == pytest.approx(-(b == 0).mean()) and (b == 0).any()
    assert paired["0.3_change"] == pytest.approx((b > 0.3).mean() - (a > 0.3).mean())
    fair, leaning = run.summary["results"]
    assert leaning["mse90"] > fair["mse90"] and leaning["median_size"] < fair["median_size"]
    assert f"It takes {leaning['median_size']:.2g} for <b>leaning" in run.summary["answer"]
    assert [row[0] for row in run.summary["short_table"]] == ["Model", *models]
    assert [text.get_text() for text in run.plot().legends[0].texts] == list(models)
    assert "<b>" not in run.report.read_text() + run._repr_html_()
    assert {row["model"] for row in run.summary["overhead"]} == set(models)
    assert advdim.build_report(run.folder).summary == run.summary


def test_each_has_its_own_size_and_classes(photos, tmp_path):
    run = advdim.measure([Colors(), Reversed()], photos, out=tmp_path, limit=24, eight_bit=False)
    assert [(row["accuracy"], row["resolution"]) for row in run.summary["results"]] == [(1, 48), (1, 2)]
    assert [part.summary["data"]["class_mapping"]["red"] for part in run.by_model().values()] == [2, 0]
    assert run.summary["paired"][0]["typical"] == pytest.approx(1, abs=0.02)  # as a change to each pixel
    fragile = (run.folder / "tables" / "fragile.csv").read_text().splitlines()[1:]
    assert len(fragile) == 20 and all(f",{line.split(',')[3]}/" in line for line in fragile)


def test_photos_that_can_be_read_once_serve_every_model(photos, tmp_path):
    data = advdim.load_images(photos, 4, limit=12)
    run = measure((Colors(), Colors()), zip(data.images, data.labels, strict=True), tmp_path)
    assert run.samples["model"].value_counts().to_dict() == {"Colors #1": 12, "Colors #2": 12}


def test_files_of_one_name_stay_apart_and_the_gate_judges_each(command, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    for version, bias in (("v1", 0), ("v2", 1.2)):
        (tmp_path / version).mkdir()
        (tmp_path / version / "sibling.py").write_text(f"BIAS = (0.0, 0.0, {bias})")
        (tmp_path / version / "model.py").write_text(
            "from releases import Colors\nfrom sibling import BIAS\ndef build(): return Colors(BIAS)"
        )
    arguments = ("measure", "v1/model.py:build", "v2/model.py:build", photos, *QUICK, "--min-accuracy", 0.99)
    status, summary, error = command(*arguments, "--json")
    failed = [(c["model"], c["name"]) for c in summary["gate"]["conditions"] if not c["passed"]]
    assert status == 1 and failed == [("v2/model.py:build", "accuracy")] and "for v2/model.py:build" in error
    assert command(*arguments, "--limt", 3)[0] == 2
    (written,) = tmp_path.glob("runs/*/summary.json")
    assert json.loads(written.read_text())["gate"]["passed"] is None


def test_options_go_to_each_model_in_order(command, few_photos, tmp_path):
    (tmp_path / "m.py").write_text("from releases import Colors as build")
    save_file({"bias": torch.tensor([0, 0, 1.2])}, weights := tmp_path / "w.safetensors")
    arguments = ("measure", *[f"{tmp_path}/m.py:build"] * 2, few_photos, "--out", tmp_path / "run", *QUICK)
    status, summary, _ = command(*arguments, "--weights", "", "--weights", weights, "--json")
    first, second = summary["results"]
    assert status == 0 and first["accuracy"] == 1 > second["accuracy"] and second["model"] == str(weights)
    for options, message in (
        (("--weights", weights), "once for each model"),
        (("--mean", 0, "--mean", 0, "--mean", 0), "given 3 times"),
        (("--classes", "", "--classes", "a,b"), "m.py:build #2: 2 class names"),
    ):
        status, _, error = command(*arguments, *options)
        assert status == 2 and message in error


def test_a_file_is_not_attacked_again_beside_code(few_photos, tmp_path):
    file = exported(tmp_path / "model.pt2")
    first = measure(file, few_photos, tmp_path / "run").summary["networks"][0]["seconds"]
    seconds = [
        [n["seconds"] for n in measure([file, Colors()], few_photos, tmp_path / "run").summary["networks"]]
        for _ in range(2)
    ]
    assert seconds[0][0] == seconds[1][0] == first and seconds[0][1] != seconds[1][1]


def test_no_model_is_measured_on_photos_that_another_was_trained_on(photos, tmp_path):
    import tiny  # noqa: F401
    from test_gate import FORMAT_1

    split = advdim.open_run(FORMAT_1).tables["split"]
    network = FORMAT_1 / "networks" / "tiny_backbone-standard-8.safetensors"
    run = measure([Colors(), network], photos, tmp_path, limit=6, allow_chance=True)
    first, second = (set(rows) for _, rows in run.samples.groupby("model")["file"])
    assert first == second and not first & set(split.query("split != 'test'")["file"])
