import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from releases import draw_blank

import advdim
from advdim.runs.folder import claimed

QUICK = ("--no-8bit", "--resolutions", "8")


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr("advdim.report.build._draw", draw_blank)


@pytest.fixture(scope="module")
def run(color_model, photos, tmp_path_factory):
    options = {
        "resolutions": [8, 16],
        "limit": 40,
        "targets": "all",
        "compare_pgd": True,
        "save_examples": True,
    }
    return advdim.measure(
        color_model,
        photos,
        out=tmp_path_factory.mktemp("run"),
        oracle=color_model.replace(":build", ":truth"),
        **options,
    )


def test_rows_match_the_closed_form(run, photos):
    """Half the gap between two channel means, on two of three channels."""
    data = advdim.load_images(photos, 16)
    means = pd.DataFrame(data.images.mean((2, 3)).sort().values.numpy(), index=data.files)
    rows = run.samples.query("resolution == 16 and target.isna()").set_index("file")
    np.testing.assert_allclose(rows["mse"], ((means[2] - means[1]) ** 2 / 6)[rows.index], rtol=0.01)
    assert (
        len(run.samples) == 40 * 2 * 3 and not run.samples.duplicated(["file", "resolution", "target"]).any()
    )
    assert all(network["audits"][0]["tactics"]["random search"][0] for network in run.summary["networks"])
    assert abs(run.summary["scaling"][0]["exponent"]) < 0.01
    assert (rows["mse"] <= rows["mse_8bit"]).all() and np.isinf(
        rows["mse_er"]
    ).all()  # the model is its own oracle


def test_saved_examples_fool_at_the_reported_mse(run, color_model, photos):
    model = advdim.load_model(color_model)
    for row in run.samples[::17].to_dict("records"):
        saved = np.array(Image.open(run.folder / row["example"])) / 255
        clean = (
            np.array(Image.open(photos / row["file"]).resize(saved.shape[:2], Image.Resampling.BILINEAR))
            / 255
        )
        prediction = int(model(torch.from_numpy(saved).permute(2, 0, 1)[None].float()).argmax())
        assert prediction != row["label"] if pd.isna(row["target"]) else prediction == row["target"]
        assert ((saved - clean) ** 2).mean() == pytest.approx(row["mse_8bit"], rel=1e-4)


def test_the_report_is_self_contained_and_rebuilds_from_rows(run, tmp_path, command):
    page = run.report.read_text()
    assert (
        page.count('src="data:image/png')
        == page.count("src=")
        == len(list((run.folder / "figures").glob("*.pdf")))
        >= 9
    )
    assert "At 16 px, a change with an MSE of" in page
    for file in [*run.folder.glob("*.parquet"), run.folder / "summary.json"]:
        shutil.copy(file, tmp_path)
    assert command("report", tmp_path)[0] == 0
    assert (tmp_path / "tables/overhead.csv").read_text() == (run.folder / "tables/overhead.csv").read_text()


def test_runs_compare_image_by_image(run, photos, tmp_path):
    def leaning(x):
        return 10 * x.mean((2, 3)).flip(1) + torch.tensor([0.3, 0, 0])

    other = advdim.measure(leaning, photos, out=tmp_path / "b", resolutions=8, limit=40, eight_bit=False)
    comparison = advdim.build_report(run.folder, other.folder, out=tmp_path / "c")
    (result,) = comparison.summary["results"]
    pairs = run.samples.query("target.isna()").merge(other.samples, on=["file", "resolution"])
    assert result["pairs"] == 40 and result["typical"] == pytest.approx(
        np.exp(np.log(pairs["mse_y"] / pairs["mse_x"]).mean())
    )


def test_an_outside_attack_gets_a_report(color_model, few_photos, tmp_path):
    def gray(model, images, labels):
        return images.mean(1, keepdim=True) + torch.eye(3)[labels % 2].view(-1, 3, 1, 1) * 0.05

    run = advdim.measure(color_model, few_photos, out=tmp_path / "run", resolutions=8, method=gray)
    # It tints blue and red photos red, and green ones green.
    assert run.samples.groupby("label")["mse"].max().map(np.isfinite).tolist() == [True, False, False]
    assert "not reached" in run.summary["answer"] and "the user supplied" in run.report.read_text()


def test_the_spot_check_exposes_a_wasteful_attack_and_leaves_its_distances(few_photos, tmp_path):
    def contrast(x):
        return 10 * (x.std((1, 2, 3)) - 0.2)

    def extreme(model, images, labels):
        return (torch.arange(8) % 2.0).expand_as(images)

    run = advdim.measure(contrast, few_photos / "red", out=tmp_path / "run", resolutions=8, method=extreme)
    assert run.samples["mse"].min() > 0.25 and "outdone" in run.summary["networks"][0]["findings"]
    assert "(loose) levels" in run.summary["answer"]


def test_the_gate(command, color_model, few_photos, tmp_path, unchallenged, undrawn):
    arguments = ("measure", color_model, few_photos, "--out", tmp_path / "run", *QUICK, "--json")
    status, summary, _ = command(*arguments, "--fail-under", "1e-5")
    assert (
        status == 0
        and summary["gate"]["passed"]
        and summary["data"]["class_mapping"] == {"blue": 0, "green": 1, "red": 2}
    )
    assert command(*arguments, "--fail-under", 1.01 * summary["results"][0]["mse90"])[0] == 1


def test_changed_photos_or_models_are_measured_again(few_photos, tmp_path, unchallenged, undrawn):
    def measured(bias):
        def model(x):
            return 10 * x.mean((2, 3)).flip(1) + torch.tensor([0, 0, bias])

        run = advdim.measure(model, few_photos, out=tmp_path / "run", resolutions=8, eight_bit=False)
        return run.samples.set_index("file")["mse"]["red/0.png"]

    first = measured(0.0)
    (tmp_path / "run" / "figures" / "mine.png").touch()
    assert measured(0.2) > first
    Image.new("RGB", (48, 48), (250, 0, 0)).save(few_photos / "red" / "0.png")
    assert measured(0.0) > 10 * first and (tmp_path / "run" / "figures" / "mine.png").exists()


def test_users_text_stays_text(tmp_path):
    names = ["=1+1 <b>é", "$a_&%"]
    for name, color in zip(names, ("red", "blue"), strict=True):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), color).save(tmp_path / "photos" / name / "$x^$.png")
    (tmp_path / "photos" / names[0] / "<script>.jpg").touch()
    run = advdim.measure(
        lambda x: x.mean((2, 3))[:, ::2],
        tmp_path / "photos",
        out=tmp_path / "run",
        classes=names,
        targets="all",
        eight_bit=False,
    )
    page = run.report.read_text()
    assert "=1+1 &lt;b&gt;é" in page and "&lt;script&gt;.jpg" in page and "<script>" not in page
    assert r"\$a\_\&\%" in (run.folder / "tables/targets.tex").read_text()
    assert ",'=1+1 <b>é" in (run.folder / "tables/targets.csv").read_text()


@pytest.mark.parametrize(
    "options",
    [
        ("--norm", "linf"),
        ("--defense", "jpeg"),
        ("--method", "square", "--queries", 300),
        ("--method", "pgd", "--step", "tune"),
    ],
)
def test_unlabelled_photos_under_other_options(command, color_model, few_photos, tmp_path, options):
    status, summary, _ = command(
        "measure", color_model, few_photos / "red", "--out", tmp_path / "run", *QUICK, *options, "--json"
    )
    assert status == 0 and summary["results"][0]["success"] == 1 and summary["results"][0]["accuracy"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--classes", "red,blue,green"), "normalization.*class order"),
        (("--resolutions", "8,big"), "resolutions: expected a valid integer"),
        (("--resolutions", "99999"), "4096"),
        (("--limit", "0"), "limit: expected greater"),
        (("--limit", "x"), "limit: expected a valid integer, got 'x'"),
        (("--method", "pdg"), "Did you mean 'pgd'"),
        (("--device", "gpu"), "cannot be used"),
        (("--queries", "100"), "budget of simba"),
        (("--weights", "missing.pth"), "missing.pth does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(command, color_model, few_photos, tmp_path, options, message):
    status, out, error = command("measure", color_model, few_photos, "--out", tmp_path / "run", *options)
    assert status == 2 and not out and "\n" not in error and re.search(message, error)
    assert not (tmp_path / "run").exists()


def test_other_folders_and_busy_ones_are_left_alone(command, color_model, few_photos, tmp_path):
    before = sorted(few_photos.rglob("*"))
    status, _, error = command("measure", color_model, few_photos, "--out", few_photos)
    assert status == 2 and "never overwritten" in error and sorted(few_photos.rglob("*")) == before
    with claimed(tmp_path / "run", "measure"):
        assert (
            "Another advdim process"
            in command("measure", color_model, few_photos, "--out", tmp_path / "run")[2]
        )


def test_a_stored_run_opens_and_a_newer_one_is_refused(command, tmp_path):
    shutil.copytree(Path(__file__).parent / "runs" / "format-1", tmp_path / "run")
    stored = advdim.open_run(tmp_path / "run").summary
    status, rebuilt, _ = command("report", tmp_path / "run", "--json")
    assert status == 0 and [r["mse90"] for r in rebuilt["results"]] == [r["mse90"] for r in stored["results"]]
    (tmp_path / "run" / "summary.json").write_text(json.dumps(stored | {"format_version": 99}))
    status, _, error = command("report", tmp_path / "run")
    assert status == 2 and "newer advdim" in error


def test_the_subspace_command(command, color_model, photos, tmp_path, unchallenged):
    options = (
        "--resolutions",
        8,
        "--limit",
        8,
        "--k",
        "3,12",
        "--draws",
        2,
        "--unbounded",
        "--families",
        "random,dct,eigen",
    )
    status, summary, _ = command("subspace", color_model, photos, "--out", tmp_path, *options, "--json")
    results = {(row["family"], row["k"]): row for row in summary["results"]}
    # The model sees the three mean colors alone, which the lowest frequencies and its own gradients span.
    for key in (("dct", 3), ("eigen", 3)):
        assert results[key]["radius"] == pytest.approx(results["full", 192]["radius"], rel=0.01)
    assert (
        status == 0
        and results["random", 3]["radius"] > results["random", 12]["radius"] > 2 * results["dct", 3]["radius"]
    )
    assert summary["universal"][0]["held_out"] > summary["universal"][0]["noise"]
    rows = pd.read_parquet(tmp_path / "samples.parquet")
    assert (rows["distance"] <= 1.01 * rows["linear_distance"] / rows["alignment"]).all()


def test_a_subspace_from_a_file(command, color_model, few_photos, tmp_path, unchallenged, undrawn):
    """The model sees mean colors, so a quarter of the pixels must change by twice the length."""
    quarter = np.zeros((8, 8), bool)
    quarter[:4, :4] = True
    Image.fromarray(quarter).resize((16, 16)).save(tmp_path / "mask.png")
    np.save(tmp_path / "basis.npy", np.kron(np.eye(3), quarter.reshape(-1, 1) / 4))
    files = ("--mask", tmp_path / "mask.png", "--basis", tmp_path / "basis.npy")
    options = ("--resolutions", 8, "--unbounded", "--out", tmp_path / "run", "--json")
    status, summary, _ = command("subspace", color_model, few_photos, *files, *options)
    radii = {(row["family"], row["k"]): row["radius"] for row in summary["results"]}
    whole = radii.pop(("full", 192))
    assert status == 0 and radii == pytest.approx(
        {("mask", 48): 2 * whole, ("basis", 3): 2 * whole}, rel=0.01
    )


def test_the_denoiser_stands_in_front_of_the_model(color_model, few_photos, tmp_path, unchallenged, undrawn):
    options = {"resolutions": 16, "save_examples": True, "denoiser": {"depth": 3, "width": 4, "steps": 5}}
    run = advdim.measure(color_model, few_photos, out=tmp_path / "run", defense="denoise", **options)
    (weights,) = run.folder.glob("work/denoiser-*/denoiser.safetensors")
    defended = advdim.defend(advdim.load_model(color_model), "denoise", denoiser=weights)
    examples = advdim.load_images(run.folder / "examples", 16)
    said = dict(zip(examples.files, defended(examples.images).argmax(1).tolist(), strict=True))
    assert run.summary["denoiser"]["trained_here"] and set(run.samples["regime"]) == {"denoise"}
    assert all(said[Path(row.example).name] != row.label for row in run.samples.itertuples())
