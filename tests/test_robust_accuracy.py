import digits
import numpy as np
import pytest
import torch
import truth
from scipy.stats import binomtest, norm
from torch import nn

import advdim
from advdim.attacks.speedups import copies


def held_out(count):
    images, labels = digits.digits()
    return images[:count], labels[:count]


def assert_valid(score, model, images, labels):
    change = (score.adversarial - images).flatten(1)
    assert change.norm(digits.ORDERS[score.norm], dim=1).max() <= score.eps * (1 + 1e-5) + 1e-7
    assert score.adversarial.min() >= 0 and score.adversarial.max() <= 1
    assert (model(score.adversarial).argmax(1) == labels).equal(score.robust)
    assert not change[score.robust | (model(images).argmax(1) != labels)].any()
    assert score.value == pytest.approx(float(score.robust.double().mean()))


class Bent(nn.Module):
    """A linear model inside the box, but not by the diagnosis, so that it takes a deep network's path."""

    def __init__(self, linear):
        super().__init__()
        self.linear = linear

    def forward(self, x):
        logits = self.linear(x)
        return logits * (1 + 0.05 * x.square().mean((1, 2, 3)))[:, None]


@pytest.mark.parametrize("order", ["l2", "linf", "l1"])
@pytest.mark.parametrize("wrap", [lambda model: model, Bent])
def test_the_robust_images_are_those_beyond_the_exact_distance(order, wrap):
    model, images = truth.linear(), torch.rand(24, 3, 4, 4)
    exact = truth.optimum(model, images, norm=order)
    eps = float(exact.quantile(0.5))
    score = advdim.robust_accuracy(wrap(model), images, eps=eps, norm=order)
    assert not score.robust[exact < 0.995 * eps].any() and score.robust[exact > eps].all()
    assert_valid(score, model, images, model(images).argmax(1))


@pytest.mark.parametrize("blind", [0.0, 0.25])
@pytest.mark.parametrize("order", list(digits.ORDERS))
def test_no_more_images_are_left_than_by_a_long_independent_attack(order, blind):
    model, (images, _) = digits.network(blind), held_out(40)
    reference = digits.long_attack(model, images, None, order)
    eps = 1.002 * float(reference.quantile(0.5, interpolation="lower"))  # off the very edge of that image
    score = advdim.robust_accuracy(model, images, eps=eps, norm=order)
    assert score.robust.sum() <= (reference > eps).sum()
    assert_valid(score, model, images, model(images).argmax(1))


def test_misclassified_images_count_and_the_interval_is_exact():
    model, (images, labels) = digits.network(), held_out(50)
    labels = labels.clone()
    labels[:10] = (model(images[:10]).argmax(1) + 1) % 10
    score = advdim.robust_accuracy(model, images, labels, eps="20/255", norm="Linf")
    interval = binomtest(int(score.robust.sum()), 50).proportion_ci()
    assert 0 < score.value < score.clean.value <= 0.8 and not score.robust[:10].any()
    assert (score.low, score.high) == pytest.approx((interval.low, interval.high))
    assert_valid(score, model, images, labels)
    assert score.to_frame()["robust"].tolist() == score.robust.tolist() and f"{score.value:.1%}" in repr(
        score
    )
    assert f"{float(score):.1%}" in score._repr_html_()
    drawn = [point for line in score.plot().axes[0].lines for point in line.get_xydata().tolist()]
    assert [20, score.value] in drawn  # in levels of 255


def test_several_budgets_cost_about_as_much_as_one():
    model, (images, labels) = digits.network(), held_out(100)
    budgets = [0.2, 0.35, 0.5, 0.65, 0.8]
    scores = advdim.robust_accuracy(model, images, labels, eps=budgets, norm="l2")
    alone = [advdim.robust_accuracy(model, images, labels, eps=eps, norm="l2") for eps in budgets]
    for together, single in zip(scores.values(), alone, strict=True):
        assert abs(together.value - single.value) < 0.011
        assert_valid(together, model, images, labels)
    assert scores[0.2].value > scores[0.8].value + 0.3
    assert scores[0.2].steps.sum() < 2 * max(single.steps.sum() for single in alone)


def test_effort_goes_to_the_images_near_the_budget():
    model, (images, _) = digits.network(), held_out(100)
    ratio = advdim.attack(model, images).distance / 0.3
    steps = advdim.robust_accuracy(model, images, eps=0.3, norm="l2").steps
    assert steps[ratio < 0.8].median() <= 3 and steps[ratio > 2.5].median() < 20
    assert steps[(ratio > 1.01) & (ratio < 1.1)].min() > 200
    assert (
        advdim.robust_accuracy(model, images[:12], eps=0.01, norm="l2", effort="thorough").steps.min() > 500
    )


def test_a_budget_finer_than_half_precision_is_searched_in_float32(monkeypatch):
    model, (images, _) = digits.network(), held_out(60)
    found = advdim.attack(model, images, norm="linf")
    images = images.lerp(found.adversarial, 0.99)
    distances = advdim.attack(model, images, norm="linf").distance
    eps = float(distances.quantile(0.7))
    monkeypatch.setattr(copies, "half_precision", lambda *_: torch.bfloat16)
    score = advdim.robust_accuracy(model, images, eps=eps, norm="linf")
    assert not score.robust[distances < 0.99 * eps].any() and score.steps[~score.robust].max() < 50


def test_an_image_on_a_flat_spot_is_not_taken_for_a_robust_one():
    """One image has the largest margin and no gradient, and falls off a cliff that noise can find."""
    images = torch.full((60, 1, 2, 2), 0.5)
    images[:, 0, 0, 0], images[-1, 0, 1, 1] = torch.linspace(0.5, 0.9, 60), 0.1

    def model(x):
        special, cliff = (0.3 - x[:, 0, 1, 1]).clamp(0, 0.1) * 10, (x[:, 0, 0, 1] - 0.52).relu()
        margin = torch.lerp(x[:, 0, 0, 0], 2 - 200 * cliff, special)
        return torch.stack([margin, 0 * margin], 1)

    assert advdim.robust_accuracy(model, images, eps=0.05, norm="linf").robust.tolist() == [1] * 59 + [0]


class Rippled(nn.Module):
    """Ripples too small to change a prediction drown the gradient."""

    def forward(self, x):
        return x + 1e-3 * torch.sin(3e4 * x + 1e4 * x.roll(1, 3))


def through_numpy(model):
    weight, bias = (p.detach().numpy() for p in model[1].parameters())
    return lambda x: torch.from_numpy(np.einsum("nk,ck->nc", x.detach().flatten(1).numpy(), weight) + bias)


@pytest.mark.parametrize(
    "disguise",
    [
        lambda model: nn.Sequential(Rippled(), model),
        lambda model: lambda x: model((x * 255).round() / 255),
        lambda model: lambda x: (1000 * model(x)).softmax(1),
        through_numpy,
    ],
    ids=["ripples", "rounding", "saturated", "no gradient"],
)
def test_a_masked_gradient_does_not_pass_for_robustness(disguise):
    model, images = truth.linear(), truth.on_grid(12, 3, 4, 4)
    exact, labels = truth.optimum(model, images, norm="linf"), model(images).argmax(1)
    eps = float(exact.quantile(0.7))
    score = advdim.robust_accuracy(disguise(model), images, labels, eps=eps, norm="linf")
    assert not score.robust[exact + 1 / 255 < 0.9 * eps].any()
    assert_valid(score, disguise(model), images, labels)


def test_jumps_that_no_gradient_shows_are_searched_for():
    """Each pixel that passes a threshold takes a fixed amount off the margin, against the slope."""
    images = 0.3 + 0.2 * torch.rand(8, 1, 8, 8)

    def model(x):
        margin = 31 + 0.05 * x.sum((1, 2, 3)) - (x > 0.5).sum((1, 2, 3)) + 0.01 * x.square().sum((1, 2, 3))
        return torch.stack([margin + 0.5 * (x < 0.3).sum((1, 2, 3)), 0 * margin], 1)

    worst = images.where(images + 0.1 <= 0.5, images + 0.1)
    score = advdim.robust_accuracy(model, images, eps=0.1, norm="linf")
    assert not score.robust[model(worst).argmax(1) == 1].any() and score.value < 1
    assert "masked" in score.findings
    assert not advdim.robust_accuracy(digits.network(), *held_out(30), eps=0.1, norm="linf").findings


def test_a_randomized_defense_is_called_robust_where_most_draws_hold():
    model, images, sigma = truth.linear(classes=2), torch.rand(24, 3, 4, 4) / 2 + 0.25, 0.1
    exact, labels = truth.optimum(model, images), model(images).argmax(1)
    eps = float(exact.quantile(0.5))
    score = advdim.robust_accuracy(
        lambda x: model(x + sigma * torch.randn_like(x)), images, labels, eps=eps, norm="l2"
    )
    right = norm.cdf((exact - eps) / sigma)  # the share of draws, at the worst point
    assert not score.robust[right < 0.42].any() and score.robust[right > 0.62].all()
    assert "random" in score.findings


def test_any_source_of_images_gives_the_same_result_and_is_left_alone():
    model, (images, labels) = digits.network(), held_out(20)
    expected = advdim.robust_accuracy(model, images, labels, eps=0.5, norm="l2")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), 7)
    for source in ((loader,), ((images * 255).round().byte().numpy(), labels.tolist())):
        assert advdim.robust_accuracy(model, *source, eps=0.5, norm="l2").adversarial.equal(
            expected.adversarial
        )
    assert images.equal(held_out(20)[0]) and np.isnan(
        advdim.robust_accuracy(model, images[:0], eps=1, norm="l2").value
    )


@pytest.mark.parametrize(
    ("eps", "words"), [(8, "8/255"), (-0.1, "above 0"), (np.nan, "above 0"), ([], "eps")]
)
def test_a_bad_budget_is_refused(eps, words):
    with pytest.raises(advdim.InputError, match=words):
        advdim.robust_accuracy(digits.network(), *held_out(2), eps=eps, norm="linf")
