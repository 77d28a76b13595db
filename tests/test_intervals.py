"""How often each kind of 95% interval holds the truth, on small samples too. Each simulation is seeded."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from advdim.analysis.bootstrap import LEAST_IMAGES, Resampling, estimate
from advdim.analysis.comparison import paired_results
from advdim.analysis.seeds import share_over_seeds
from advdim.bounds.budget import paired_change, share_of
from advdim.bounds.quantile import quantile

TRIALS = 400
EXACT, APPROXIMATE = (
    0.925,
    0.9,
)  # the least coverage: 95% less the simulation's noise, and less an approximation's


def coverage(true, trial, trials=TRIALS):
    rng = np.random.default_rng(0)
    return np.mean([(found := trial(rng)).low <= true <= found.high for _ in range(trials)])


@pytest.mark.parametrize("count", [2, 10, 60])
@pytest.mark.parametrize("share", [0.03, 0.5, 0.9])
def test_a_share(count, share):
    assert coverage(share, lambda rng: share_of(rng.binomial(count, share), count)) >= EXACT


@pytest.mark.parametrize("count", [2, 10, 60])
def test_a_mean_of_a_random_models_chances(count):
    def trial(rng):
        return share_of(rng.binomial(16, rng.beta(0.35, 0.15, count)).sum() / 16, count)

    assert coverage(0.7, trial) >= EXACT


@pytest.mark.parametrize("count", [3, 20, 100])
@pytest.mark.parametrize("rate", [0.5, 0.9])
def test_a_quantile(count, rate):
    assert coverage(np.exp(norm.ppf(rate)), lambda rng: quantile(rng.lognormal(size=count), rate)) >= EXACT


@pytest.mark.parametrize("count", [5, 24, 100])
@pytest.mark.parametrize(("lost", "won"), [(0.05, 0), (0.12, 0.02), (0.2, 0.2), (0.6, 0.1)])
def test_a_paired_change(count, lost, won):
    def trial(rng):
        change = rng.choice([-1, 0, 1], count, p=[lost, 1 - lost - won, won])
        return paired_change(change <= 0, change >= 0)

    assert coverage(won - lost, trial) >= APPROXIMATE


def test_photos_that_all_agree_leave_doubt_about_the_change():
    """Agresti and Min add half a photo to each cell, which leaves 1.96 / (24 + 2) on each side."""
    sides = {f"{name}_{side}": 1.0 for name in ("right", "mse") for side in ("first", "second")}
    found = paired_results(pd.DataFrame({"file": range(24)} | sides), "mse")
    ends = found["accuracy_change_low"], found["accuracy_change"], found["accuracy_change_high"]
    assert ends == pytest.approx((-1.96 / 26, 0, 1.96 / 26), abs=1e-4)


@pytest.mark.parametrize("count", [LEAST_IMAGES, 60])
def test_the_bootstrap_of_a_typical_ratio_and_of_a_ratio_of_quantiles(count):
    rows = pd.DataFrame({"file": range(count)})
    resampling = Resampling(rows["file"])

    def ratio(rng):
        first = rng.lognormal(size=count)
        second = 2 * first * rng.lognormal(0, 0.3, count)
        a, b = (resampling.quantile(rows.assign(mse=mse), 0.9) for mse in (first, second))
        return estimate(b / a)

    true = 2 * np.exp(norm.ppf(0.9) * (np.hypot(1, 0.3) - 1))
    assert coverage(true, ratio, 150) >= APPROXIMATE
    assert (
        coverage(0, lambda rng: estimate(resampling.mean(rows, rng.normal(size=count))), 150) >= APPROXIMATE
    )


def test_a_share_over_three_seeds():
    rows = pd.DataFrame({"seed": np.repeat([0, 1, 2], 20)})

    def trial(rng):
        return share_over_seeds(rows, (rng.normal(size=20) + rng.normal(0, 0.5, (3, 1)) > 0).ravel())

    assert coverage(0.5, trial, 100) >= EXACT
