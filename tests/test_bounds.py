import subprocess
import sys

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from advdim import InputError, bounds

mp.mp.dps = 60
dimensions, budgets = st.integers(1, 10**9), st.floats(1e-9, 1)


@given(budgets, dimensions, st.floats(-1, 3))
def test_the_untargeted_bounds_against_high_precision(mse, n, rate):
    squared, density = n * mp.mpf(mse), mp.exp(n * mp.mpf(rate))
    published = mp.log(density * mp.exp(-mp.pi * squared) / (2 * mp.pi * mp.sqrt(squared)))
    exact = mp.log(density * mp.ncdf(-mp.sqrt(2 * mp.pi * squared)))
    close = {"rel": 1e-9, "abs": 1e-5}
    assert bounds.localized(mse, n, rate).log_miss == pytest.approx(float(published), **close)
    assert bounds.localized(mse, n, rate, form="exact").log_miss == pytest.approx(float(exact), **close)
    assert bounds.targeted(mse, n, n * rate).log_miss == pytest.approx(
        float(mp.log(density) - mp.pi * squared), **close
    )


@given(budgets, dimensions, st.floats(1e-12, 0.5))
def test_theorem_1_against_high_precision(mse, n, volume):
    for form, kappa in (("published", 2), ("tight", 1)):
        expected = mse * (1 + kappa * mp.sqrt(mp.log(1 / mp.mpf(volume)) / (mp.pi * n * mse))) ** 2
        assert bounds.targeted_mse(mse, n, volume, form=form) == pytest.approx(float(expected), rel=1e-10)
    detour = -mp.erfinv(2 * mp.mpf(volume) - 1) / mp.sqrt(mp.pi)
    assert bounds.targeted_mse(mse, n, volume, form="isoperimetric") == pytest.approx(
        float((mp.sqrt(n * mse) + detour) ** 2 / n), rel=1e-9
    )


@given(st.floats(0.6, 0.9999), dimensions, st.floats(0, 1e4), st.sampled_from(["published", "exact"]))
def test_inverses(probability, n, log_density, form):
    mse = bounds.shafahi_mse(probability, n, log_density, form=form)
    assert bounds.shafahi(mse, n, log_density, form=form).probability == pytest.approx(probability, rel=1e-7)
    untargeted = bounds.targeted_mse_for(probability, n, 1.0, log_density)
    assert bounds.targeted(untargeted, n, log_density).probability == pytest.approx(probability, rel=1e-7)


@pytest.mark.parametrize(
    ("resolution", "mse", "overheads"),
    [(64, 1e-4, [6.48, 3.14, 2.14]), (400, 1e-4, [1.56, 1.26, 1.15]), (400, 1e-6, [12.05, 5.00, 3.02])],
)
def test_known_overheads(resolution, mse, overheads):
    found = [
        bounds.targeted_mse(mse, 3 * resolution**2, 0.1, form=f) / mse
        for f in ("published", "tight", "isoperimetric")
    ]
    assert found == pytest.approx(overheads, abs=0.006)


@pytest.mark.parametrize("n", [1, 10, 200])
def test_the_bounds_hold_on_half_cubes(n):
    points, radii = np.random.default_rng(0).random((20_000, n)), np.array([0.05, 0.2, 0.4, 0.7])
    # Past the diagonal cut, the plain distance to the plane is the true one only where no face is in the way.
    moved = np.maximum(points.mean(1) - 0.5, 0)[:, None]
    for _ in range(30):
        moved = moved + np.maximum(np.maximum(points - moved, 0).mean(1, keepdims=True) - 0.5, 0)
    for distance in (np.maximum(points[:, 0] - 0.5, 0), np.linalg.norm(np.minimum(points, moved), axis=1)):
        beyond = (distance[:, None] > radii).mean(0)
        assert (beyond <= bounds.cube_concentration(radii, form="exact") + 0.01).all()
        assert (bounds.cube_concentration(radii, form="exact") <= bounds.cube_concentration(radii)).all()
        assert (1 - beyond >= bounds.cube_neighborhood(0.5, radii) - 0.01).all()
        for form in ("published", "exact"):  # the class fills its half, with density 2
            assert (
                1 - 2 * beyond >= bounds.shafahi(radii**2 / n, n, np.log(2), form=form).probability - 0.02
            ).all()
    reach = np.sqrt(n * bounds.targeted_mse(radii**2 / n, n, 0.1, form="isoperimetric"))
    assert ((points[:, :1] - 0.1 <= reach).mean(0) >= bounds.targeted(radii**2 / n, n).probability).all()


def test_vacuous_bounds_say_so_and_stay_finite():
    bound = bounds.localized([1e-4, 1e-4, 0], [3072, 27648, 1e9], [0.80, 2.91, 1])
    assert bound.log_miss[:2] == pytest.approx([2455, 80445], abs=1)
    assert bound.vacuous.all() and (bound.probability == 0).all() and str(bound).startswith("vacuous")
    assert bounds.targeted_mse(0, 1e9, log_min_volume=-2e9, form="tight") == pytest.approx(2 / np.pi)
    assert bounds.pal_mse(bounds.pal_rate(0.01)) == pytest.approx(0.01)
    with pytest.raises(InputError, match="mse must lie in"):
        bounds.shafahi(-1, 10)


def test_viability():
    k = [1, 10, 28, 100, 784]
    assert bounds.viable_alpha(k, 784, 0.05) == pytest.approx([0.0022, 0.071, 0.148, 0.318, 1], abs=6e-4)
    assert bounds.blog_alpha(k[:4], 784, 0.05) == pytest.approx([0, 0.016, 0.092, 0.260], abs=6e-4)
    alpha = bounds.viable_alpha(50, 10**9, 0.01)
    assert float(mp.gammainc(25, 0, 10**9 * alpha**2 / 2, regularized=True)) == pytest.approx(0.01, rel=1e-4)
    assert bounds.viable_delta(50, 10**9, alpha) == pytest.approx(0.01)


def test_the_compact_region_bound_matches_a_shifted_ball():
    assert bounds.compact_region_rate([0.5, 0.4, 0.2], [2, 10, 100], 1) == pytest.approx(
        [0.211, 0.447, 0.680], abs=1e-3
    )
    assert bounds.equal_volume_radius(2) == pytest.approx(np.pi**-0.5)


def test_fooling_bounds_bracket_the_truth_outside_a_ball():
    """F = (|x|^2 - 1) / 2 is convex, and its gradient x is 1-Lipschitz."""
    points = np.random.default_rng(0).normal(size=(5000, 6)) * [1, 1, 1, 0.2, 0.2, 0.2]
    points = points[np.linalg.norm(points, axis=1) > 1]
    slope, inside = np.linalg.norm(points, axis=1), np.linalg.norm(points[:, :3], axis=1)
    distance, alignment, radii = (slope**2 - 1) / 2 / slope, inside / slope, np.array([0.1, 0.4, 0.8, 2])
    true = ((inside - np.sqrt(np.maximum(1 - slope**2 + inside**2, 0)))[:, None] <= radii).mean(0)
    alpha = np.quantile(alignment, 0.05)
    lower = bounds.lipschitz_rate(radii, distance, slope, alpha, 0.05, 1.0)
    affine = bounds.almost_affine_rate(radii, distance, alpha, 0.05, theta=0.4, beta=1, rho=0, reach=0.4)
    assert lower[-1] > 0 and affine[-1] > 0 and (np.maximum(lower, affine) <= true).all()
    assert (true <= bounds.convex_rate(radii, distance, alignment.max())).all()


def test_bounds_and_help_start_without_torch():
    script = (
        "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); from advdim.cli "
        "import main; main()"
    )
    for arguments in (["bounds", "--rate", "0.8"], ["measure", "--help"]):
        out = subprocess.run(
            [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
        ).stdout
        assert out.endswith("False\n") and ("vacuous" in out or "Usage" in out)


def test_the_command_gives_the_published_bound(command):
    status, (result,), _ = command("bounds", "--resolution", 64, "--mse", 1e-4, "--json")
    squared = 3 * 64**2 * 1e-4
    expected = 1 - np.exp(-np.pi * squared) / (2 * np.pi * np.sqrt(squared))
    assert status == 0 and result["untargeted"]["published"]["probability"] == pytest.approx(expected)
    assert f"{expected:.6g}" in command("bounds", "--resolution", 64)[1]
