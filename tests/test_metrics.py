import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from truth import assert_near, linear, optimum

from advdim.analysis import curves, targeted
from advdim.analysis.linear import Linear
from advdim.analysis.scaling import scaling_table
from advdim.bounds.quantile import quantile


def table(records, resolution=8):
    rows = pd.DataFrame(records, columns=["file", "label", "prediction", "target", "mse"])
    about = {
        "model": "m",
        "regime": "standard",
        "resolution": resolution,
        "dimension": 3 * resolution**2,
        "steps": 1,
    }
    return rows.astype({"label": "Int64", "target": "Int64"}).assign(**about, distance=rows["mse"] ** 0.5)


@given(st.integers(1, 2000), st.sampled_from([0.07, 0.5, 0.9, 0.99]))
def test_the_interval_is_the_binomial_order_statistics(count, rate):
    found = quantile(np.arange(count, 0, -1), rate)
    low, high = scipy.stats.binom.ppf([0.025, 0.975], count, rate)
    assert found.value == -(-round(rate * 100) * count // 100)
    assert (found.low, found.high) == (low, high + 1 if high < count else math.inf)


def test_the_interval_covers_the_true_quantile():
    samples = np.random.default_rng(0).lognormal(0, 1.5, (1000, 100))
    true = scipy.stats.lognorm.ppf(0.9, 1.5)
    assert np.mean([(e := quantile(s, 0.9)).low <= true <= e.high for s in samples]) > 0.94


def test_failures_stay_in_the_denominator():
    assert quantile([*range(1, 93), *[math.inf] * 8], 0.9).value == 90
    assert str(quantile([*range(89), *[math.inf] * 11], 0.9)) == "not reached"


def test_accuracy_success_and_risks():
    rows = table(
        [("a", 0, 0, None, 1.0), ("b", 0, 0, None, 3.0), ("c", 1, 1, None, math.inf), ("d", 1, 0, None, 0.0)]
    )
    risks = curves.risk_table(rows.assign(mse_pc=[1, 3, math.inf, 5]), [2.0]).iloc[0]
    assert [risks[name] for name in ("asr", "aacc", "risk_ci", "risk_pc")] == pytest.approx(
        [1 / 3, 0.5, 0.5, 0.25]
    )
    network = curves.network_table(rows).iloc[0]
    assert (network["accuracy"], network["mse50"], network["mse90"]) == (0.75, 3, math.inf)


def test_the_exponent_is_paired_by_image():
    """Images differ a hundredfold and scale alike, so only pairing can give a narrow interval."""
    hardness = np.random.default_rng(0).lognormal(0, 2, 60)
    rows = pd.concat(
        table([(f"{i}", 0, 0, None, h * r**-1.4) for i, h in enumerate(hardness)], r) for r in (8, 16, 64)
    )
    fit = scaling_table(rows).iloc[0]
    assert [fit["exponent"], fit["exponent_low"], fit["exponent_high"]] == pytest.approx([-0.7] * 3)
    assert scaling_table(rows[rows["file"].isin(["0", "1", "2"])]).iloc[0]["exponent_high"] == math.inf


def test_a_failed_attack_is_not_the_most_robust():
    rows = pd.concat(
        table([("a", 0, 0, None, mse)]).assign(model=name)
        for name, mse in (("x", math.inf), ("y", 2), ("z", 1))
    )
    assert curves.most_robust(rows) == {8: ("y", "standard")}


def test_targeted_pools_risks_and_cases():
    toward_2 = [(f"a{i}", 0, 0, 2, float(i + 1)) for i in range(10)] + [
        ("b", 1, 2, 2, 0.0),
        ("c", 1, 0, 2, 50.0),
    ]
    toward_0 = [("b", 1, 2, 0, 4.0), ("c", 1, 0, 0, 0.0)]
    rows = table(toward_2 + toward_0 + [(f"a{i}", 0, 0, None, 0.5) for i in range(10)])
    by_target = targeted.target_table(rows, 5).set_index("target")
    assert by_target["pool"].to_dict() == {0: 1, 2: 11}
    assert by_target.loc[2, "asr"] == pytest.approx(5 / 11) and by_target.loc[2, "risk"] == pytest.approx(
        (0.5 + 0.5) / 2
    )
    pairs = targeted.pair_table(rows, 5).set_index(["source", "target"])
    assert pairs["mse90"].to_dict() == {(0, 2): 9, (1, 0): 4, (1, 2): 50}
    overhead = targeted.overhead_table(rows).set_index("case")
    # The mean curve is (1 + k/11) / 2, which reaches 90% at k = 9. The hardest target needs k = 10.
    assert overhead["t"].to_dict() == {"average": 9, "worst": 10} and overhead.loc["worst", "ratio"] == 20


def test_exact_linear_distances_match_scipy():
    model, images = linear(spread=12), (torch.rand(8, 3, 4, 4) * 1.5 - 0.25).clamp(0, 1)
    exact = Linear(model[1].weight.detach(), model[1].bias.detach())
    assert_near(torch.tensor([exact.distance(image) for image in images]), optimum(model, images), 1e-4)
