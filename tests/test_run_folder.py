import errno
import io
import json
import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny  # noqa: F401
import torch
from conftest import COLOR_MODEL, write_photos
from hypothesis import example, given, settings
from hypothesis import strategies as st
from releases import QUICK, Colors, blank_figures, contents, exported, measure  # noqa: F401

import advdim
from advdim import cli, storage
from advdim.jobs.execution import execute
from advdim.jobs.job import Job
from advdim.workflows.study import plan

pytestmark = pytest.mark.usefixtures("all_unchallenged")

FORMAT_1 = Path(__file__).parent / "runs" / "format-1"
STUDY = {"backbones": "tiny_backbone", "learning_rate": 0.01, "resolutions": 8, "epochs": 6, "limit": 2}
STUDY |= {"localize": False, "effort": "quick"}
# It reads a file that its weights do not show, and an edit to it changes some photos only.
HIDDEN_MODEL = """
import pathlib, torch

def build():
    bias = float(pathlib.Path(__file__).with_suffix(".txt").read_text())

    def model(x):
        means = x.mean((2, 3))
        greenish = (means[:, 1:2] > means[:, :1] + 0.02) & (x.std((1, 2, 3))[:, None] < 0.2)
        return 10 * means.flip(1) + greenish * torch.tensor([0, bias, 0])

    return model
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    return [exported(folder / f"v{n}" / "best.pt2", (0, 0.1 * n, 0)) for n in range(2)]


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    return advdim.run_study(photos, out=tmp_path_factory.mktemp("study"), regimes="adversarial", **STUDY)


@pytest.fixture
def study(trained, tmp_path):
    return Path(shutil.copytree(trained.folder, tmp_path / "study"))


class Killed(BaseException):
    pass


def kill_at(patch, count):
    """Stop before that many more renames, which is when a file appears, and let no cleanup run."""
    left = [count]

    def guarded(original, counts):
        def call(*arguments, **options):
            left[0] -= counts
            if left[0] < 0:
                raise Killed
            return original(*arguments, **options)

        return call

    for name, counts in (("replace", 1), ("rename", 1), ("unlink", 0), ("rmdir", 0)):
        patch.setattr(f"os.{name}", guarded(getattr(sys.modules["os"], name), counts))


def damage(path, how):
    if how == "delete":
        path.unlink()
    else:
        content = path.read_bytes()
        flipped = content[:40] + bytes(255 - byte for byte in content[40:48]) + content[48:]
        path.write_bytes({"empty": b"", "cut": content[: len(content) // 2], "flip": flipped}[how])


@pytest.fixture(scope="module")
def world(programs, tmp_path_factory):
    """Two versions each of a model file, of a user's code and of a photo, with the rows of fresh runs."""
    root = tmp_path_factory.mktemp("world")
    photos = write_photos(root / "photos", 4, side=8)
    (root / "hidden.py").write_text(HIDDEN_MODEL)
    pictures, fresh = [(photos / "red" / f"{n}.png").read_bytes() for n in range(2)], {}

    def run(state, out):
        shutil.copy(programs[state["model"]], root / "model.pt2")
        (root / "hidden.txt").write_text(str(0.3 * state["model"]))
        (photos / "red" / "0.png").write_bytes(pictures[state["photo"]])
        model = f"{root}/hidden.py:build" if state["code"] else root / "model.pt2"
        return measure(model, photos, out, fail_under=1e-9).samples

    def expected(state):
        if (key := tuple(state.values())) not in fresh:
            fresh[key] = run(state, tmp_path_factory.mktemp("fresh"))
        return fresh[key]

    return run, expected


STEPS = st.one_of(
    st.tuples(st.just("run")),
    st.tuples(st.just("edit"), st.sampled_from(["model", "photo", "code"])),
    st.tuples(st.just("damage"), st.integers(0, 99), st.sampled_from(["delete", "empty", "cut", "flip"])),
    st.tuples(st.just("kill"), st.integers(0, 60)),
)


@settings(max_examples=5)
@given(st.booleans(), st.lists(STEPS, min_size=2, max_size=6))
@example(True, [("edit", "model")])
@example(False, [("edit", "model"), ("kill", 4), ("edit", "model"), ("kill", 45)])
def test_any_history_ends_with_the_rows_of_a_fresh_run(world, tmp_path_factory, code, steps):
    (run, expected), out = world, tmp_path_factory.mktemp("run")
    state = {"model": 0, "photo": 0, "code": int(code)}
    run(state, out)
    (out / "work" / "notes.txt").write_text("mine")
    for action, *arguments in [*steps, ("run",)]:
        if action == "run":
            pd.testing.assert_frame_equal(run(state, out), expected(state), check_exact=True)
        elif action == "edit":
            state[arguments[0]] ^= 1
        elif action == "damage":
            files = sorted([*out.glob("work/*/*"), *out.glob("s*.*"), *out.glob(".advdim/*.json")])
            damage(files[arguments[0] % len(files)], arguments[1])
        else:
            with pytest.MonkeyPatch.context() as patch:
                kill_at(patch, arguments[0])
                try:
                    run(state, out)
                except Killed:
                    if arguments[0] > 1 and (out / "summary.json").exists():
                        assert not json.loads((out / "summary.json").read_text())["gate"]["passed"]
    pd.testing.assert_frame_equal(advdim.open_run(out).samples, expected(state), check_exact=True)
    assert advdim.open_run(out).ok and (out / "work" / "notes.txt").exists() and not storage.scraps(out)


def test_the_edit_of_that_history_shows_on_some_photos_only(world):
    before, after = (world[1]({"model": n, "photo": 0, "code": 1}) for n in range(2))
    assert 0 < ((after["mse"] / before["mse"] - 1).abs() > 0.05).sum() < len(before)


@pytest.mark.parametrize(
    ("name", "how"),
    [("rows.parquet", "delete"), ("rows.parquet", "cut"), ("rows.parquet", "flip"), ("done.json", "empty")],
)
def test_a_damaged_shard_is_computed_again_and_a_whole_one_is_not(command, programs, few_photos, name, how):
    out = few_photos.parent / "run"
    arguments = ("measure", programs[0], few_photos, "--out", out, *QUICK)
    assert "Done 1 of " in command(*arguments)[2]
    rows = advdim.open_run(out).samples
    damage(next(out.glob("work/*/rows.parquet")).with_name(name), how)
    status, _, error = command(*arguments)
    assert status == 0 and re.fullmatch(
        r"Done 1 of 1: Attack: .* px, images 1-12, .* About 0:00:00 left.", error
    )
    pd.testing.assert_frame_equal(advdim.open_run(out).samples, rows)
    assert "Done" not in command(*arguments)[2]


def test_a_job_is_done_again_when_what_it_needs_came_out_otherwise(tmp_path):
    versions = iter("12")

    def train(folder):
        storage.write_text(folder / "weights", next(versions))
        return {}

    first = Job("train", tmp_path / "a", train)
    second = Job("attack", tmp_path / "b", lambda _: {"of": (tmp_path / "a/weights").read_text()}, (first,))
    execute([second])
    (tmp_path / "a" / "weights").unlink()
    execute([first])
    execute([second])
    assert second.notes["of"] == "2"


def test_a_shard_that_is_lost_during_the_run_is_a_failure(tmp_path):
    def write(folder):
        storage.write_text(folder / "rows", "1")
        return {}

    first = Job("first", tmp_path / "a", write)
    execute([first])
    second = Job("second", tmp_path / "b", lambda _: (tmp_path / "a" / "rows").unlink() or {})
    assert execute([first, second]) == {"first": "its files changed during the run"}


def test_a_subspace_run_of_a_users_code_is_computed_again(few_photos, tmp_path):
    def distances(gain):
        def model(x):  # the same on noise, and on every photo but the green ones
            green = (x[:, 1] - x[:, 0]).amin((1, 2)) > 0.02
            return Colors()(x) + green[:, None] * torch.tensor([0, gain, 0])

        options = {"resolutions": 4, "families": "dct", "k": 3, "out": tmp_path / "run"}
        return advdim.run_subspace(model, few_photos, **options).samples["mse"].sum()

    assert distances(-0.5) < 0.95 * distances(0.0)


def test_two_models_of_one_name_get_two_runs(programs, few_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second, again = (measure(programs[n], "photos/", None).folder for n in (0, 1, 0))
    assert first == again != second and advdim.open_run(second).summary["settings"]["model"] == str(
        programs[1]
    )


def verdicts(folder):
    pages = [text for name, text in contents(folder).items() if not name.endswith(".parquet")]
    return [page for page in pages if re.search(rb'gate passed|"passed": true|>met<|,True,', page)]


@pytest.mark.parametrize(
    "mistake", [("--limit", "0"), ("--limit", "x"), ("--limt", "5"), ("--split", "test")]
)
def test_a_rerun_that_exits_2_leaves_the_rows_and_no_verdict(command, color_model, few_photos, mistake):
    out = few_photos.parent / "run"
    arguments = ("measure", color_model, few_photos, *QUICK, "--fail-under", 1e-9)
    assert command(*arguments, "--out", out)[0] == 0 and len(verdicts(out)) == 3
    before = advdim.open_run(out)
    assert command(*arguments, *mistake, "--out", out)[0] == 2
    after = advdim.open_run(out)
    assert not verdicts(out) and not after.ok and after.summary["results"] == before.summary["results"]
    assert after.samples.equals(before.samples) and "has no verdict" in after.report.read_text()


@pytest.mark.parametrize("full_at", [".tex", ""], ids=["during the report", "from the start"])
def test_a_full_disk_leaves_the_rows_and_no_verdict(few_photos, tmp_path, monkeypatch, full_at):
    before = contents(measure(Colors(), few_photos, tmp_path / "run", fail_under=1e-9).folder)
    write = Path.write_text

    def full(path, *arguments, **options):
        if path.name.endswith(full_at):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, *arguments, **options)

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(OSError, match="No space"):
        measure(Colors((0, 0, 0.3)), few_photos, tmp_path / "run", fail_under=1e-9)
    after = contents(tmp_path / "run")
    assert not verdicts(tmp_path / "run")
    assert {name for name in before if before[name] != after.get(name)} == {
        "summary.json",
        "report.html",
        "tables/gate.csv",
        "tables/gate.tex",
    }


def test_a_study_whose_jobs_fail_changes_nothing(study, photos, monkeypatch):
    def offline(*arguments, **options):
        raise RuntimeError("no such weights")

    shutil.rmtree(study / "work")
    before = contents(study)
    with monkeypatch.context() as patch:
        patch.setattr(plan.backbones, "build", offline)
        run = advdim.run_study(photos, out=study, **STUDY)
    assert not run.ok and "no such weights" in run.report.read_text() and contents(study) == before
    assert advdim.run_study(photos, out=study, **STUDY).ok and not run.folder.exists()


@pytest.mark.parametrize(
    "change", [{"resolutions": 12}, {"regimes": "adversarial"}], ids=["another", "the same"]
)
def test_a_trained_network_outlives_its_run_with_its_test_split(trained, study, photos, tmp_path, change):
    shutil.rmtree(study / "work")
    network = next(study.glob("networks/*")).read_bytes()
    advdim.run_study(photos, out=study, **STUDY | change, seed=1)
    (kept,) = (path for path in study.glob("networks/*") if path.read_bytes() == network)
    run = measure(kept, photos, tmp_path / "run", resolutions=8, effort="quick")
    assert set(run.samples["file"]) == set(trained.tables["split"].query("split == 'test'")["file"])
    assert set(run.samples["regime"]) == {"adversarial"}


def test_a_checkpoint_is_not_measured_on_its_training_photos_under_any_name(trained, photos, tmp_path):
    for index, row in trained.tables["split"].query("split == 'train'").iterrows():
        (tmp_path / "photos" / row["label"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(photos / row["file"], tmp_path / "photos" / row["label"] / f"copy{index}.png")
    with pytest.raises(advdim.InputError, match="--split all"):
        measure(next(trained.folder.glob("networks/*")), tmp_path / "photos", tmp_path / "run")


def test_a_study_of_format_1_gives_its_checkpoints_their_split_and_regime(photos, tmp_path):
    stored = advdim.open_run(FORMAT_1)
    assert list(stored.tables) == stored.summary["tables"]
    checkpoint = FORMAT_1 / "networks" / "tiny_backbone-jpeg-8.safetensors"
    run = measure(checkpoint, photos, tmp_path, resolutions=8, method="pgd", step=1.0)
    assert set(run.samples["file"]) == set(stored.tables["split"].query("split == 'test'")["file"])
    assert set(run.samples["regime"]) == {"jpeg"}


def test_input_is_never_replaced_and_a_users_files_stay(command, color_model, few_photos, tmp_path):
    assert command("dataset", few_photos, "--out", tmp_path / "set", "--resolutions", "8,16")[0] == 0
    measure(color_model, few_photos, tmp_path / "run", save_examples=True)
    for arguments, out in (
        (("dataset", tmp_path / "set" / "16", "--resolutions", 8), tmp_path / "set"),
        (("measure", color_model, tmp_path / "run" / "examples"), tmp_path / "run"),
    ):
        before = contents(out)
        status, _, error = command(*arguments, "--out", out)
        assert status == 2 and "would replace it" in error and contents(out) == before

    mine = [tmp_path / "set" / name for name in ("work/notes.txt", "16/notes.txt", ".partial-results.txt")]
    for path in mine:
        storage.write_text(path, "mine")
    assert command("dataset", few_photos, "--out", tmp_path / "set", "--resolutions", "8")[0] == 0
    assert all(path.exists() for path in mine) and not list((tmp_path / "set" / "16").rglob("*.png"))


def test_a_study_in_its_own_photos_never_trains_on_its_figures(few_photos, monkeypatch):
    monkeypatch.chdir(few_photos)
    first, second = (advdim.run_study(".", **STUDY).summary["data"] for _ in range(2))
    assert first == second and second["classes"] == ["blue", "green", "red"] and not second["skipped"]


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("return Colors()", "return Colors(1 / 0)", 2),
        ("return 10 *", "return 1 / 0 *", 2),
        ("return 10 *", "return 10 // (len(x) < 3) *", 2),
        ("return 10 *", "return 10 // (len(x) != 12 or not x.requires_grad) *", 1),
    ],
    ids=["on loading", "on the first image", "on a batch", "in a job"],
)
def test_an_error_in_the_users_code_names_its_line(command, few_photos, tmp_path, old, new, status):
    code = COLOR_MODEL.replace(old, new)
    (tmp_path / "mine.py").write_text(code)
    line = code[: code.index(new)].count("\n") + 1
    arguments = ("measure", f"{tmp_path}/mine.py:build", few_photos, "--out", tmp_path / "run", *QUICK)
    found, _, error = command(*arguments)
    assert found == status and error.count(f"mine.py, line {line}") == 1 and "Traceback" not in error
    found, _, error = command(*arguments, "--verbose")
    assert found == status and "Traceback" in error and f'mine.py", line {line}' in error
    assert "The measure run goes to" in error


def test_a_model_file_that_exits_with_0_passes_no_gate(command, few_photos, tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit(0)")
    status, _, error = command("measure", f"{tmp_path}/mine.py:build", few_photos, "--out", tmp_path / "run")
    assert status == 2 and "mine.py, line 1" in error


def test_every_command_has_verbose(command):
    for registered in cli.app.registered_commands:
        assert "--verbose" in command(registered.callback.__name__, "--help")[1]


def test_a_cp1252_console_gets_every_sign_spelled_out(photos, tmp_path, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", console)
    out = tmp_path / "写真"
    arguments = ["localize", photos, "--resolutions", 4, "--coverage", 0.5, "--out", out]
    monkeypatch.setattr(sys, "argv", ["advdim", *map(str, arguments)])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    console.flush()
    assert stop.value.code == 0 and b"lambda" in console.buffer.getvalue()
    assert rb"\u5199\u771f" in console.buffer.getvalue()
