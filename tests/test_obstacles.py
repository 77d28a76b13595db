"""Obstacles around a model with a known answer. The strategy must get that answer, or say that it has not."""

from functools import partial

import pytest
import torch
from digits import digits, network, ratio
from hypothesis import given, settings
from hypothesis import strategies as st
from releases import blank_figures, unmet  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint
from truth import assert_near, convnet, linear, on_grid, optimum

import advdim
from advdim.bounds.quantile import quantile

SHAPE = (3, 4, 4)


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.flip(3) + 0.5 * gradient


def half_detached(model):
    half = (torch.arange(4) < 2).float()
    return lambda x: model(x * half + x.detach() * (1 - half))


def logit_ripple(model, height=0.005, dimension=48, classes=5):
    weight = torch.randn(dimension, classes)
    return lambda x: model(x) + height * torch.sin(300 * x.flatten(1) @ weight)


def noisy(model):
    return lambda x: (z := model(x)) + 1e-3 * torch.randn_like(z)


def stepped(model):
    """Scores in steps of 0.01, with no operation that rounds."""
    return lambda x: (z := model(x)) - z.remainder(0.01)


# None moves the boundary by more than a level or so.
OBSTACLES = {
    "half detached": half_detached,
    "wrong backward": lambda model: lambda x: model(WrongBackward.apply(x)),
    "detached": lambda model: lambda x: model(x.detach()),
    "NumPy": lambda model: lambda x: model(torch.from_numpy(x.detach().numpy().copy())),
    "clamp": lambda model: lambda x: model(x.clamp(0, 1)),
    "8 bits": lambda model: lambda x: model((x * 255).round() / 255),
    "input ripple": lambda model: lambda x: model(x + 1e-3 * torch.sin(1e4 * x)),
    "logit ripple": logit_ripple,
    "noise": noisy,
    "steps": stepped,
    "bent": lambda model: lambda x: model(x) * (1 + 3 * x.square().mean((1, 2, 3)))[:, None],
    "floor": lambda model: lambda x: (model(x) + 2).relu(),
    "checkpoint": lambda model: (
        lambda x: checkpoint(model, x, use_reentrant=True) if x.requires_grad else model(x)
    ),
}
ENDINGS = {"logits": lambda z: z, "saturated": lambda z: (100 * z).softmax(1), "hidden": lambda z: z.detach()}


def problem(norm):
    """Images that are well away from the boundary, and on which the best score is above the floor."""
    model, images = linear(SHAPE), on_grid(60, *SHAPE)
    best = model(images).topk(2).values
    images = images[(best[:, 0] - best[:, 1] > 1) & (best[:, 1] > -1)][:8]
    return model, images, model(images).argmax(1), optimum(model, images, norm=norm)


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=8)
@given(
    st.lists(st.sampled_from(list(OBSTACLES)), min_size=1, max_size=3, unique=True),
    st.sampled_from(list(ENDINGS)),
    st.sampled_from(["l2", "linf"]),
    st.booleans(),
    st.integers(0, 999),
)
def test_any_stack_of_obstacles_gives_the_known_answer_or_is_marked_loose(
    stack, ending, norm, at_budget, seed
):
    torch.manual_seed(seed)
    model, images, labels, exact = problem(norm)
    for name in stack:
        model = OBSTACLES[name](model)

    def wrapped(x):
        return ENDINGS[ending](model(x))

    level = 1 / 255 if norm == "linf" else 2 / 255
    if at_budget:
        eps = 1.1 * float(exact.median()) + level
        score = advdim.robust_accuracy(wrapped, images, labels, eps=eps, norm=norm)
        assert score.loose or not score.robust[exact <= exact.median()].any()
    else:
        result = advdim.attack(wrapped, images, labels, norm=norm)
        for rate in (0.5, 0.9):
            found = result.distance_at(rate)
            assert found.loose or found.value < 1.05 * quantile(exact, rate).value + level


@pytest.mark.parametrize("name", ["half detached", "detached", "clamp", "noise", "bent", "floor"])
def test_an_obstacle_that_can_be_overcome_leaves_nothing_loose(name):
    model, images, labels, exact = problem("l2")
    result = advdim.attack(OBSTACLES[name](model), images, labels)
    assert not result.loose
    assert ratio(result.distance, exact) == pytest.approx(1, abs=0.02)


def test_a_clamp_hides_no_black_or_white_pixel():
    model, images = linear(SHAPE), torch.rand(8, *SHAPE).round()
    result = advdim.attack(OBSTACLES["clamp"](model), images)
    assert_near(result.distance, optimum(model, images), 0.01)
    assert "poor_fit" not in result.findings and "audit" not in result.findings


@pytest.mark.parametrize(
    "obstacle", [half_detached, partial(logit_ripple, height=0.05), OBSTACLES["input ripple"]]
)
def test_noise_on_the_logits_switches_no_check_off(obstacle):
    model, images, labels, exact = problem("linf")
    options = {"eps": 1.1 * float(exact.max()), "norm": "linf"}
    hidden = obstacle(model)
    plain, random = (advdim.robust_accuracy(m, images, labels, **options) for m in (hidden, noisy(hidden)))
    assert plain.value == random.value == 0
    assert plain.findings and random.findings.keys() == plain.findings.keys() | {"random"}


@pytest.mark.parametrize(
    "ripple",
    [
        lambda net: logit_ripple(net, 0.05, 64, 10),
        lambda net: lambda x: net(x + 0.004 * torch.sin(3000 * x)),
    ],
    ids=["logits", "input"],
)
def test_ripples_cannot_pass_a_gate(ripple, tmp_path, unchallenged):
    images, labels = (part[:12] for part in digits())
    data = torch.utils.data.TensorDataset(images, labels)
    run = advdim.measure(ripple(network()), data, out=tmp_path / "run", fail_under=1e-9)
    assert run.samples["loose"].all() and unmet(run) == ["gradient"] and "(loose)" in run.summary["answer"]


@pytest.mark.parametrize("frequency", [785, 3900])
def test_a_rough_stretch_far_from_the_photo_is_no_masked_gradient(frequency):
    """Networks for ImageNet have them."""

    def model(x):
        shift = x.mean((1, 2, 3)) - 0.5
        margin = 10 + shift + 30 * (-shift - 0.03).relu() * torch.sin(frequency * shift)
        return torch.stack([margin, 0 * margin], 1)

    result = advdim.attack(model, torch.full((1, *SHAPE), 0.5), method=advdim.PGD(steps=1))
    assert "masked" not in result.findings


class WinnersTakeAll(nn.Module):
    def forward(self, values):
        flat = values.flatten(1)
        least = flat.topk(flat.shape[1] // 4).values[:, -1:]
        return (flat * (flat >= least)).view_as(values)


def test_every_entry_point_gives_one_diagnosis_and_one_figure():
    model, images = convnet(), torch.rand(8, 3, 12, 12)
    model[2] = model[4] = WinnersTakeAll()
    eps = advdim.attack(model, images, norm="linf", effort="quick").distance_at(0.5).value
    result = advdim.attack(model, images, norm="linf", eps=eps)
    score = advdim.robust_accuracy(model, images, eps=eps, norm="linf")
    assert "masked" in result.findings and "masked" in score.findings and result.loose and score.loose
    assert result.robust_accuracy(eps) == pytest.approx(score.value, abs=0.13)
    assert "(loose)" in str(result.mse_at(0.9)) and "(loose)" in repr(score)


def floored(x):
    mean = x.mean((1, 2, 3))
    return torch.stack([0.3 - mean, mean - 0.5], 1).relu()


@pytest.mark.parametrize("method", ["auto", "pgd", advdim.Square(300), advdim.HopSkipJump(300)], ids=str)
def test_a_tie_is_judged_as_argmax_judges_it(method):
    """Between means of 0.3 and 0.5 both scores are 0, and `argmax` says class 0."""
    images = torch.full((4, 1, 4, 4), 0.55)
    result = advdim.attack(floored, images, method=method)
    assert result.success.all() and floored(result.adversarial).argmax(1).eq(0).all()
    assert (result.distance < 4 * 0.05 * (1.02 if method == "auto" else 1.5)).all()


def test_a_tie_on_the_clean_image_is_judged_alike():
    images = torch.tensor([0.55, 0.45, 0.45]).view(3, 1, 1, 1).expand(3, 1, 4, 4)
    labels = torch.tensor([1, 0, 1])
    assert_near(
        advdim.attack(floored, images, labels, norm="linf").distance[:2], torch.full((2,), 0.05), 0.02
    )
    scores = advdim.robust_accuracy(floored, images, labels, eps=[0.04, 0.06], norm="linf")
    assert scores[0.04].robust.tolist() == [True, True, False] and scores[0.06].value == 0


def test_a_tie_by_accident_is_no_example():
    """It would not hold at another batch size."""

    def model(x):
        return torch.stack([0.5 + 0 * x[:, 0, 0, 0], x[:, 0, 0, 0]], 1)

    def to_the_boundary(model, x, labels):
        return x.clamp(max=0.5)

    result = advdim.attack(model, torch.full((1, 1, 1, 1), 0.75), method=to_the_boundary)
    assert result.success.all() and result.adversarial < 0.5 - 1e-6


@pytest.mark.parametrize(
    "ending",
    [lambda z: z, torch.sigmoid, lambda z: 1 / (1 + (-z).exp())],
    ids=["logits", "sigmoid", "by hand"],
)
@pytest.mark.parametrize(("norm", "dual"), [("l2", 2), ("linf", 1)])
def test_multi_hot_labels_ask_for_the_least_change_that_flips_any(ending, norm, dual):
    net, images = linear(SHAPE), 0.45 + 0.1 * torch.rand(12, *SHAPE)
    logits = net(images).detach()
    labels = (logits > 0).long()
    labels[0, 2] = 1 - labels[0, 2]
    exact = (logits.abs() / net[1].weight.detach().norm(dual, dim=1)).amin(1)

    result = advdim.attack(lambda x: ending(net(x)), images, labels, norm=norm)
    assert result.distance[0] == 0 and result.attacked.tolist() == [False] + [True] * 11
    torch.testing.assert_close(result.distance[1:], exact[1:], rtol=0.005, atol=1e-5)
    assert ((net(result.adversarial) > 0) != labels).any(1).all()
    assert result.prediction.equal((logits > 0).long()) and len(result.to_frame()) == 12
    eps = float(exact[1:].sort().values[5:7].mean())
    score = advdim.robust_accuracy(lambda x: ending(net(x)), images, labels, eps=eps, norm=norm)
    assert score.robust.equal((exact > eps) & result.attacked)


@pytest.mark.parametrize(
    ("model", "labels", "options", "message"),
    [
        (nn.Sequential(linear(), nn.Softmax(1)), torch.ones(2, 5), {}, "softmax chooses one class"),
        (linear(), torch.ones(2, 4), {}, "5 outputs"),
        (linear(), torch.ones(2, 5), {"target": 1}, "no target"),
        (linear(), torch.ones(2, 5), {"method": lambda model, x, y: x}, "class indices"),
    ],
)
def test_multi_hot_labels_that_cannot_be_meant_are_refused(model, labels, options, message):
    with pytest.raises(advdim.InputError, match=message):
        advdim.attack(model, torch.rand(2, *SHAPE), labels, **options)
