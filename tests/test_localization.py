import math

import numpy as np
import pytest
import scipy.stats
import torch
from PIL import Image, ImageFilter, ImageOps
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA

import advdim
from advdim.data import augmentation


def test_the_box_recovers_a_rotated_box():
    widths = torch.tensor([0.4, 0.2, 0.1, 0.05])
    points = 0.5 + ((torch.rand(200_000, 4) - 0.5) * widths) @ torch.linalg.qr(torch.randn(4, 4)).Q
    found = advdim.localize(points, method="pca-box")
    assert found.rate == pytest.approx(float(-widths.log().mean()), abs=0.01)
    assert found.coverage > 0.999 and found.contains(points).all() and found.noise_rate < 0


@pytest.mark.parametrize("kind", ["bytes", "grid", "steep"])
def test_the_box_equals_scikit_learns(kind):
    smooth = torch.nn.functional.interpolate(torch.rand(1500, 3, 2, 2), 8, mode="bilinear")
    images = (
        smooth + 1e-4 * torch.randn_like(smooth)
        if kind == "steep"
        else (smooth * 250 + 5 * torch.rand_like(smooth)).round() / 255
    )
    widths = np.ptp(PCA(svd_solver="full").fit_transform(images.flatten(1).double().numpy()), axis=0)
    given = (images * 255).round().byte() if kind == "bytes" else images
    assert advdim.localize(given, method="pca-box").rate == pytest.approx(-np.log(widths).mean(), abs=1e-3)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (lambda: torch.rand(48, 3, 4, 4), "at least 49"),
        (lambda: torch.rand(20, 3, 4, 4).repeat(10, 1, 1, 1), "only 19 of 48.*at least 49"),
        (lambda: torch.rand(500, 10) @ torch.rand(10, 48) / 10, "only 10 of 48"),
        (
            lambda: torch.randint(256, (500, 1, 4, 4), dtype=torch.uint8).expand(-1, 3, -1, -1),
            "only 16 of 48",
        ),
    ],
)
def test_deficient_rank_is_refused(images, message):
    with pytest.raises(advdim.InputError, match=message):
        advdim.localize(images(), method="pca-box")


def test_the_ellipsoid_recovers_a_gaussians_volume():
    n, deviation = 192, 0.05
    found = advdim.localize(0.5 + deviation * torch.randn(4000, 3, 8, 8))
    radius = deviation * math.sqrt(scipy.stats.chi2.ppf(0.95, n))
    assert found.rate == pytest.approx(
        -(n / 2 * math.log(math.pi * radius**2) - math.lgamma(n / 2 + 1)) / n, abs=0.01
    )


def test_the_ellipsoid_keeps_its_coverage_with_fewer_images_than_dimensions():
    def draw(count):
        return (128 + 20 * torch.randn(count, 3, 8, 8) * torch.rand(count, 1, 1, 1)).round().byte()

    fits = [advdim.localize(draw(78), coverage=0.9, seed=seed) for seed in range(150)]
    held = np.mean([float(fit.contains(draw(100)).float().mean()) for fit in fits])
    assert fits[0].coverage == pytest.approx(0.9) and held == pytest.approx(0.9, abs=0.015)
    with pytest.raises(advdim.InputError, match="at least 24"):
        advdim.localize(draw(10))


def test_filters_match_pillow():
    image = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    picture = Image.fromarray(image[0].permute(1, 2, 0).numpy())
    expected = {
        2: ImageOps.mirror(picture),
        6: picture.rotate(90),
        18: picture.filter(ImageFilter.MedianFilter(3)),
        36: ImageOps.equalize(picture),
        72: picture.filter(ImageFilter.BLUR),
        108: picture.filter(ImageFilter.SHARPEN),
    }
    for number, reference in expected.items():
        ours = augmentation.variant(image, number)[0].permute(1, 2, 0).numpy().astype(int)
        assert np.abs(ours - np.asarray(reference))[2:-2, 2:-2].max() <= 1
    assert (
        len({augmentation.variant(image, v).numpy().tobytes() for v in range(augmentation.VARIANTS)}) == 144
    )


def test_separation_matches_scipy():
    images, labels = torch.rand(40, 3, 5, 5), torch.arange(40) % 3
    images[1] = images[0]
    table = advdim.separation(images, labels)
    distances, alike = cdist(images.flatten(1), images.flatten(1)), (labels[:, None] == labels).numpy()
    np.fill_diagonal(distances, np.inf)
    other, same = np.where(alike, np.inf, distances).min(1), np.where(alike, distances, np.inf).min(1)
    np.testing.assert_allclose(table["distance"], other, rtol=1e-5)
    np.testing.assert_allclose(table["stable_radius"], np.maximum(other - same, 0) / 2, atol=1e-5)


def test_the_command_with_both_methods(command, photos, tmp_path):
    status, summary, _ = command("localize", photos, "--resolutions", "8", "--out", tmp_path / "a", "--json")
    rates = {row["label"]: row["rate"] for row in summary["results"]}
    assert status == 0 and min(rates[name] for name in ("red", "green", "blue")) > 2

    boxed = ("--method", "pca-box", "--samples", 500, "--whole-samples", 600, "--subsamples", 2)
    status, summary, _ = command(
        "localize", photos, "--resolutions", "6", "--out", tmp_path / "b", *boxed, "--json"
    )
    whole = summary["results"][-1]
    assert status == 0 and whole["samples_per_dimension"] == 600 / 108 and whole["spread"] > 0
    assert whole["noise_rate"] < 0 <= whole["coverage"] < 1


def test_a_box_that_cannot_fit_is_refused_at_once(command, photos, tmp_path):
    status, _, error = command(
        "localize", photos, "--method", "pca-box", "--resolutions", 400, "--out", tmp_path / "run"
    )
    assert status == 2 and "GiB" in error and not (tmp_path / "run").exists()
