"""Models that change themselves as they run, and models that checkpoint their activations."""

import copy

import pytest
import torch
from releases import blank_figures  # noqa: F401
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import advdim
from advdim.models.adapters import adapted

SHAPE = (3, 4, 4)


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 2))


def photos(count=6):
    return 0.4 + 0.2 * torch.rand(count, *SHAPE)


def exact(net, images):
    """The L2 distance to the boundary of a linear model of two classes."""
    return (net(images).diff()[:, 0].abs() / net[1].weight.diff(dim=0).norm()).detach()


class Tent(nn.Module):
    """It lowers the entropy of its answers, and returns those of the last of its `steps`."""

    def __init__(self, net, steps=1, least_batch=1):
        super().__init__()
        self.net, self.steps, self.least_batch = net, steps, least_batch
        self.optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)

    @torch.enable_grad()
    def forward(self, x):
        for _ in range(self.steps):
            logits = self.net(x)
            if len(x) >= self.least_batch:
                (-logits.softmax(1) * logits.log_softmax(1)).sum(1).mean().backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
        return logits


class Drifting(nn.Module):
    """It takes a running mean off its scores, and holds that as `kind` says."""

    def __init__(self, net, kind):
        super().__init__()
        self.net, self.kind, self.history = net, kind, []
        self.register_buffer("buffer", torch.zeros(2))
        self.attribute = torch.zeros(2)

    def forward(self, x):
        logits = self.net(x) - self.buffer - self.attribute - sum(self.history)
        step = 0.1 * logits.detach().mean(0)
        if self.kind == "buffer":
            self.buffer += step
        elif self.kind == "attribute":
            self.attribute = self.attribute + step
        else:
            self.history.append(step)
        return logits


def closure(net):
    optimizer = torch.optim.Adam(net.parameters(), 0.1)

    def model(x):
        logits = net(x)
        logits.logsumexp(1).mean().backward()
        optimizer.step()
        return logits

    model.optimizer = optimizer
    return model


ADAPTING = {
    "tent": Tent,
    "tent, on batches only": lambda net: Tent(net, least_batch=2),
    "function": closure,
    "buffer": lambda net: Drifting(net, "buffer"),
    "attribute": lambda net: Drifting(net, "attribute"),
    "list": lambda net: Drifting(net, "list"),
}


def state_of(model, net):
    optimizer = model.optimizer.state_dict()["state"] if hasattr(model, "optimizer") else {}
    own = [getattr(model, name, []) for name in ("buffer", "attribute", "history")]
    return copy.deepcopy([net.state_dict(), [p.grad for p in net.parameters()], optimizer, own])


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ADAPTING)
def test_an_adapting_model_is_attacked_as_it_was_given(kind):
    net, images = linear(), photos()
    model, distances = ADAPTING[kind](net), exact(net, images)
    before = state_of(model, net)
    result = advdim.attack(model, images)
    assert_same(state_of(model, net), before)
    assert not result.findings
    torch.testing.assert_close(result.distance, distances, rtol=0.02, atol=1e-3)
    assert (net(result.adversarial).argmax(1) != net(images).argmax(1)).all()


def test_examples_hold_on_a_fresh_copy_of_one_that_answers_after_it_adapts(unchallenged):
    model, images = Tent(net := linear(), steps=2), photos(3)
    model(photos())  # so that its optimizer has momentum
    before, fresh = state_of(model, net), copy.deepcopy(model)
    result = advdim.attack(model, images)
    assert_same(state_of(model, net), before)
    assert "random" not in result.findings
    for image, example in zip(images, result.adversarial, strict=True):
        assert copy.deepcopy(fresh)(example[None]).argmax() != copy.deepcopy(fresh)(image[None]).argmax()


def test_every_entry_point_leaves_an_adapting_model_untouched(tmp_path, unchallenged):
    model, images = Tent(net := linear()), photos()
    net(images).sum().backward()  # gradients of the caller's own
    before, distances = state_of(model, net), exact(net, images)
    eps = float(distances.sort().values[2:4].mean())
    assert advdim.robust_accuracy(model, images, eps=eps, norm="l2").to_frame()["robust"].sum() == 3
    assert (advdim.certify(model, images, sigma=0.1, draws=200).radius <= distances).all()
    run = advdim.measure(model, images, eight_bit=False, out=tmp_path)
    assert sorted(run.samples["distance"]) == pytest.approx(sorted(distances.tolist()), rel=0.02, abs=1e-3)
    assert_same(state_of(model, net), before)


def test_an_ordinary_model_is_not_wrapped():
    class Ordinary(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.calls = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), linear()), 0
            self.optimizer = torch.optim.Adam(self.parameters())

        def forward(self, x):
            self.calls += 1
            self.latest = self.net(x)
            return self.latest

    module = Ordinary()
    for model in (module, lambda x: module.net(x) + torch.randn(2)):
        assert adapted(model, photos()) is model


class Checkpointed(nn.Module):
    def __init__(self, body, head):
        super().__init__()
        self.body, self.head = body, head

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=True))


class Rounding(nn.Module):
    def forward(self, x):
        return (x * 255).round() / 255


@pytest.mark.parametrize("first", [nn.Identity(), Rounding()], ids=["smooth", "with a step inside"])
@pytest.mark.parametrize("as_function", [False, True])
def test_reentrant_checkpointing_changes_nothing(first, as_function):
    body, head = nn.Sequential(first, nn.Flatten(), nn.Linear(48, 16), nn.Tanh()), nn.Linear(16, 3)
    models, images = [nn.Sequential(body, head), Checkpointed(body, head)], photos(4)
    plain, found = (advdim.attack(m.forward if as_function else m, images) for m in models)
    assert found.findings == plain.findings
    torch.testing.assert_close(found.distance, plain.distance)
    assert all(p.grad is None for p in models[1].parameters())
    assert "apply" not in vars(CheckpointFunction)
