import json
import shutil

import pandas as pd
import pytest
from releases import Colors, blank_figures, measure, unmet  # noqa: F401

import advdim
from advdim.analysis import curves

pytestmark = pytest.mark.usefixtures("all_unchallenged")


def test_leaning_toward_a_class_fails_a_baseline_with_no_labels(photos, tmp_path):
    (tmp_path / "flat").mkdir()
    for path in photos.rglob("*.png"):
        shutil.copy(path, tmp_path / "flat" / f"{path.parent.name}{path.name}")
    fair = measure(Colors(), tmp_path / "flat", tmp_path / "fair")
    for bias, failing in (((0, 0, 0), []), ((0, 0, 1.2), ["baseline_robustness", "baseline_at_90"])):
        run = measure(Colors(bias), tmp_path / "flat", tmp_path / "run", baseline=fair.folder)
        assert [name for name in unmet(run) if "class" not in name] == failing


def test_a_run_of_format_1_is_a_baseline(photos, tmp_path):
    old = measure(Colors(), photos, tmp_path / "old", limit=30)
    (old.folder / "photos.parquet").unlink()
    summary = old.summary | {"tables": ["samples"], "gate": {"passed": True, "reason": "as it was"}}
    summary["versions"]["advdim"] = "0.1.0"
    summary["versions"].pop("attack")
    (old.folder / "summary.json").write_text(json.dumps(summary))
    assert "gate passed: as it was." in advdim.build_report(old.folder).report.read_text()
    assert measure(Colors(), photos, tmp_path / "new", limit=30, baseline=old.folder).ok
    worse = measure(Colors((0, 0, 1.2)), photos, tmp_path / "new", limit=30, baseline=old.folder)
    assert "baseline_accuracy" in unmet(worse)


def test_a_network_at_chance_is_never_the_most_robust(few_photos, tmp_path):
    rows = measure(Colors(), few_photos, tmp_path / "run").samples
    blind = rows.assign(model="blind", prediction=0, mse=rows["mse"] * 100)
    assert curves.most_robust(pd.concat([blind, rows])) == {4: ("Colors", "standard")}
