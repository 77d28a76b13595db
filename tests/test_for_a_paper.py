"""What a researcher takes from a study: a plan for the cluster, tables and figures to paste, a next step."""

import re
import shlex
import shutil
import subprocess
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import write_photos
from matplotlib.figure import Figure
from PIL import Image
from releases import Colors, blank_figures  # noqa: F401

import advdim
from advdim import progress
from advdim.report.blocks import Table
from advdim.report.formats import distance_interval, fixed, text
from advdim.report.latex import to_latex
from advdim.workflows.study import command as study

pytestmark = pytest.mark.usefixtures("all_unchallenged")

SMALL = {"backbones": "smallnet", "resolutions": [8, 16], "epochs": 12, "targets": "all", "effort": "quick"}


@pytest.fixture(scope="module")
def studies(photos, tmp_path_factory):
    """Of two data sets, whose files have the same names."""
    root = tmp_path_factory.mktemp("studies")
    other = write_photos(root / "tints & $hades", 30, side=32)
    (other / "red").rename(other / "crimson")
    first = advdim.run_study(
        photos, out=root / "a", regimes="standard,adversarial", further_epochs=1, **SMALL
    )
    return first, advdim.run_study(other, out=root / "b", **SMALL)


def mse90(rows):
    right = rows[rows["target"].isna() & (rows["label"] == rows["prediction"])]
    return np.quantile(right["mse"], 0.9, method="inverted_cdf")


def most_robust(run, resolution):
    _, regime = run.summary["most_robust"][str(resolution)]
    return run.samples[(run.samples["regime"] == regime) & (run.samples["resolution"] == resolution)]


def test_studies_of_several_data_sets_make_the_papers_tables_and_figures(studies, tmp_path):
    both = advdim.build_report(*(run.folder for run in studies), out=tmp_path)
    both = advdim.open_run(both.folder)
    overhead = both.tables["overhead_grid"].query("quantity == 'U'")
    panels = both.plot("most_robust_asr").axes
    for place, run in enumerate(studies):
        expected = [mse90(most_robust(run, resolution)) for resolution in (8, 16)]
        assert overhead[["8 px", "16 px"]].iloc[place].tolist() == pytest.approx(expected)
        assert both.tables[f"grid_{place + 1}"].equals(run.tables["grid"])
        for line, value in zip(panels[place].lines, expected, strict=False):
            budgets, shares = line.get_data()
            assert budgets[shares >= 0.9][0] == pytest.approx(value, rel=0.05)
            assert f"{value:.2e}" in line.get_label()
    assert len(both.plot("targets_worst").axes) == 2
    assert both.tables["data_sets"]["data_set"].iloc[1] == "tints & $hades"
    assert "smallnet" in (tmp_path / "tables/overhead_grid.tex").read_text().split("caption")[1]
    assert "conformal ellipsoid" in (tmp_path / "tables/localization.tex").read_text()


def test_a_figure_is_drawn_on_the_callers_axes(studies):
    figure = Figure()
    own, lent = figure.subplots(1, 2)
    assert studies[1].plot("asr", ax=lent) is figure and figure.axes == [own, lent]
    assert lent.lines and lent.get_legend() and lent.get_xlabel() == "MSE"
    assert not own.lines and not figure.legends and not figure.texts

    studies[0].plot("asr", ax=own)  # a panel for each regime
    assert len(figure.axes) == 3 and own.lines and figure.axes[2].get_position().x1 < lent.get_position().x0
    with pytest.raises(advdim.InputError, match="2 panels, and 3 axes"):
        studies[0].plot("asr", ax=Figure().subplots(3))
    with pytest.raises(KeyError, match="grid"):
        studies[0].tables["grids"]


def test_latex_has_a_label_real_numbers_and_the_width_that_it_needs():
    data = pd.DataFrame({"file": ["a 1e-05.png"], "e": [-0.5], "m": 1.89e-5, "m_low": 1e-5, "m_high": np.inf})
    columns = {"File": text("file"), "Exponent": fixed("e")}
    narrow = to_latex(Table("by_class", "", data, columns), 9)
    assert r"\begin{table}" in narrow and r"\label{tab:by-class}" in narrow
    assert r"a 1e-05.png & $-0.5$" in narrow
    wide = to_latex(Table("wide", "", data, columns | dict.fromkeys("AB", distance_interval("m"))), 9)
    assert r"\begin{table*}" in wide and r"$1.89\times10^{-5}$ ($1.00\times10^{-5}$ to $\infty$)" in wide


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_every_table_compiles(studies, tmp_path):
    both = advdim.build_report(*(run.folder for run in studies), out=tmp_path / "both")
    tables = [file for run in (studies[0], both) for file in (run.folder / "tables").glob("*.tex")]
    body = "\\clearpage\n".join(file.read_text() for file in tables)
    head = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{head}\n{body}\\end{{document}}")
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, input=b""
    )
    assert done.returncode == 0 and b"Overfull \\hbox" not in done.stdout, done.stdout[-2000:]


def test_a_dry_run_plans_for_a_gpu_that_is_not_there(studies, photos, command, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    options = "--backbones smallnet --resolutions 8,16 --regimes standard,denoise --seeds 9 --device cuda"
    status, out, errors = command("study", photos, *options.split(), "--out", tmp_path / "run", "--dry-run")
    assert status == 0 and len(out.splitlines()) < 30 and not (tmp_path / "run").exists()
    assert re.search(r"smallnet +Train +36 of 36", out) and "GPU-hours" in out and "On this CPU" not in out
    assert "attacks 9. None will have a whole interval" in errors

    planned = advdim.plan_study(photos, out=studies[0].folder, regimes="standard,adversarial", **SMALL)
    files = [*studies[0].folder.glob("work/ladder/**/*"), *studies[0].folder.glob("networks/*")]
    assert planned["disk"].sum() == pytest.approx(sum(file.stat().st_size for file in files), rel=0.3)


def test_a_study_warns_before_it_starts_and_counts_its_jobs_once(photos, tmp_path, capsys):
    with progress.shown():
        advdim.run_study(photos, out=tmp_path, **SMALL | {"epochs": 1, "resolutions": 8})
    lines = capsys.readouterr().err.splitlines()
    counts = [tuple(map(int, match)) for match in re.findall(r"Done (\d+) of (\d+)", "\n".join(lines))]
    assert "needs 36 test photos" in lines[0]
    assert counts == [(done, len(counts)) for done in range(1, len(counts) + 1)] and len(counts) > 3


def advice(run):
    words, *commands = run.summary["plain_words"]["What next?"].split("\n  ")
    return words, [shlex.split(command)[1:] for command in commands]


def test_the_next_commands_can_be_pasted(studies, color_model, few_photos, command, tmp_path):
    shutil.copytree(few_photos, odd := tmp_path / "my 'photos'")
    measured = advdim.measure(color_model, odd, out=tmp_path / "a run", resolutions="4x6", std=[0.5], limit=9)
    measure, harden = advice(studies[1])[1]
    assert command(*measure, "--out", tmp_path / "measured", "--no-8bit")[0] == 0
    assert command(*harden, "--out", tmp_path / "hardened", "--epochs", 1, "--stages", 1)[0] == 0
    _, summary, _ = command(*advice(measured)[1][1], "--json")
    assert summary["data"]["inputs"] == measured.summary["data"]["inputs"]
    assert summary["settings"]["baseline"] == str(measured.folder) and summary["settings"]["std"] == [0.5]


def test_after_objects_the_next_step_is_python(few_photos, tmp_path):
    model, data = Colors(), advdim.load_images(few_photos, 4)
    run = advdim.measure(model, data.images, data.labels, out=tmp_path / "run", eps="1/255", norm="linf")
    line = run.summary["plain_words"]["What next?"].splitlines()[-1].strip()
    assert eval(
        line, {"advdim": advdim, "model": model, "images": data.images, "labels": data.labels}
    ).summary["gate"]["passed"]


def test_a_model_that_fails_on_accuracy_is_not_sent_to_hardening(color_model, few_photos, tmp_path):
    (few_photos / "red/0.png").rename(few_photos / "blue/red.png")
    run = advdim.measure(color_model, few_photos, out=tmp_path / "run", resolutions=4, min_accuracy=0.99)
    words, commands = advice(run)
    assert "accuracy on unchanged photos is too low" in words and not commands


def test_the_most_fragile_photos_are_shown(studies, photos):
    run = studies[0]
    first = run.tables["fragile"]["file"].iloc[0]
    panel = run.plot("fragile").axes[0]
    expected = Image.open(photos / first).resize((16, 16), Image.Resampling.BILINEAR)
    assert first in panel.get_title() and np.allclose(panel.images[0].get_array() * 255, np.asarray(expected))


def test_a_small_demo_needs_no_excuse(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVDIM_CACHE", str(tmp_path / "cache"))
    run = advdim.run_demo(tmp_path / "demo", seed=7, resolutions=study.DEMO["resolutions"][:2])
    results, page = run.summary["results"], run.report.read_text()
    assert all(higher["mse90"] < lower["mse90"] for lower, higher in pairwise(results))
    assert all(row["accuracy"] > 0.9 and row["mse90_high"] for row in results)
    assert all(row["ratio_low"] >= 1 and row["ratio"] > 1.2 for row in run.summary["overhead"])
    assert "forcing a chosen class" in page and not re.search(
        "not measured|weak one|no interval|not tried", page
    )
