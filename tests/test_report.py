"""What the page says in plain words, of classes and of photos, and results in a notebook."""

import io
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from releases import Colors, blank_figures, measure  # noqa: F401

import advdim
from advdim.plots import style
from advdim.plots.accuracy import Curve, accuracy_figure

BIAS = (0.15, 0, -0.15)  # toward blue, and away from red


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    return measure(Colors(BIAS), photos, tmp_path_factory.mktemp("run"), resolutions=8, save_examples=True)


@pytest.fixture(scope="module")
def exact(photos):
    """The root-mean-square change in levels: half the gap, on two of three channels."""
    data = advdim.load_images(photos, 8)
    top = (Colors(BIAS)(data.images) / 10).topk(2)
    assert top.indices[:, 0].equal(data.labels)
    levels = 255 * (top.values[:, 0] - top.values[:, 1]) / 6**0.5
    return data.to_frame().assign(levels=levels.numpy(), rival=np.array(data.classes)[top.indices[:, 1]])


def test_the_answer_is_in_levels_and_the_formulas_come_later(run, exact):
    stated = float(re.search(r"a change of ([\d.]+) levels of 255", run.summary["answer"])[1])
    assert stated == pytest.approx(exact["levels"].quantile(0.9, interpolation="lower"), rel=0.03)
    page = re.sub('src="[^"]*"', "", run.report.read_text())
    assert (
        page.index("advdim.run_harden(model, ")
        < page.index("Accuracy against budget</h2>")
        < page.index("MSE")
    )


def test_survival_is_that_of_real_files(run):
    survivors = 0
    for row in run.samples.to_dict("records"):
        Image.open(run.folder / row["example"]).save(file := io.BytesIO(), "JPEG")
        pixels = torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)[None] / 255
        survivors += int(Colors(BIAS)(pixels).argmax()) != row["label"]
    words = run.summary["plain_words"]["Does it survive a PNG or a JPEG?"]
    assert 0 < survivors < 90 and f"in {survivors} of 90 cases" in words and words.startswith("PNG: yes")


def test_the_weakest_classes_and_photos(run, exact):
    classes = pd.read_csv(run.folder / "tables" / "by_class.csv").set_index("class")
    medians = exact.groupby("class")["levels"].quantile(0.5, interpolation="lower").sort_values()
    assert list(classes.index) == list(medians.index)
    np.testing.assert_allclose(classes["size50"], medians, rtol=0.01)
    assert (
        classes["becomes"].to_dict()
        == exact.groupby("class")["rival"].agg(lambda rivals: rivals.mode()[0]).to_dict()
    )
    assert f"weakest class is &#39;{medians.index[0]}&#39;" in run.report.read_text()
    fragile, least = pd.read_csv(run.folder / "tables" / "fragile.csv"), exact.nsmallest(10, "levels")
    assert list(fragile["file"]) == list(least["file"]) and list(fragile["fooled_as"]) == list(least["rival"])


def test_an_old_study_draws_every_regime_and_claims_nothing_unmeasured(tmp_path):
    shutil.copytree(Path(__file__).parent / "runs" / "format-1", tmp_path / "run")
    run = advdim.build_report(tmp_path / "run")
    panels = run.plot("asr").axes
    assert [panel.get_title() for panel in panels] == ["standard", "jpeg"]
    assert all(panel.get_legend_handles_labels()[1] == ["8 px", "16 px"] for panel in panels)
    assert len(run.plot().legends[0].texts) == len(run.to_frame()) == 4
    assert "not measured" in run.summary["plain_words"]["Does it survive a PNG or a JPEG?"]
    assert len(pd.read_csv(run.folder / "tables" / "by_class.csv")) >= 4
    with pytest.raises(advdim.InputError, match="Did you mean 'risk'"):
        run.plot("rsik")


def test_results_in_a_notebook(run, photos):
    data = advdim.load_images(photos, 8)
    result = advdim.attack(Colors(BIAS), data.images, data.labels, norm="l2")
    budgets, shares = result.plot().axes[0].lines[0].get_data()
    assert list(shares) == [result.robust_accuracy(budget) for budget in budgets] and shares[0] > shares[-1]
    assert result.to_frame()["distance"].tolist() == result.distance.tolist()
    assert "<table" in result._repr_html_() and run.summary["short_table"][1][3] in run._repr_html_()
    assert run.to_frame()["mse90"].tolist() == [run.summary["results"][0]["mse90"]]
    for shown in (run, data, advdim.localize(data.images, coverage=0.9)):
        assert Image.open(io.BytesIO(shown.plot()._repr_png_())).width > 500 and len(shown.to_frame())
    mine = Figure()
    assert result.plot(mine.subplots()) is mine


def test_curves_far_apart_get_a_log_axis_and_long_names_stay_apart():
    near, far = Curve(np.linspace(0, 1, 20)), Curve(np.linspace(0, 1000, 20))
    assert [accuracy_figure(c, "l2").axes[0].get_xscale() for c in ([near], [near, far])] == ["linear", "log"]
    assert len(set(style.distinct([f"v{n}/{'x' * 60}.pt2" for n in (1, 2)]).values())) == 2
