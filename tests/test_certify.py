import re

import numpy as np
import pytest
import torch
import truth
from scipy.stats import beta, norm
from torch import nn

import advdim

SIGMA = 0.25


def two_classes(distances):
    """A linear model, and images at these signed distances from its boundary, which smoothing keeps."""
    model, images = truth.linear((3, 8, 8), classes=2), 0.3 + 0.4 * torch.rand(len(distances), 3, 8, 8)
    normal = (model[1].weight[1] - model[1].weight[0]).detach()
    now = model(images).detach().diff()[:, 0] / normal.norm()
    return model, images + (distances - now).view(-1, 1, 1, 1) * (normal / normal.norm()).view(3, 8, 8)


def test_the_exact_radius_lies_between_the_certificate_and_the_attack():
    exact = torch.linspace(0.05, 0.55, 12)
    model, images = two_classes(exact * torch.tensor([1, -1]).repeat(6))
    found = advdim.certify(model, images, sigma=SIGMA, draws=10_000, attack=True)
    hits = 10_000 * norm.cdf(exact / SIGMA)
    typical = SIGMA * norm.ppf(beta.ppf(0.001, hits, 10_001 - hits))
    assert found.prediction.tolist() == [1, 0] * 6
    assert (found.radius <= exact).all() and found.radius.numpy() == pytest.approx(typical, abs=0.025)
    assert (found.distance > exact).all() and (found.distance < 1.1 * exact + 0.3 * SIGMA).all()
    assert "not for the model itself" in repr(found) and len(found.plot().axes[0].lines) >= 2


@pytest.mark.parametrize("eps", [None, 0.2])
def test_certificates_are_wrong_no_more_often_than_alpha(eps):
    """Every look at the count is a chance to stop on a lucky one."""
    model, images = two_classes(torch.full((300,), 0.2))
    found = advdim.certify(model, images, sigma=SIGMA, draws=1100, alpha=0.2, eps=eps)
    assert 0.02 < (found.radius > 0.2).float().mean() < 0.26


def test_it_stops_early_only_where_the_answer_is_plain():
    model, images = two_classes(torch.tensor([0.0, 0.05, 0.27, 1.0]))
    found = advdim.certify(model, images, sigma=SIGMA, draws=20_000, eps=0.25)
    assert found.abstained[0] and found.radius[0] == 0 and (found.radius >= 0.25).tolist() == [0, 0, 1, 1]
    assert found.draws[[0, 1, 3]].max() < 500 and found.draws[2] > 1000
    undecided = advdim.certify(truth.linear(classes=20), torch.full((1, 3, 4, 4), 0.5), draws=20_000)
    assert undecided.abstained.all() and undecided.draws < 500


def test_a_wrong_answer_is_no_certified_accuracy():
    model, images = two_classes(torch.tensor([0.5, 0.5, 0.1, 0.0]))
    found = advdim.certify(model, images, [1, 0, 1, 1], draws=2000, attack=True)
    assert (found.accuracy().value, found.accuracy(0.3).value) == (0.5, 0.25)
    assert found.distance[1] == 0 and 0 < found.distance[3] < SIGMA
    assert found.to_frame()["correct"].tolist() == [True, False, True, False]


def test_a_model_that_draws_once_for_a_batch_gets_independent_draws():
    def coin(x):
        return torch.rand(2).expand(len(x), 2) + 0 * x.sum((1, 2, 3))[:, None]

    found = advdim.certify(coin, torch.rand(6, 1, 4, 4), draws=200)
    assert found.abstained.all()


def test_scores_of_nan_under_noise_are_no_votes():
    model, images = two_classes(torch.tensor([-0.5]))
    assert advdim.certify(lambda x: model(x.sqrt().square()), images, draws=500).abstained.all()


class Forked(nn.Module):
    """Its convolution feeds a BatchNorm and a gate that only strong noise opens, so no probe shows it."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1)
        nn.init.ones_(self.conv.weight)
        nn.init.constant_(self.norm.weight, 0.1)

    def forward(self, x):
        features = self.conv(x)
        gate = (features.amax((1, 2, 3)) - 1.05).relu()
        return torch.stack([self.norm(features).mean((1, 2, 3)).tanh(), 100 * gate], 1)


def test_the_votes_are_the_models_own():
    model, images = Forked().eval(), torch.full((1, 1, 8, 8), 0.9)
    assert (model(images + SIGMA * torch.randn(500, 1, 8, 8)).argmax(1) == 1).all()
    assert advdim.certify(model, images, sigma=SIGMA, draws=500).prediction.tolist() == [1]


def brightness(x):
    """An image of 8 px and 0.9 lies 3.2 from its boundary, which no noise of `SIGMA` crosses."""
    return torch.stack([1 - x.mean((1, 2, 3)), x.mean((1, 2, 3))], 1)


def test_only_what_was_tried_is_printed():
    model, images = brightness, torch.full((1, 1, 8, 8), 0.9)
    found = advdim.certify(model, images, sigma=SIGMA, eps=0.25)
    assert re.findall(r"Certified at l2 (\S+): (\S+)", repr(found)) == [("0.25", "100.0%")]
    with pytest.raises(advdim.InputError, match="were tried"):
        found.accuracy(0.5)


def test_the_ceiling_of_the_draws_is_named():
    model, images = brightness, torch.full((1, 1, 8, 8), 0.9)
    found, top = advdim.certify(model, images, sigma=SIGMA, draws=200), SIGMA * norm.ppf(0.001 ** (1 / 200))
    assert found.ceiling == pytest.approx(top) and found.radius.numpy() == pytest.approx(top)
    assert f"no radius above {top:.3g}" in repr(found) and "at l2 0.5" not in repr(found)
    (axes,) = found.plot().axes
    assert np.nanmin(axes.lines[0].get_ydata()) == 1 and "ceiling" in axes.texts[0].get_text()


@pytest.mark.parametrize(
    "bad", [{"sigma": 0}, {"sigma": np.nan}, {"draws": 5}, {"draws": 1e12}, {"alpha": 0.999}]
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(advdim.InputError, match=next(iter(bad))):
        advdim.certify(truth.linear(), torch.rand(1, 3, 4, 4), **bad)
