"""Several training seeds: their intervals against simulated truth, and a study that grows."""

import numpy as np
import pandas as pd
import pytest
import tiny  # noqa: F401
from releases import blank_figures  # noqa: F401
from scipy import stats

import advdim
from advdim.analysis import curves, targeted
from advdim.analysis.comparison import paired_results, paired_rows
from advdim.analysis.regimes import regime_tables
from advdim.analysis.scaling import scaling_table
from advdim.analysis.seeds import quantile_over_seeds, share_over_seeds
from advdim.analysis.targeted import overhead_table
from advdim.errors import InputError
from advdim.jobs.job import Job

pytestmark = pytest.mark.usefixtures("all_unchallenged")

SMALL = {"backbones": "tiny_backbone", "learning_rate": 0.01, "resolutions": [16], "epochs": 6}
SMALL |= {"limit": 4, "localize": False, "effort": "quick"}
EXPONENTS, LEVELS = {"standard": -0.8, "adversarial": -0.3}, {"standard": -4.0, "adversarial": -6.0}


def simulated(rng, seeds=3, images=60, training=0.4, resolutions=(8, 32), regimes=tuple(LEVELS)):
    """ln MSE is a level, a trend, a part for the image, one for the network and one for both."""
    hardness, parts = rng.normal(0, 0.8, images), []
    for seed in range(seeds):
        for regime in regimes:
            for r in resolutions:
                log = LEVELS[regime] + EXPONENTS[regime] * np.log(3 * r**2) + hardness
                mse = np.exp(log + rng.normal(0, training) + rng.normal(0, 0.6, images))
                about = {"regime": regime, "seed": seed, "resolution": r, "dimension": 3 * r**2}
                parts.append(pd.DataFrame({"file": np.arange(images), "mse": mse} | about))
    rows = pd.concat(parts, ignore_index=True)
    label = rows["file"] % 2
    return rows.assign(model="m", label=label, prediction=label, target=np.nan, distance=rows["mse"], steps=1)


def true_mse90(regime, resolution):
    return np.exp(LEVELS[regime] + stats.norm.ppf(0.9)) * (3 * resolution**2) ** EXPONENTS[regime]


def holds(row, name, truth):
    return row[f"{name}_low"] <= truth <= row[f"{name}_high"]


def coverage(rng, trials, **options):
    found = []
    for _ in range(trials):
        rows = simulated(rng, **options)
        rungs, slopes = regime_tables(rows)
        one = quantile_over_seeds(rows.query("regime == 'standard' and resolution == 8"), "mse", 0.9)
        found.append(
            [
                one.low <= true_mse90("standard", 8) <= one.high,
                holds(scaling_table(rows).iloc[0], "exponent", -0.8),
                holds(rungs.iloc[0], "ratio", true_mse90("adversarial", 8) / true_mse90("standard", 8)),
                holds(slopes.iloc[0], "exponent_change", 0.5),
            ]
        )
    return np.mean(found, 0)


def test_intervals_cover_the_truth_only_with_seeds_where_training_is_noisy():
    rng = np.random.default_rng(0)
    assert coverage(rng, 20, seeds=3, training=1.0).min() >= 0.85
    assert coverage(rng, 15, seeds=1, training=1.0).max() <= 0.7


def test_with_no_noise_from_images_the_interval_is_students():
    rows = simulated(np.random.default_rng(1), resolutions=[8], regimes=["standard"])
    levels = np.array([1e-5, 2e-5, 7e-5])
    (row,) = curves.network_table(rows.assign(mse=levels[rows["seed"]])).to_dict("records")
    expected = np.exp(stats.ttest_1samp(np.log(levels), 0).confidence_interval())
    assert [row["mse90_low"], row["mse90_high"]] == pytest.approx(expected)
    assert row["mse90"] == pytest.approx(stats.gmean(levels))
    assert (row["seeds"], row["images"], row["attacked"]) == (3, 60, 60)


def test_copies_of_one_seed_are_no_more_evidence_than_one():
    one = simulated(np.random.default_rng(2), seeds=1)
    one = pd.concat([one, one.assign(target=1 - one["label"], mse=one["mse"] * 2)], ignore_index=True)
    copies = pd.concat([one.assign(seed=seed) for seed in range(3)], ignore_index=True)
    for table in (curves.network_table, scaling_table, overhead_table, lambda rows: regime_tables(rows)[0]):
        a, b = (table(rows).drop(columns="seeds", errors="ignore") for rows in (one, copies))
        pd.testing.assert_frame_equal(a, b, atol=0, rtol=1e-6)
    rows = copies.query("regime == 'standard' and resolution == 8 and target.isna()")
    share = share_over_seeds(rows, rows["file"] < 15)
    assert [share.low, share.high] == pytest.approx(stats.binomtest(15, 60).proportion_ci())


def test_one_seed_at_chance_or_unfooled_does_not_make_its_network_the_most_robust():
    rows = simulated(np.random.default_rng(3), resolutions=[8], training=0.1)
    assert curves.most_robust(rows) == {8: ("m", "adversarial")}
    odd = (rows["regime"] == "adversarial") & (rows["seed"] == 2)
    for column, value in (("prediction", 0), ("mse", np.inf)):
        assert curves.most_robust(rows.assign(**{column: rows[column].mask(odd, value)})) == {
            8: ("m", "standard")
        }


def test_runs_are_paired_by_seed_or_else_crossed():
    rows = simulated(np.random.default_rng(4), resolutions=[8], regimes=["standard"])
    rows["photo"] = rows["file"]
    same = paired_results(paired_rows(rows, rows.assign(mse=rows["mse"] * 2)), "mse")
    assert same["photos"] == 60 and [same["ratio_low"], same["typical_high"]] == pytest.approx([2, 2])
    single, levels = rows.query("seed == 0").drop(columns="seed"), np.array([1.0, 2.0, 5.0])
    scaled = pd.concat(single.assign(seed=seed, mse=single["mse"] * k) for seed, k in enumerate(levels))
    crossed = paired_results(paired_rows(single, scaled), "mse")
    expected = np.exp(stats.ttest_1samp(np.log(levels), 0).confidence_interval())
    assert crossed["pairs"] == 60 and [crossed["ratio_low"], crossed["ratio_high"]] == pytest.approx(expected)


@pytest.fixture
def jobs_run(monkeypatch):
    names, run = [], Job.run
    monkeypatch.setattr(Job, "run", lambda job: names.append(job.name) or run(job))
    return names


@pytest.mark.usefixtures("unchallenged")
def test_a_seed_a_rung_or_a_backbone_computes_only_what_is_new(photos, tmp_path, jobs_run, monkeypatch):
    def added(**options):
        jobs_run.clear()
        return advdim.run_study(photos, out=tmp_path, **SMALL | options), list(jobs_run)

    alone, first = added(regimes="standard,jpeg")
    assert len(first) == 6 and "do not include training noise" in alone.report.read_text()
    options = {"regimes": "standard,jpeg", "seeds": 2}
    both, names = added(**options)
    assert len(names) == 6 and all("seed 1" in name for name in names)
    assert "do not include training noise" not in both.report.read_text()
    earlier, later = (rows.reset_index(drop=True) for _, rows in both.samples.groupby("seed"))
    pd.testing.assert_frame_equal(earlier, alone.samples, check_exact=True)
    assert later["file"].equals(earlier["file"]) and not later["mse"].equals(earlier["mse"])
    assert len(list(tmp_path.glob("networks/*"))) == 4

    monkeypatch.setattr("advdim.workflows.study.command.write_report", lambda run: run)
    _, names = added(**options, resolutions=[8, 16])
    assert len(names) == 12 and all(" 8 px" in name for name in names)
    monkeypatch.setitem(advdim.models.backbones.BACKBONES, "other", "tiny_backbone")
    _, names = added(**options, backbones="other,tiny_backbone")
    assert len(names) == 12 and all("other" in name for name in names)


@pytest.mark.usefixtures("unchallenged")
def test_every_part_of_a_study_keeps_its_seeds_apart(photos, tmp_path):
    options = {"seeds": 2, "seed": 5, "resolutions": [8, 16], "epochs": 12, "limit": 3}
    options |= {"targets": "all", "explain": True, "save_examples": True}
    run = advdim.run_study(photos, out=tmp_path / "study", **SMALL | options)
    rows, controls = run.samples, run.tables["controls"]
    assert run.ok and rows.groupby("seed").size().to_dict() == {5: 18, 6: 18}
    assert rows["example"].dropna().is_unique and (rows["example"].notna() == (rows["mse"] > 0)).all()
    assert controls.groupby("regime")["seed"].nunique().drop("linear").eq(2).all()
    assert {row["control"]: row["exponent"] for row in run.summary["controls"]}["null"] == pytest.approx(
        0, abs=0.05
    )
    network = run.summary["networks"][-1]
    again = advdim.measure(
        run.folder / network["checkpoint"], photos, out=tmp_path / "again", effort="quick", limit=3, seed=5
    ).samples.set_index("file")
    own = rows.query("seed == 6 and resolution == 16 and target.isna()")
    assert network["seed"] == 6 and again["mse"][own["file"]].tolist() == pytest.approx(own["mse"], rel=0.1)
    with pytest.raises(InputError, match="several networks"):
        advdim.measure(run.folder / network["checkpoint"], photos, out=tmp_path / "no", baseline=run.folder)


def test_a_network_that_lost_a_seed_is_left_out_whole(photos, tmp_path, monkeypatch):
    run = Job.run
    monkeypatch.setattr(Job, "run", lambda job: 1 / 0 if "16 px, seed 1" in job.name else run(job))
    study = advdim.run_study(photos, out=tmp_path, **SMALL | {"seeds": 2, "resolutions": [8, 16]})
    assert not study.ok and set(study.samples["resolution"]) == {8} and set(study.samples["seed"]) == {0, 1}


@pytest.mark.parametrize("case", ["average", "worst"])
def test_the_targets_curve_of_several_seeds_crosses_where_its_legend_says(case):
    """Each seed has another hard target, which pooling the seeds would hide."""
    rng, network = np.random.default_rng(0), {"model": "m", "regime": "standard", "resolution": 8}
    rows = pd.DataFrame(
        network
        | {"seed": seed, "file": str(photo), "label": 0, "prediction": 0, "target": target}
        | {"mse": 1e-5 * rng.lognormal() * (30 if target == seed + 1 else 1) * 4**seed}
        for seed in (0, 1)
        for photo in range(40)
        for target in (None, 1, 2)
    ).astype({"target": "Int64"})
    budgets, table = np.geomspace(1e-7, 1, 2000), targeted.overhead_table(rows).set_index("case")
    crossing = budgets[np.argmax(targeted.case_curve(rows, budgets, case) >= 0.9)]
    assert crossing == pytest.approx(table["t"][case], rel=0.02)
