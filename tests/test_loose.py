"""A loose figure is marked wherever it is printed and fails a gate, and no unchallenged one is printed."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.text import Text
from releases import Colors, blank_figures, measure, unmet  # noqa: F401

import advdim
from advdim.jobs import results
from advdim.report.blocks import Plot, Table
from advdim.report.build import WHAT_LOOSE_MEANS, report_of
from advdim.report.hardening import STAGES

MARK = "(loose)"
FORMAT_1 = Path(__file__).parent / "runs" / "format-1"
# Headings of what no attack can change. Any other column of a table of results must bear the mark.
CLEAN = re.compile(
    r"Model|Regime|Run|Network|Against|px|Control|Case|Quantity|Class|File|Seed|Source|Target|Subspace|k|Pool|Photos"
    r"|Attacked|Both right|Accuracy.*|SAcc \d+|Clean.*|Change|Becomes|Mean steps|At MSE|L2 budget|Linearized"
    r"|\w+ distance|The data allow.*|1-NN.*"
)
AXES = {"risks": {"MSE", "L2 radius", "PSNR, dB"}, "bounds": {"MSE for 90% at λ"}, "pgd": {"PGD's MSE90"}}
NO_ATTACK = re.compile(
    r"(settings|record|classes|dataset|training|diagnostics|audits|viability|theory|universal|ladder)(_model\d)?"
)


def blocks(run, kind):
    found = (block for section in report_of(run).sections for block in section.blocks)
    return {block.name: block for block in found if isinstance(block, kind)}


def cells(run, name, heading):
    table = blocks(run, Table)[name]
    return [row[list(table.columns).index(heading)] for row in table.cells()]


def rewritten(run, folder, loose="resolution < 0", **entry):
    """A copy of `run` in which the rows that meet `loose` are so, and each network has `entry`."""
    shutil.copytree(run.folder, folder)
    for name in {"samples", "controls"} & run.tables.keys():
        rows = run.tables[name]
        rows.assign(loose=rows.eval(loose)).to_parquet(folder / f"{name}.parquet")
    networks = [network | entry for network in run.summary["networks"]]
    (folder / "summary.json").write_text(json.dumps(run.summary | {"networks": networks}))
    return advdim.build_report(folder)


def assert_all_marked(run):
    for name, table in blocks(run, Table).items():
        if NO_ATTACK.fullmatch(name) or name.startswith("localization"):
            continue
        assert pd.read_csv(run.folder / "tables" / f"{name}.csv")["loose"].all(), name
        assert MARK in (run.folder / "tables" / f"{name}.tex").read_text()
        for heading, cell in zip(table.columns, table.cells()[-1], strict=True):
            clean = CLEAN.fullmatch(heading) or heading in AXES.get(name, ())
            found = (name, heading) == ("smallest_k", "k")
            assert (MARK in cell) == (found or not clean), (name, heading)
    for name, plot in blocks(run, Plot).items():
        if not NO_ATTACK.fullmatch(name) and not name.startswith("localization"):
            assert MARK in plot.caption, name
            if not name.startswith("gallery"):  # a saved figure has no caption
                assert any(MARK in text.get_text() for text in plot.draw().findobj(Text)), name
    answer = run.summary["answer"]
    assert answer.count(WHAT_LOOSE_MEANS) == 1 and MARK in answer.partition(WHAT_LOOSE_MEANS)[0]
    assert MARK in " ".join(run.summary["short_table"][-1])
    assert all(result["loose"] for result in run.summary["results"])


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    options = {"resolutions": [2, 4], "limit": 21, "targets": 1, "eps": 0.2, "norm": "l2", "eight_bit": True}
    return measure(
        {"a": Colors(), "b": Colors((0.1, 0, 0))}, photos, tmp_path_factory.mktemp("run"), **options
    )


@pytest.fixture(scope="module")
def single(photos, tmp_path_factory):
    return measure(Colors(), photos, tmp_path_factory.mktemp("single"), limit=21)


def test_every_figure_of_a_measure_is_marked_or_none(run, tmp_path):
    assert MARK not in run.report.read_text()
    loose = rewritten(run, tmp_path / "run", "resolution > 0")
    assert_all_marked(loose)
    for key in ("robust_accuracy", "paired", "overhead", "scaling"):
        assert [row["loose"] for row in loose.summary[key]] == [not row["loose"] for row in run.summary[key]]
    assert MARK in loose.summary["plain_words"]["How large is that?"]


def test_only_the_figures_of_loose_rows_are_marked(run, tmp_path):
    one = rewritten(run, tmp_path / "one", "model == 'b' and resolution == 2 and target.isna()")
    assert [MARK in cell for cell in cells(one, "robustness", "L2 radius")] == [False, False, True, False]
    assert [MARK in cell for cell in cells(one, "scaling", "Exponent")] == [False, True]
    overhead = [MARK in cells(one, "overhead_model2", heading)[0] for heading in ("U", "T", "T / U")]
    assert overhead == [True, False, True]
    assert [MARK in text.get_text() for text in one.plot().legends[0].texts] == [False, False, True, False]
    assert blocks(one, Plot)["asr"].caption.endswith(f": b, 2 px {MARK}.")


def test_a_comparison_marks_the_side_that_is_loose(single, tmp_path):
    loose = rewritten(single, tmp_path / "loose", "resolution > 0")
    assert_all_marked(advdim.build_report(loose.folder, loose.folder, out=tmp_path / "same"))
    both = advdim.build_report(loose.folder, single.folder, out=tmp_path / "both")
    assert [MARK in side for side in cells(both, "accuracy", "Own MSE90")[0].split("against")] == [
        False,
        True,
    ]


def test_a_subspace_run_is_marked(few_photos, tmp_path, command, color_model):
    options = ("--resolutions", 4, "--families", "dct", "--k", 12, "--targets", 1)
    assert command("subspace", color_model, few_photos, "--out", tmp_path / "run", *options)[0] == 0
    assert_all_marked(rewritten(advdim.open_run(tmp_path / "run"), tmp_path / "loose", "resolution > 0"))


def test_a_study_is_marked_and_no_loose_network_is_its_most_robust(tmp_path):
    stored = advdim.open_run(FORMAT_1)
    assert_all_marked(rewritten(stored, tmp_path / "all", "resolution > 0"))
    regime = stored.summary["most_robust"]["16"][1]
    study = rewritten(stored, tmp_path / "best", f"resolution == 16 and regime == '{regime}'")
    (best,) = study.to_frame().query("resolution == 16 and most_robust")["regime"]
    assert best == study.summary["most_robust"]["16"][1] != regime


def test_a_stored_run_is_loose_by_its_findings(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "run")
    summary = json.loads((FORMAT_1 / "summary.json").read_text())
    summary["networks"][1]["findings"]["misleading"] = 1
    (tmp_path / "run" / "summary.json").write_text(json.dumps(summary))
    run, keys = advdim.open_run(tmp_path / "run"), ["regime", "resolution"]
    loose = run.samples.query("loose")[keys].drop_duplicates().to_numpy().tolist()
    assert loose == [[summary["networks"][1][key] for key in keys]]
    assert [network["challenged"] for network in run.summary["networks"]] == [[]] * 4


def falling(monkeypatch, name):
    """The jobs whose names start with `name` end with a figure still falling."""
    gather = results.gather

    def flagged(jobs, table="rows"):
        rows = gather(jobs, table)
        return rows.assign(loose=jobs[0].name.startswith(name)) if len(rows) and table == "rows" else rows

    monkeypatch.setattr(results, "gather", flagged)


@pytest.mark.parametrize(
    ("loose", "options", "failing"),
    [
        ("Attack", {"fail_under": 1e-9}, ["settled"]),
        ("Attack", {"fail_under": 1e-9, "allow_black_box": True}, ["settled"]),
        ("Attack", {"min_accuracy": 0.5}, []),
        ("Attack", {"fail_under": 1e-9, "norm": "linf"}, []),
        ("Default attack", {"fail_under": 1e-9, "norm": "linf"}, ["settled"]),
        (
            "Default attack",
            {"min_robust_accuracy": 0.1, "eps": 0.01, "norm": "l2", "method": "pgd"},
            ["settled"],
        ),
    ],
)
def test_a_gate_fails_where_the_attack_that_it_reads_is_loose(
    few_photos, tmp_path, monkeypatch, loose, options, failing
):
    falling(monkeypatch, loose)
    run = measure(Colors(), few_photos, tmp_path / "run", **options)
    assert unmet(run) == failing
    assert (MARK in " ".join(cells(run, "gate", "Finding"))) == bool(failing)


def test_robust_accuracy_is_printed_only_where_it_was_challenged(single, run, tmp_path):
    radius = (48 * 1e-2) ** 0.5
    some = rewritten(single, tmp_path / "some", challenged=[0.25, 1, radius])
    assert list(blocks(some, Table)["robust_accuracy"].columns)[-3:] == ["Clean", "0.25", "1"]
    risks = pd.read_csv(some.folder / "tables" / "risks.csv")
    assert len(risks) > 1 and risks.dropna(subset="aacc")["mse"].tolist() == [pytest.approx(1e-2)]
    assert "Robust accuracy at L2 0.1, 0.5, 2 and 3 is left out" in some.report.read_text()

    none = rewritten(run, tmp_path / "none", challenged=[])
    assert "At L2 0.2" in run.report.read_text() and "At 0.2" in run.report.read_text()
    assert not re.search(r"At (L2 )?0\.2|<th>AAcc", none.report.read_text())
    assert "obust accuracy" not in none.summary["answer"] and none.summary["robust_accuracy"] == []


def test_budgets_bring_the_default_attack_to_any_method(few_photos, tmp_path):
    options = {"eps": 0.4, "norm": "l2"}
    weak = measure(Colors(), few_photos, tmp_path / "weak", method="pgd", step=1.0, **options)
    (default,) = measure(Colors(), few_photos, tmp_path / "auto", **options).summary["robust_accuracy"]
    assert weak.summary["robust_accuracy"] == [default]
    assert default["robust_accuracy"] < (weak.samples["distance"] > 0.4).mean()


def test_hardening_marks_the_stage_that_is_loose(single):
    rows = pd.concat(single.samples.assign(regime=stage, loose=stage == "hardened") for stage in STAGES)
    training = dict.fromkeys(["epochs", "attack_steps", "learning_rate", "best_epoch", "validated"], 1)
    summary = single.summary | {
        "kind": "harden",
        "settings": single.summary["settings"] | {"eps": 0.2},
        "training": training,
        "stages": [training | {"eps": 0.2, "losses": []}],
        "budget": 0.2,
        "split": {"train": 1, "test": 21},
        "split_given": True,
        "folder": "run",
        "hardened": "hardened.pt2",
    }
    run = replace(single, summary=summary, tables={"samples": rows})
    assert [MARK in row[-1] for row in report_of(run).terminal.cells()] == [False, True]
    assert re.search(r"from [\d.]+% to [\d.]+% \(loose\)", report_of(run).answer)
    assert [text.get_text() for text in run.plot().legends[0].texts] == ["original", f"hardened {MARK}"]
