import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from releases import QUICK, Colors, blank_figures, contents, measure, unmet, value  # noqa: F401
from sklearn.metrics import cohen_kappa_score

import advdim
from advdim.analysis import chance

pytestmark = pytest.mark.usefixtures("all_unchallenged")

FORMAT_1 = Path(__file__).parent / "runs" / "format-1"


@pytest.fixture(scope="module")
def good(photos, tmp_path_factory):
    return measure(Colors(), photos, tmp_path_factory.mktemp("good"), fail_under=1e-9)


def mse90(run):
    return run.summary["results"][0]["mse90"]


def test_a_faultless_model_is_judged_on_its_mse90(good, command, color_model, photos, tmp_path):
    assert good.ok and value(good, "mse90") == mse90(good)
    arguments = ("measure", color_model, photos, "--out", tmp_path, *QUICK, "--min-accuracy", 1)
    status, out, _ = command(*arguments, "--fail-under", 0.99 * mse90(good))
    assert status == 0 and out.splitlines()[-1].startswith("The release gate passed: ")
    status, out, _ = command(*arguments, "--fail-under", 1.01 * mse90(good))
    assert status == 1 and out.splitlines()[-1].startswith("The release gate failed: at 4 px, MSE90 over")
    conditions = json.loads((tmp_path / "summary.json").read_text())["gate"]["conditions"]
    found = {c["name"]: (c["value"], c["limit"], c["passed"]) for c in conditions}
    assert found["accuracy"] == (1, 1, True)
    assert found["mse90"] == (pytest.approx(mse90(good), rel=1e-3), 1.01 * mse90(good), False)


@pytest.mark.parametrize("bias", [(0, 0, 0.8), (0, 0, 1.5), (1.2, 0, 0), (0, 1.5, 1.5)])
def test_giving_up_accuracy_gains_nothing(good, photos, tmp_path, bias):
    run = measure(Colors(bias), photos, tmp_path, fail_under=1.0001 * value(good, "mse90"))
    assert run.summary["results"][0]["accuracy"] < 1 and unmet(run) == ["mse90"]
    if bias.count(0) == 2:  # what used to pass it
        assert mse90(run) > mse90(good)


def test_nor_does_leaning_toward_a_class_on_photos_with_no_labels(photos, tmp_path):
    (tmp_path / "flat").mkdir()
    for path in photos.rglob("*.png"):
        shutil.copy(path, tmp_path / "flat" / f"{path.parent.name}{path.name}")
    fair = measure(Colors(), tmp_path / "flat", tmp_path / "a", fail_under=1e-9)
    leaning = measure(
        Colors((0, 0, 1.2)), tmp_path / "flat", tmp_path / "b", fail_under=1e-9, min_accuracy=0.5
    )
    assert fair.ok and value(leaning, "mse90") < value(fair, "mse90") < mse90(leaning)
    assert unmet(leaning) == ["accuracy"] and "no labels" in leaning.summary["gate"]["reason"]


def test_min_accuracy_is_the_share_of_all_photos(photos, tmp_path):
    data, model = advdim.load_images(photos, 4), Colors((0, 0, 1.0))
    accuracy = float((model(data.images).argmax(1) == data.labels).double().mean())
    run = measure(model, photos, tmp_path, min_accuracy=accuracy + 0.001)
    assert unmet(run) == ["accuracy"] and value(run, "accuracy") == pytest.approx(accuracy)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_model_that_says_the_largest_class_stops(photos, tmp_path, labelled):
    for name, count in (("red", 30), ("green", 4), ("blue", 4)):
        (folder := tmp_path / "photos" / (name * labelled)).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            shutil.copy(photos / name / f"{index}.png", folder / f"{name}{index}.png")
    options = {"fail_under": 1e-9, "classes": "blue,green,red"}
    with pytest.raises(advdim.InputError, match="says one class, 'red'"):
        measure(Colors((0, 0, 3.0)), tmp_path / "photos", tmp_path / "run", **options)
    run = measure(Colors((0, 0, 3.0)), tmp_path / "photos", tmp_path / "run", allow_chance=True, **options)
    assert not run.ok and "says one class, 'red'" in run.summary["gate"]["reason"]
    assert measure(Colors(), tmp_path / "photos", tmp_path / "run", **options).ok


def test_chance_is_that_of_cohens_kappa_and_luck_rarely_beats_it():
    rng = np.random.default_rng(0)
    labels, guesses = rng.choice(3, 60, p=[0.7, 0.2, 0.1]), rng.choice(3, (400, 60), p=[0.6, 0.3, 0.1])
    level, accuracy = chance.chance_level(labels, guesses[0]), (labels == guesses[0]).mean()
    assert (accuracy - level) / (1 - level) == pytest.approx(cohen_kappa_score(labels, guesses[0]))
    assert np.mean([chance.at_chance(labels, guess) for guess in guesses]) > 0.92
    assert not any(chance.at_chance(labels, np.where(rng.random(60) < 0.7, labels, g)) for g in guesses)


def test_a_rung_at_chance_is_marked_kept_out_of_the_exponent_and_fails(photos, tmp_path):
    def blind_at_8(x):
        return Colors((0, 0, 3.0 * (x.shape[-1] == 8)))(x)

    run = measure(blind_at_8, photos, tmp_path, resolutions=[2, 4, 8], limit=30, fail_under=1e-9)
    assert [row["at_chance"] for row in run.summary["results"]] == [False, False, True]
    assert (
        run.summary["results"][2]["mse90"] > 3 * mse90(run) and "(chance)" in run.summary["short_table"][3][1]
    )
    assert abs(run.summary["scaling"][0]["exponent"]) < 0.05  # the mean color is the same at every size
    assert (
        run.summary["answer"].startswith("At 4 px")
        and "at 8 px, accuracy is" in run.summary["gate"]["reason"]
    )
    assert not run.ok


@pytest.mark.parametrize(
    ("cut", "keep", "failing"),
    [(1, 0, []), (89, 0, ["photos_read", "photos"]), (30, 200, ["photos_read"])],
    ids=["one empty file", "all but one", "a third cut short"],
)
def test_lost_photos_are_lost_evidence(photos, tmp_path, cut, keep, failing):
    shutil.copytree(photos, tmp_path / "photos")
    for path in sorted((tmp_path / "photos").rglob("*.png"))[:cut]:
        path.write_bytes(path.read_bytes()[:keep])
    run = measure(Colors(), tmp_path / "photos", tmp_path / "run", min_accuracy=0.01)
    assert unmet(run)[:2] == failing and value(run, "accuracy") == (90 - cut) / 90
    assert run.summary["gate"]["reason"].startswith("too little evidence") != run.ok


def one_big_step(model, images, labels):
    images.requires_grad_()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    return images + 0.3 * images.grad.sign()


@pytest.mark.parametrize(
    "attack",
    [{"norm": "l0"}, {"norm": "l1"}, {"method": "pgd", "step": 1.0}, {"method": one_big_step}],
    ids=["l0", "l1", "pgd", "outside"],
)
def test_no_choice_of_attack_loosens_a_gate(good, photos, tmp_path, attack):
    run = measure(Colors(), photos, tmp_path, fail_under=1.05 * mse90(good), **attack)
    assert mse90(run) > 1.05 * mse90(good) and unmet(run) == ["mse90"]
    assert value(run, "mse90") == pytest.approx(mse90(good), rel=1e-3)


def test_nor_does_it_pass_a_model_with_no_gradient(few_photos, tmp_path):
    def opaque(x):
        return torch.from_numpy(x.detach().numpy().mean((2, 3))[:, ::-1] * 10)

    options = {"resolutions": 2, "fail_under": 1e-9}
    run = measure(opaque, few_photos, tmp_path / "run", method="hopskipjump", queries=100, **options)
    assert unmet(run) == ["gradient"] and "no gradient" in run.summary["gate"]["reason"]
    assert measure(opaque, few_photos, tmp_path / "run", allow_black_box=True, **options).ok


def brittle(x):
    """As accurate as `Colors`, with one more way in that clean photos hardly use."""
    stripes = (x[..., ::2, ::2] - x[..., ::2, 1::2] - x[..., 1::2, ::2] + x[..., 1::2, 1::2]).mean((2, 3))
    return Colors()(x) + 3 * stripes


@pytest.mark.parametrize(
    ("model", "options", "failing"),
    [
        (Colors(), {"seed": 1, "method": "pgd"}, []),
        (Colors((0, 0, 1.2)), {}, ["baseline_accuracy", "baseline_robustness"]),
        (brittle, {"method": one_big_step}, ["baseline_robustness", "baseline_at_90"]),
        (Colors(), {"limit": 30}, ["baseline_photos"]),
        (Colors(), {"resolutions": 2}, ["baseline_photos"] * 2),
    ],
    ids=["the same", "less accurate", "less robust", "fewer photos", "another size"],
)
def test_the_baseline(good, photos, tmp_path, model, options, failing):
    run = measure(model, photos, tmp_path, baseline=good.folder, **options)
    assert [name for name in unmet(run) if "class" not in name] == failing and run.ok == (not failing)


def test_a_baseline_pairs_photos_by_content(good, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "photos")
    for path in list((tmp_path / "photos").rglob("*.png")):
        path.rename(path.with_stem(f"new{path.stem}"))
    assert measure(Colors(), tmp_path / "photos", tmp_path / "run", baseline=good.folder).ok
    for path in list((tmp_path / "photos").rglob("*.png")):
        Image.open(path).rotate(90).save(path.with_stem(path.stem.removeprefix("new")))
        path.unlink()
    run = measure(Colors(), tmp_path / "photos", tmp_path / "run", baseline=good.folder)
    assert unmet(run) == ["baseline_photos"]


def test_a_baseline_that_cannot_judge_fails(photos, tmp_path):
    weak = measure(Colors(), photos, tmp_path / "weak", limit=24, method=one_big_step)
    run = measure(brittle, photos, tmp_path / "run", limit=24, method=one_big_step, baseline=weak.folder)
    assert (
        unmet(run) == ["baseline_robustness"] and "lacks the default attack" in run.summary["gate"]["reason"]
    )


def test_bad_gate_input_has_status_2(good, command, color_model, photos, tmp_path):
    shutil.copytree(good.folder, tmp_path / "old")
    for options, message in (
        (("--min-accuracy", 90), "min_accuracy: expected less than or equal to 1"),
        (("--baseline", tmp_path / "absent"), "not a finished run"),
        (("--baseline", ""), "baseline: expected"),
        (("--baseline", FORMAT_1), "several networks"),
        (("--max-drop", 0.1), "use it with --baseline"),
    ):
        status, _, error = command("measure", color_model, photos, "--out", tmp_path / "old", *options)
        assert status == 2 and message in error


@pytest.mark.parametrize("mistake", [(), ("--limt", 5)])
def test_a_run_into_its_own_baseline_is_refused_first(good, command, color_model, photos, tmp_path, mistake):
    before = contents(folder := shutil.copytree(good.folder, tmp_path / "old"))
    status, _, error = command(
        "measure", color_model, photos, "--out", folder, "--baseline", folder, *mistake
    )
    assert status == 2 and contents(folder) == before and (mistake or "replace its baseline" in error)


def test_the_verdict_is_first_on_the_page_and_kept_in_one_place(good):
    body = good.report.read_text().partition("<body>")[2]
    assert body.lstrip().startswith('<p class="verdict passed">The release gate passed: ')
    assert body.count("The release gate") == 1 and "The release gate" not in json.dumps(good.summary)


def test_an_exported_model_has_the_preprocessing_of_its_original(photos, tmp_path):
    statistics = {"mean": [0.5] * 3, "std": [0.5] * 3}
    original = measure(Colors(), photos, tmp_path / "original", limit=12, fit="crop", **statistics)
    advdim.export(Colors(), tmp_path / "model.pt2", resolution=4, **statistics)
    run = measure(tmp_path / "model.pt2", photos, tmp_path / "run", limit=12, baseline=original.folder)
    assert run.ok and not any("differ" in c["reason"] for c in run.summary["gate"]["conditions"])


def test_a_comparison_leads_with_accuracy_and_names_what_differs(good, command, photos, tmp_path):
    biased = measure(Colors((0, 0, 1.2)), photos, tmp_path / "biased", limit=60, fit="crop")
    accuracy = biased.summary["results"][0]["accuracy"]
    status, out, _ = command("report", good.folder, biased.folder, "--out", tmp_path / "c")
    summary = advdim.open_run(tmp_path / "c").summary
    assert status == 0 and summary["answer"].startswith(f"Accuracy is {accuracy:.1%}, against 100.0%")
    assert summary["short_table"][1][2:4] == [
        f"{accuracy:.1%} against 100.0%",
        f"{mse90(biased):.2e} against {mse90(good):.2e}",
    ]
    for words in (
        "photos differ (60 are shared",
        "differs (fit crop against squash)",
        "both models get right",
    ):
        assert words in out

    weak = measure(Colors(), photos, tmp_path / "weak", method="pgd", step=1.0)
    answer = advdim.build_report(good.folder, weak.folder, out=tmp_path / "c").summary["answer"]
    assert "the attacks differ (method pgd against auto" in answer and "harder" not in answer


def test_runs_of_format_1_compare_with_each_row_named(tmp_path):
    run = advdim.build_report(FORMAT_1, FORMAT_1, out=tmp_path / "c")
    rows = run.summary["short_table"][1:]
    assert len({tuple(row[:4]) for row in rows}) == len(rows) == 4
    assert all(result["ratio"] == 1 and result["accuracy_change"] == 0 for result in run.summary["results"])

    # A comparison of format 1 holds these columns and keys alone.
    names = ["file", "resolution", "network_first", "mse_first", "network_second", "mse_second", "run"]
    pd.read_parquet(run.folder / "pairs.parquet")[names].to_parquet(run.folder / "pairs.parquet")
    keys = ["format_version", "kind", "versions", "tables", "runs", "same_data"]
    (run.folder / "summary.json").write_text(json.dumps({key: run.summary[key] for key in keys}))
    assert [result["typical"] for result in advdim.build_report(run.folder).summary["results"]] == [1] * 4
