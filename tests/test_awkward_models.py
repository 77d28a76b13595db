from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from truth import assert_near, convnet, linear, on_grid, optimum

import advdim
from advdim.attacks.attacker import Attacker


@pytest.mark.parametrize(
    "ending",
    [
        lambda z: z.softmax(1),
        lambda z: (300 * z).softmax(1),
        lambda z: z.log_softmax(1),
        lambda z: z.exp() / z.exp().sum(1, keepdim=True),
        lambda z: (z, None),
        lambda z: {"features": z[:, :1], "logits": z},
        lambda z: SimpleNamespace(logits=z),
        lambda z: z.squeeze(),
    ],
)
def test_the_form_of_the_output_does_not_change_the_distances(ending):
    model, images = linear(), torch.rand(6, 3, 4, 4)
    assert_near(advdim.attack(lambda x: ending(model(x)), images).distance, optimum(model, images), 0.005)


@pytest.mark.parametrize(
    "ending",
    [
        lambda z: z,
        lambda z: z[:, 0],
        torch.sigmoid,
        lambda z: 1 / (1 + (-z).exp()),
        lambda z: (50 * z[:, 0]).sigmoid(),
    ],
)
def test_one_logit(ending):
    model, images = linear(classes=1), 0.4 + 0.2 * torch.rand(6, 3, 4, 4)
    exact = (model(images)[:, 0].abs() / model[1].weight.norm()).detach()
    result = advdim.attack(lambda x: ending(model(x)), images, (model(images)[:, 0] > 0).long())
    assert_near(result.distance, exact, 0.005)


def test_the_least_likely_of_1000_classes_can_be_reached():
    model, images = linear((3, 16, 16), 1000), torch.rand(3, 3, 16, 16)
    target = model(images).argmin(1)
    assert model(advdim.attack(model, images, target=target).adversarial).argmax(1).equal(target)


def test_half_precision_weights():
    model, images = linear().half(), torch.rand(4, 3, 4, 4)
    assert_near(advdim.attack(model, images).distance, optimum(model, images), 0.005)
    assert model[1].weight.dtype == torch.float16


def test_a_constant_model_is_never_fooled():
    result = advdim.attack(lambda x: torch.tensor([2.0, 1.0]).expand(len(x), 2), torch.rand(2, 1, 4, 4))
    assert result.distance.isinf().all() and result.mse.isinf().all() and not result.adversarial.isnan().any()
    assert str(result.mse_at(0.9)) == "not reached"


def through_numpy(x):
    return torch.from_numpy(np.round(x.numpy() * 255) / 255)


@pytest.mark.parametrize(
    ("front", "finding"),
    [
        (lambda x: (x * 255).round() / 255, "rounding"),
        (lambda x: (x * 255 + 0.5).to(torch.uint8) / 255, "rounding"),
        (through_numpy, "rounding"),
        (lambda x: x.detach(), "bypassed"),
        (lambda x: (x * x).round(decimals=4).sqrt(), "blocked"),
    ],
)
def test_a_layer_with_no_gradient_is_not_robustness(front, finding):
    net, images = convnet(), on_grid(8, 3, 12, 12)

    def model(x):
        return net(front(x))

    result = advdim.attack(model, images)
    assert finding in result.findings and (model(result.adversarial).argmax(1) != result.prediction).all()
    reference = advdim.attack(net, images, quantize=finding == "rounding")
    assert (result.distance / reference.distance).log().mean() < 0.05


def test_bit_depth_reduction_matches_the_exact_knapsack():
    """With one bit a value flips at 0.5, so the optimum is a choice among the 4096 sets of flips."""
    net, images = linear((3, 2, 2), classes=2), torch.rand(8, 3, 2, 2)
    result = advdim.attack(lambda x: net(x.round()), images)
    flips = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 12)
    for image, own, found in zip(images.flatten(1), result.prediction, result.distance, strict=True):
        fools = net((image.round() - flips).abs()).argmax(1) != own
        assert found <= 1.25 * (flips[fools] @ (image - 0.5) ** 2).min().sqrt() + 0.003


def test_a_random_model_is_fooled_in_most_draws():
    net, images = linear(classes=2, spread=3), 0.4 + 0.2 * torch.rand(16, 3, 4, 4)

    def model(x):
        return net(x + 0.05 * torch.randn_like(x))

    result = advdim.attack(model, images)
    shares = (
        torch.stack([model(result.adversarial).argmax(1) != result.prediction for _ in range(2000)])
        .float()
        .mean(0)
    )
    assert "random" in result.findings and (shares > 0.5).all()
    assert result.findings.get("poor_fit", 0) <= 2  # an unlucky verification is no failed search
    assert (result.distance < optimum(net, images) + 0.05).all()


def test_a_saturated_network_is_still_fooled(unchallenged):
    net = linear((1, 4, 4), classes=2)
    images = torch.rand(6, 1, 4, 4).round()

    def model(x):
        return net((20 * x - 9.5).clamp(0, 1))  # flat around every clean pixel

    result = advdim.attack(model, images)
    gains = (net[1].weight.diff(dim=0) * (2 * images.flatten(1) - 1) * model(images).diff().sign()).detach()
    # Flipping every pixel that helps, each by the 0.525 that it takes, would surely do.
    assert result.success.all() and (result.distance < 0.525 * (gains > 0).sum(1).sqrt()).all()


def test_two_linear_classes_do_not_make_a_linear_model():
    straight, bent, images = linear((3, 12, 12), classes=2), convnet(), torch.rand(2, 3, 12, 12)
    assert Attacker(straight, images, attacks=1).diagnosis.affine
    assert not Attacker(lambda x: torch.cat([straight(x), bent(x)], 1), images, attacks=1).diagnosis.affine


def test_two_constant_classes_do_not_hide_the_gradient():
    net, images = linear(), torch.rand(4, 3, 4, 4)
    result = advdim.attack(lambda x: torch.cat([x.new_full((len(x), 2), -1e3), net(x)], 1), images)
    assert result.findings == {}
    assert_near(result.distance, optimum(net, images), 0.01)


def test_scores_that_depend_on_the_batch_are_attacked_one_at_a_time():
    model = convnet()
    model[1] = nn.BatchNorm2d(8, track_running_stats=False)
    result = advdim.attack(model, torch.rand(3, 3, 12, 12))
    alone = torch.cat([model.eval()(image[None]) for image in result.adversarial])
    assert "batch" in result.findings and (alone.argmax(1) != result.prediction).all()


def test_huge_logits_on_noise_do_not_inflate_the_margin():
    net, images = linear(), 0.45 + 0.1 * torch.rand(4, 3, 4, 4)

    def model(x):
        # Rounding that differs by batch size, in proportion to logits that explode away from the photos.
        gain = 1 + 1e8 * (x.flatten(1).std(1, keepdim=True) > 0.22)
        return net(x) * gain * (1 + 2e-7 * (len(x) > 1))

    assert_near(advdim.attack(model, images).distance, optimum(net, images), 0.05)


def test_an_ordinary_model_triggers_nothing():
    images = torch.rand(32, 3, 12, 12)
    assert advdim.attack(convnet(), images).findings == {}
    assert not Attacker(convnet(), images, attacks=1).diagnosis.affine


@pytest.mark.parametrize("shift", [8, 14, 20])
def test_sigmoids_that_saturate_are_judged_on_their_own_output(shift):
    net, images = convnet(), torch.rand(16, 3, 12, 12)

    def model(x):
        return torch.sigmoid(net(x) + shift)

    result = advdim.attack(model, images, effort="quick")
    assert result.prediction.equal(model(images).argmax(1)) and result.success.all()
    assert (model(result.adversarial).argmax(1) != result.prediction).all()


@pytest.mark.parametrize("mask", [-1e4, -1e6, -1e9, -torch.inf])
@pytest.mark.parametrize("build", [lambda: linear((3, 12, 12), 4), convnet])
def test_a_masked_class_changes_nothing(build, mask):
    net, images = build(), torch.rand(6, 3, 12, 12)
    result = advdim.attack(lambda x: net(x) + torch.tensor([0, 0, 0, mask]), images)
    assert result.findings == {}
    torch.testing.assert_close(
        result.distance, advdim.attack(lambda x: net(x)[:, :3], images).distance, rtol=0.01, atol=0
    )


@pytest.mark.parametrize("broken", [[0], [1, 4]])
def test_nan_on_clean_images_is_an_error_that_names_them(broken):
    net, images = linear(), 0.5 * torch.rand(6, 3, 4, 4)
    images[broken, 0, 0, 0] = 1
    with pytest.raises(advdim.InputError, match=f"NaN .* clean images: {', '.join(map(str, broken))}\\."):
        advdim.attack(lambda x: net(x) * (0.9 - x[:, 0, 0, :1]).sqrt(), images)


def test_nan_on_photos_names_the_files(few_photos, tmp_path):
    def model(x):
        means = x.mean((2, 3))
        return means.flip(1) * (means[:, 1:2] + 0.03 - means[:, :1]).sqrt()

    with pytest.raises(advdim.InputError, match=r"NaN .*red/\d\.png"):
        advdim.measure(model, few_photos, out=tmp_path / "run", resolutions=8, allow_chance=True)


@pytest.mark.parametrize(
    "front",
    [
        lambda x: (x > 0.5).float(),
        lambda x: 1 - (2 * x <= 1).float(),
        lambda x: torch.where(x >= 0.5, 1.0, 0.0),
    ],
)
def test_a_threshold_is_attacked_as_the_same_model_written_with_round(front, unchallenged):
    net, images = convnet(), torch.rand(12, 3, 12, 12)
    result, rounded = (advdim.attack(lambda x, f=f: net(f(x)), images) for f in (front, torch.round))
    assert "rounding" in result.findings
    assert abs((result.distance / rounded.distance).log().mean()) < 0.05


def test_a_model_may_use_cudnn_flags():
    net, images = linear(), torch.rand(3, 3, 4, 4)

    def model(x):
        with torch.backends.cudnn.flags(enabled=False):
            return net(x)

    assert_near(advdim.attack(model, images).distance, optimum(net, images), 0.005)


def test_a_model_that_gives_nan_away_from_the_images_ends_and_is_not_fooled_by_it():
    net, images = convnet(), 0.4 + 0.2 * torch.rand(4, 3, 12, 12)

    def model(x):
        return net(x) + 0 * (0.08 - x.flatten(1).std(1, keepdim=True)).sqrt()

    result = advdim.attack(model, images)
    scores = model(result.adversarial)
    assert scores.isfinite().all() and (scores.argmax(1) != result.prediction).equal(result.success)
