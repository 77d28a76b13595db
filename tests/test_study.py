import errno
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from releases import blank_figures  # noqa: F401

import advdim
from advdim.jobs import attacking
from advdim.models import backbones
from advdim.training import finetune, loop
from advdim.training.adversarial import Recipe
from advdim.workflows.study import plan
from advdim.workflows.study.settings import study_settings

pytestmark = pytest.mark.usefixtures("all_unchallenged")

SMALL = {
    "backbones": "tiny_backbone",
    "learning_rate": 0.01,
    "resolutions": [16],
    "epochs": 4,
    "limit": 4,
    "localize": False,
    "effort": "quick",
}
ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    options = {
        "resolutions": [16, 32],
        "regimes": "standard,adversarial,jpeg,denoise",
        "epochs": 12,
        "limit": 6,
        "localize": True,
    }
    options |= {
        "explain": True,
        "targets": "all",
        "targeted_networks": "most_robust",
        "denoiser": {"depth": 3, "width": 16, "steps": 100},
    }
    return advdim.run_study(photos, out=tmp_path_factory.mktemp("study"), **SMALL | options)


def test_every_regime_learns_and_is_fooled(run):
    results = pd.DataFrame(run.summary["results"])
    assert (
        run.ok and len(results) == 8 and (results["success"] == 1).all() and results["accuracy"].mean() > 0.8
    )
    assert run.summary["denoiser"]["gain"] > 2
    reaches = [n["training"]["reach_mse"] for n in run.summary["networks"] if n["regime"] == "adversarial"]
    assert reaches == pytest.approx([4 / 12288] * 2)


def test_the_most_robust_network_is_chosen_on_validation_images(run):
    rows, split = run.tables["validation"], run.tables["split"].set_index("file")["split"]
    assert set(split[rows["file"]]) == {"validation"} and set(split[run.samples["file"]]) == {"test"}
    mse90 = rows[rows["mse"] > 0].groupby(["resolution", "regime"])["mse"].max()  # of 6 images, the largest
    for resolution in (16, 32):
        best = mse90[resolution].idxmax()
        assert run.summary["most_robust"][str(resolution)][1] == best
        assert set(run.samples.query(f"resolution == {resolution}").dropna(subset="target")["regime"]) == {
            best
        }


def test_checkpoints_hold_their_defenses(run, photos):
    data = advdim.load_images(photos, 32)
    for network in run.summary["networks"][4:]:
        rows = run.samples.query(f"resolution == 32 and regime == '{network['regime']}' and target.isna()")
        images = data.images[[data.files.index(name) for name in rows["file"]]]
        model = advdim.load_model(run.folder / network["checkpoint"])
        assert (
            model(images).argmax(1).tolist() == rows["prediction"].tolist() and model.classes == data.classes
        )
        assert type(model.before[0]).__name__ == {"jpeg": "JPEG", "denoise": "DnCNN"}.get(
            network["regime"], "Normalize"
        )


def test_the_null_case_has_no_exponent(run):
    controls = {row["control"]: row["exponent"] for row in run.summary["controls"]}
    assert set(controls) == {"standard", "freedom", "information", "linear", "null", "downsampling"}
    assert abs(controls["null"]) < 0.05 and controls["freedom"] > controls["standard"]


def test_a_frozen_encoder_stays_frozen_and_out_of_the_checkpoint(photos, tmp_path, monkeypatch):
    monkeypatch.setitem(backbones.BACKBONES, "clip", "tiny_backbone")
    run = advdim.run_study(
        photos, out=tmp_path, **SMALL | {"backbones": "clip", "regimes": "adversarial", "epochs": 1}
    )
    path = run.folder / run.summary["networks"][0]["checkpoint"]
    assert run.ok and run.summary["results"][0]["accuracy"] >= 0.75 and path.stat().st_size < 50_000
    assert advdim.load_model(path)(torch.rand(1, 3, 16, 16)).shape == (1, 3)


@pytest.mark.parametrize("name", ["fast", "paper"])
def test_training_examples_stop_once_fooled_or_at_their_reach(name):
    weight = torch.nn.functional.normalize(torch.randn(1, 12288))
    gaps, images = torch.tensor([0.5, 5.0, -1.0]), torch.full((3, 3, 64, 64), 0.5)
    images += gaps.view(3, 1, 1, 1) * weight.view(1, 3, 64, 64)

    def model(x):
        score = (x.flatten(1) - 0.5) @ weight.T
        return torch.cat([score, 0 * score], 1)

    lengths = (
        (Recipe(name).examples(model, images, torch.zeros(3, dtype=torch.long)) - images)
        .flatten(1)
        .norm(dim=1)
    )
    assert (
        0.5 <= lengths[0] <= {"fast": 1.201, "paper": 0.511}[name]
        and lengths[1] == pytest.approx(2, rel=1e-3)
        and lengths[2] == 0
    )


def test_only_new_work_is_done(photos, tmp_path):
    advdim.run_study(photos, out=tmp_path, **SMALL)
    jobs = advdim.plan_study(photos, out=tmp_path, **SMALL | {"resolutions": [16, 24]})
    assert (
        jobs["done"].tolist() == ["16 px" in name for name in jobs["job"]] == (jobs["seconds"] == 0).tolist()
    )
    for change in ({"seed": 1}, {"epochs": 5}, {"fit": "crop"}, {"per_class": 29}):
        assert not advdim.plan_study(photos, out=tmp_path, **SMALL | change)["done"].any()
    assert advdim.plan_study(photos, out=tmp_path, **SMALL | {"effort": "default"})["done"].tolist() == [
        True,
        False,
    ]


def test_one_failed_job_does_not_stop_the_others(photos, tmp_path, monkeypatch):
    def flaky(model, *arguments, **options):
        if model.resolution == 16:
            raise RuntimeError("out of luck")
        return finetune.finetune(model, *arguments, **options)

    monkeypatch.setattr(plan, "finetune", flaky)
    run = advdim.run_study(photos, out=tmp_path, **SMALL | {"resolutions": [16, 24]})
    assert not run.ok and set(run.samples["resolution"]) == {24} and "out of luck" in run.report.read_text()


def test_a_run_goes_on_after_ctrl_c_inside_training_and_after_a_full_disk(photos, tmp_path, monkeypatch):
    expected = advdim.run_study(photos, out=tmp_path / "alone", **SMALL).samples
    steps, rows = [], loop.Schedule.rows

    def counted(schedule, step):
        steps.append(step)
        if steps == [0, 1, 2, 3, 4, 5]:
            raise KeyboardInterrupt
        return rows(schedule, step)

    def full(path, table):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(loop, "SAVE_EVERY", 0)
    monkeypatch.setattr(loop.Schedule, "rows", counted)
    with pytest.raises(KeyboardInterrupt):
        advdim.run_study(photos, out=tmp_path / "stopped", **SMALL)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(attacking, "write_rows", full)
        advdim.run_study(photos, out=tmp_path / "stopped", **SMALL)
    pd.testing.assert_frame_equal(
        advdim.run_study(photos, out=tmp_path / "stopped", **SMALL).samples, expected, check_exact=True
    )
    assert steps == [0, 1, 2, 3, 4, 5, 5, 6, 7]


def test_a_study_killed_five_times_ends_with_the_same_rows(photos, tmp_path):
    options = SMALL | {"resolutions": [16, 24], "regimes": "standard,adversarial", "targets": "all"}
    expected = advdim.run_study(photos, out=tmp_path / "alone", **options).samples
    out = tmp_path / "killed"
    script = (
        "import advdim.training.loop as loop, advdim; loop.SAVE_EVERY = 0; "
        "import advdim.attacks.strategy.challenge as challenge; challenge.TACTICS = []; "
        f"advdim.run_study({str(photos)!r}, out={str(out)!r}, **{options!r})"
    )
    for delay in torch.rand(5).tolist():
        before = len(list(out.glob("work/*")))
        with subprocess.Popen(
            [sys.executable, "-c", f"import tiny; {script}"], cwd=Path(tiny.__file__).parent
        ) as process:
            while len(list(out.glob("work/*"))) <= before and process.poll() is None:
                time.sleep(0.01)
            time.sleep(0.3 * delay)
            process.kill()
        assert process.returncode != 0 and not (out / "report.html").exists()
    pd.testing.assert_frame_equal(
        advdim.run_study(photos, out=out, **options).samples, expected, check_exact=True
    )


def test_a_settings_file_as_people_save_it(tmp_path):
    text = (
        '# é\r\nImages = "photos"\r\nper-class = 5\r\nRegimes = "Standard, JPEG"\r\nresolutions = [32, '
        '16]\r\n[Adversarial]\r\nrecipe = "Paper"'
    )
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / "s.TOML").write_bytes(text.encode(encoding))
        settings = study_settings(tmp_path / "s.TOML", {"per_class": 7})
        assert (settings.images, settings.per_class, settings.resolutions) == (
            str(tmp_path / "photos"),
            7,
            [16, 32],
        )
        assert (settings.regimes, settings.adversarial.recipe) == (["standard", "jpeg"], "paper")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("resolution = [16]", "Did you mean 'resolutions'"),
        ("[denoiser]\ndeph = 5", "Did you mean 'depth'"),
        ('regimes = ["jpg"]', "Did you mean 'jpeg'"),
        ('backbones = ["mobilnet"]', "Did you mean 'mobilenet'"),
        ("epochs = many", "not valid TOML"),
    ],
)
def test_a_typo_gets_a_suggestion(command, photos, tmp_path, line, message):
    (tmp_path / "study.toml").write_text(f'images = "{photos}"\n{line}')
    status, _, error = command("study", tmp_path / "study.toml")
    assert status == 2 and message in error


def test_the_example_studies_are_valid_and_a_dry_run_writes_nothing(command, photos, tmp_path):
    sizes = [
        len(s.backbones) * len(s.regimes) * len(s.resolutions)
        for name in ("food30", "resynthdb", "vegseed")
        for s in [study_settings(ROOT / "examples" / f"{name}.toml", {})]
    ]
    assert sum(sizes) == 192
    shutil.copy(ROOT / "examples" / "laptop.toml", tmp_path)
    (tmp_path / "photos").symlink_to(photos)
    status, out, _ = command(
        "study", tmp_path / "laptop.toml", "--resolutions", 16, "--out", tmp_path / "run", "--dry-run"
    )
    assert status == 0 and "GPU-hours" in out and not (tmp_path / "run").exists()
