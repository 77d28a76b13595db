import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from truth import assert_near, convnet, linear, on_grid, optimum

import advdim


@pytest.mark.parametrize("binding", [False, True])
@pytest.mark.parametrize("targeted", [False, True])
def test_linear_models_reach_the_exact_optimum(binding, targeted):
    model = linear(classes=10, spread=9.0 * binding)
    images = (
        (torch.rand(12, 3, 4, 4) * 1.6 - 0.3).clamp(0, 1) if binding else 0.45 + 0.1 * torch.rand(12, 3, 4, 4)
    )
    target = model(images).argmin(1) if targeted else None
    result = advdim.attack(model, images, target=target)
    assert_near(result.distance, optimum(model, images, target), 0.005)
    touches = ((result.adversarial == 0) | (result.adversarial == 1)).any()
    assert touches == binding


@pytest.mark.parametrize("norm", ["linf", "l1"])
@pytest.mark.parametrize("targeted", [False, True])
def test_other_norms_reach_the_linear_program(norm, targeted):
    model, images = linear(), torch.rand(8, 3, 4, 4)
    target = model(images).argmin(1) if targeted else None
    result = advdim.attack(model, images, target=target, norm=norm)
    assert_near(result.distance, optimum(model, images, target, norm), 0.03 if targeted else 0.01)
    order = {"linf": math.inf, "l1": 1}[norm]
    torch.testing.assert_close(result.distance, (result.adversarial - images).flatten(1).norm(order, dim=1))


def test_l0_changes_the_fewest_values():
    model, images = linear(classes=2, spread=8), torch.rand(10, 3, 4, 4)
    logits, x = model(images).detach(), images.flatten(1)
    direction = model[1].weight.diff(dim=0).detach() * logits.diff().sign() * -1
    gains = torch.maximum(direction * (1 - x), -direction * x).sort(descending=True).values
    fewest = (gains.cumsum(1) <= logits.diff().abs()).sum(1) + 1
    assert advdim.attack(model, images, norm="l0").distance.tolist() == fewest.tolist()


@pytest.mark.parametrize("norm", ["l2", "linf", "l1", "l0"])
def test_quantized_examples_are_8_bit_and_fool(norm):
    model, images = convnet(), on_grid(6, 3, 12, 12)
    result = advdim.attack(model, images, norm=norm, quantize=True)
    saved = (result.adversarial * 255).round() / 255
    assert result.success.all() and saved.equal(result.adversarial)
    assert (model(saved).argmax(1) != result.prediction).all()


def test_the_8_bit_search_matches_the_greedy_optimum_of_a_linear_model():
    model, images = linear((3, 8, 8), classes=2), (100 + torch.randint(50, (8, 3, 8, 8))) / 255
    gains = (model[1].weight.diff(dim=0).abs().detach() / 255).expand(60, -1)
    costs = (2 * torch.arange(60.0)[:, None] + 1).expand_as(gains)  # of each further level
    order = (gains / costs).flatten().argsort(descending=True)
    needed = torch.searchsorted(
        gains.flatten()[order].cumsum(0), model(images).diff().abs().flatten().detach()
    )
    greedy = costs.flatten()[order].cumsum(0)[needed].sqrt() / 255
    assert (advdim.attack(model, images, quantize=True).distance <= greedy * 1.02).all()


def test_bytes_come_back_as_bytes_and_save_losslessly(tmp_path):
    model, images = convnet(), torch.randint(256, (3, 3, 12, 12), dtype=torch.uint8)
    result = advdim.attack(model, images, quantize=True)
    read = torch.stack(
        [torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1) for path in result.save(tmp_path)]
    )
    assert read.equal(result.adversarial) and (model(read / 255).argmax(1) != result.prediction).all()
    torch.testing.assert_close(((read / 255 - images / 255) ** 2).mean((1, 2, 3)), result.mse)
    with pytest.raises(advdim.InputError, match=r"Use \.png"):
        result.save(tmp_path, suffix=".jpg")
    with pytest.raises(advdim.InputError, match="quantize=True"):
        advdim.attack(model, images).save(tmp_path / "float")


@pytest.mark.parametrize("targeted", [False, True])
def test_pgd_is_the_papers_loop(targeted):
    model, images = convnet(), torch.rand(5, 3, 12, 12)
    goal = model(images).argmin(1) if targeted else model(images).argmax(1)
    expected, steps = [], []
    for clean, label in zip(images[:, None], goal[:, None], strict=True):
        x, count = clean.clone(), 0
        while (model(x).argmax(1) == label) != targeted:
            (gradient,) = torch.autograd.grad(
                torch.nn.functional.cross_entropy(model(x.requires_grad_()), label), x
            )
            x, count = (
                (x + (-0.01 if targeted else 0.01) * gradient / gradient.norm()).clamp(0, 1).detach(),
                count + 1,
            )
        expected.append((x - clean).norm())
        steps.append(count)
    result = advdim.attack(model, images, target=goal if targeted else None, method="pgd")
    torch.testing.assert_close(result.distance, torch.stack(expected), rtol=0.01, atol=0)
    assert (result.steps - torch.tensor(steps)).abs().max() <= 1
    assert (advdim.attack(model, images, target=goal if targeted else None).distance < result.distance).all()


def test_pgd_respects_its_reach_and_can_be_tuned_and_trimmed():
    model, images = linear(classes=2), 0.45 + 0.1 * torch.rand(12, 3, 4, 4)
    exact = optimum(model, images)
    short = advdim.attack(model, images, method=advdim.PGD(step=0.01, steps=3))
    assert short.success.equal(exact < 0.03) and not short.success.all()
    assert_near(advdim.attack(model, images, method=advdim.PGD(step=0.05, bisect=True)).distance, exact, 0.02)
    assert advdim.tune_step(model, images, steps=[1e-5, 0.01, 0.5], base=advdim.PGD(steps=100)).step == 0.01


@settings(max_examples=10)
@given(st.integers(1, 9), st.integers(0, 99))
def test_every_success_holds_at_any_batch_size(batch_size, seed):
    torch.manual_seed(seed)
    model, images = convnet(), torch.rand(7, 3, 12, 12)
    result = advdim.attack(model, images, batch_size=batch_size, effort="quick")
    assert result.success.all() and 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    torch.testing.assert_close(result.distance, (result.adversarial - images).flatten(1).norm(dim=1))
    alone = torch.cat([model(image[None]) for image in result.adversarial])
    for logits in (alone, model(result.adversarial), model.double()(result.adversarial.double())):
        assert (logits.argmax(1) != result.prediction).all()


def test_misclassified_images_cost_nothing_and_leave_the_rate():
    model, images = linear(), torch.rand(6, 3, 4, 4)
    labels = model(images).argmax(1)
    labels[:4] = (labels[:4] + 1) % 5
    result = advdim.attack(model, images, labels)
    assert result.distance[:4].eq(0).all() and result.adversarial[:4].equal(images[:4])
    assert result.mse_at(0.5).value == result.mse[4:].min()
    assert result.robust_accuracy(0) == pytest.approx(2 / 6)
    assert str(advdim.attack(model, images[:4], labels[:4]).mse_at(0.9)) == "no images"


@pytest.mark.parametrize("shape", [(0, 3, 12, 12), (1, 3, 12, 12), (2, 1, 28, 28), (2, 3, 17, 31)])
def test_shapes(shape):
    result = advdim.attack(convnet(channels=shape[1]), torch.rand(shape))
    assert result.adversarial.shape == shape and result.success.all()


def test_a_pixel_just_outside_the_box_is_accepted():
    images = torch.rand(2, 3, 4, 4)
    images[0, 0, 0, 0] = -3e-8
    assert advdim.attack(linear(), images).adversarial.min() >= 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": torch.linspace(-2, 2, 96).view(2, 3, 4, 4)}, "normalize inside the model"),
        ({"images": torch.full((2, 3, 4, 4), 200.0)}, "Divide them by 255"),
        ({"images": torch.zeros(8, 8, 3)}, r"\(N, C, H, W\).*image\[None\]"),
        ({"images": torch.zeros(3, 4, 4)}, r"image\[None\]"),
        ({"images": torch.full((2, 3, 4, 4), math.nan)}, "NaN"),
        ({"images": torch.zeros(2, 3, 5, 5)}, "fails on an image of shape 3x5x5"),
        ({"labels": [0]}, "2 class indices"),
        ({"labels": [0, 5]}, "classes 0 to 4"),
        ({"target": -1}, "classes 0 to 4"),
        ({"norm": "l3"}, "Unknown norm"),
        ({"method": "pdg"}, "Did you mean 'pgd'"),
        ({"method": "pgd", "norm": "l1"}, "works in l2"),
        ({"method": "pgd", "effort": "quick"}, "auto"),
        ({"subspace": torch.ones(48, 2)}, "orthonormal"),
        ({"subspace": torch.eye(50, 2)}, "50 dimensions"),
    ],
)
def test_bad_input_names_the_fix(arguments, message):
    with pytest.raises(advdim.InputError, match=message):
        advdim.attack(linear(), **{"images": torch.rand(2, 3, 4, 4)} | arguments)
