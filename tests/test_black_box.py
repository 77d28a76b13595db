import pytest
import torch
from truth import assert_near, convnet, linear, optimum

import advdim
from advdim import subspaces


class Opaque:
    """No gradient and no visible layers, with a count of the images shown."""

    def __init__(self, model, labels_only=False):
        self.weight, self.bias = (p.detach().numpy() for p in model[1].parameters())
        self.labels_only, self.shown = labels_only, 0

    def __call__(self, x):
        self.shown += len(x)
        scores = torch.from_numpy(x.detach().flatten(1).numpy() @ self.weight.T + self.bias)
        return torch.eye(scores.shape[1])[scores.argmax(1)] if self.labels_only else scores


@pytest.mark.parametrize(
    ("method", "norm", "tolerance"),
    [
        (advdim.SimBA(600), "l2", 0.8),
        (advdim.Square(1000), "l2", 0.3),
        (advdim.Square(1000), "linf", 0.15),
        (advdim.HopSkipJump(3000), "l2", 0.15),
        (advdim.HopSkipJump(3000), "linf", 0.3),
    ],
)
def test_black_box_attacks_approach_the_optimum_within_their_budget(method, norm, tolerance):
    net, images = linear(classes=2, spread=2), 0.4 + 0.2 * torch.rand(6, 3, 4, 4)
    model = Opaque(net, labels_only=isinstance(method, advdim.HopSkipJump))
    result = advdim.attack(model, images, method=method, norm=norm)
    assert_near(result.distance, optimum(net, images, norm=norm), tolerance)
    assert result.queries.max() <= method.queries
    assert 0 <= model.shown - result.queries.sum() < 100  # the rest: diagnosis, starting points, verification


def test_simba_stays_in_its_subspace():
    net, images, space = (
        linear(classes=2),
        0.4 + 0.2 * torch.rand(4, 3, 4, 4),
        subspaces.random((3, 4, 4), 12),
    )
    result = advdim.attack(Opaque(net), images, method=advdim.SimBA(400), subspace=space)
    change = result.adversarial - images
    assert result.success.all()
    torch.testing.assert_close(space.project(change), change)


def test_auto_falls_back_to_a_gradient_free_search():
    net, images = linear(classes=2, spread=2), 0.4 + 0.2 * torch.rand(3, 3, 4, 4)
    result = advdim.attack(Opaque(net, labels_only=True), images)
    assert "no_gradient" in result.findings
    assert_near(result.distance, optimum(net, images), 0.05)


def test_an_outside_attack_is_verified_not_believed():
    model, images = convnet(), torch.rand(4, 3, 12, 12)
    target = model(images).argmin(1)

    def half_hearted(wrapped, x, labels, targeted=False):
        examples = advdim.attack(wrapped, x, target=labels if targeted else None).adversarial
        return torch.cat([examples[:2], x[2:]])

    result = advdim.attack(model, images, target=target, method=half_hearted)
    assert result.success.tolist() == [True, True, False, False] and not result.mse_at(0.9).reached
    assert model(result.adversarial[:2]).argmax(1).equal(target[:2])
