"""No figure can lose a run's rows or its page."""

import pytest
import torch
from releases import Colors, measure

import advdim
from advdim.report import build, classes, rates

pytestmark = pytest.mark.usefixtures("all_unchallenged")


def test_every_photo_is_misclassified_at_two_resolutions(few_photos, tmp_path):
    run = measure(
        lambda x: -Colors()(x), few_photos, tmp_path / "run", resolutions=[2, 4], limit=6, allow_chance=True
    )
    assert "classifies no image correctly" in run.report.read_text()
    assert run.ok and not run.summary["undrawn"]


@pytest.mark.parametrize("channels", [2, 13])
def test_any_number_of_channels_is_drawn(channels, tmp_path):
    images = torch.rand(6, channels, 16, 16)
    run = advdim.measure(lambda x: x.mean((2, 3)), images, out=tmp_path)
    assert (tmp_path / "figures" / "gallery.png").exists() and not run.summary["undrawn"]


def broken(*arguments):
    raise ZeroDivisionError("no room")


def test_a_plot_that_fails_is_named_in_its_place(few_photos, tmp_path, monkeypatch):
    monkeypatch.setattr(rates, "rate_figure", broken)
    run = measure(Colors(), few_photos, tmp_path / "run", fail_under=1e-9)
    assert run.ok and list(run.summary["undrawn"]) == ["asr", "risk"]
    page = run.report.read_text()
    assert "The figure asr could not be drawn: no room" in page and page.count("<img") == 3


def test_rows_outlive_a_report_that_cannot_be_made(few_photos, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(classes, "sections", broken)
        run = measure(Colors(), few_photos, tmp_path / "run")
    assert (
        not run.ok and "no room" in run.report.read_text() and len(advdim.open_run(run.folder).samples) == 12
    )
    assert advdim.build_report(run.folder).ok

    page = run.report.read_text()
    monkeypatch.setitem(build.REPORTS, "measure", broken)
    with pytest.raises(ZeroDivisionError):
        advdim.build_report(run.folder)
    assert run.report.read_text() == page
