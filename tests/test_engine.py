import copy
from functools import partial

import pytest
import torch
from digits import digits, network, ratio
from hypothesis import given
from hypothesis import strategies as st
from truth import convnet

import advdim
from advdim import devices
from advdim.attacks.attacker import Attacker
from advdim.attacks.engine import stepping
from advdim.attacks.engine.sizes import batch_sizes, slots_for
from advdim.attacks.speedups import copies

SHAPE = (3, 12, 12)


def test_the_callers_model_and_settings_come_back_untouched():
    model, images = convnet().train(), torch.rand(4, *SHAPE)
    model[0].weight.requires_grad_(False)
    expected = advdim.attack(copy.deepcopy(model).eval(), images).distance
    before = copy.deepcopy(model.state_dict())

    def settings():
        cudnn = torch.backends.cudnn
        precisions = cudnn.allow_tf32, cudnn.conv.fp32_precision, torch.get_float32_matmul_precision()
        return precisions, torch.get_rng_state().tolist()

    world = settings()
    for wrapped in (model, lambda x: model(x)):
        torch.testing.assert_close(advdim.attack(wrapped, images).distance, expected, rtol=0.02, atol=0)
        assert all(module.training for module in model.modules()) and settings() == world
        assert all(value.equal(before[name]) for name, value in model.state_dict().items())
        assert [p.requires_grad for p in model.parameters()][:2] == [False, True]
        assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_context_does_not_matter(context, unchallenged):
    model, images = convnet(), torch.rand(3, *SHAPE)
    expected = advdim.attack(model, images).distance
    with context():
        assert advdim.attack(model, images.clone()).distance.equal(expected)


@given(st.integers(1, 10**6), st.integers(0, 2**33), st.sampled_from(["cpu", "cuda"]))
def test_sizes_descend_and_fit_the_card(attacks, activations, kind):
    device, image = torch.device(kind), torch.empty(3, 64, 64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "free_memory", lambda device: 2**34)
        sizes = batch_sizes(device, slots_for(device, activations, image, attacks))
    assert list(sizes) == sorted(set(sizes), reverse=True) and (kind == "cpu" or len(sizes) <= 3)
    assert sizes[0] == 1 or sizes[0] * activations <= 2**32


class Awkward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = convnet()

    def __deepcopy__(self, memo):
        raise TypeError("cannot be copied")

    def forward(self, x):
        logits = self.net(x)
        assert not torch.is_autocast_enabled("cpu")
        return logits


@pytest.fixture
def halved(monkeypatch):
    monkeypatch.setattr(copies, "half_precision", lambda model, diagnosis: torch.float16)


def test_a_model_that_cannot_be_copied_or_halved_still_runs(halved, unchallenged):
    model, images = Awkward().eval(), torch.rand(6, *SHAPE)
    assert Attacker(model, images, attacks=6).copies.fast.precision == "float32"
    assert advdim.attack(model, images).success.all()


def test_a_search_in_half_precision_lands_by_forward_passes(request):
    model, images, gradients = network(), digits()[0][:60], []
    expected = advdim.attack(model, images).distance
    request.getfixturevalue("halved")
    assert Attacker(model, images, attacks=8).copies.fast.precision == "float16"
    watched = copy.deepcopy(model)
    watched[0].register_forward_hook(lambda _, x, y: gradients.extend([y.dtype] * len(y) * y.requires_grad))
    result = advdim.attack(watched, images)
    assert (model(result.adversarial).argmax(1) != result.prediction).all()
    assert ratio(result.distance, expected) < 1.02 and gradients.count(torch.float32) < 0.1 * len(gradients)

    # Next to the boundary, the error of float16 is larger than the margin.
    near = torch.lerp(result.adversarial, images, 0.02)
    assert (advdim.attack(model, near).distance < 0.025 * result.distance).all()


def test_thorough_effort_never_uses_half_precision(request, unchallenged):
    model, images = network(), digits()[0][:4]
    expected = advdim.attack(model, images, effort="thorough").distance
    request.getfixturevalue("halved")
    assert advdim.attack(model, images, effort="thorough").distance.equal(expected)


def test_a_search_in_bfloat16_finishes_in_float32(monkeypatch):
    model, images = network(), digits()[0][:60]
    expected = advdim.attack(model, images).distance
    monkeypatch.setattr(copies, "half_precision", lambda model, diagnosis: torch.bfloat16)
    assert Attacker(model, images, attacks=8).copies.fast.precision == "bfloat16"
    assert ratio(advdim.attack(model, images).distance, expected) < 1.005


def test_loss_scaling_saves_a_gradient_that_float16_would_lose(monkeypatch):
    monkeypatch.setattr(copies, "half_precision", lambda model, diagnosis: torch.float16)
    model, images = convnet(), torch.rand(4, *SHAPE)
    with torch.no_grad():
        model[-1].weight.mul_(1e-7)
    fast = Attacker(model, images, attacks=4).copies.fast
    assert fast.precision == "float16" and fast.loss_scale > 1e6 and fast.noise < 0.02


@pytest.mark.parametrize("fault", [RuntimeError, 1.5, 1.0])
def test_a_compiled_copy_is_used_only_if_it_works_and_agrees(fault, monkeypatch):
    def compiled(model, **_):
        def run(images):
            if fault is RuntimeError:
                raise RuntimeError("no compiler")
            return fault * model(images)

        return run

    monkeypatch.setattr(torch, "compile", compiled)
    network, batch = stepping.Network(convnet()), torch.rand(4, *SHAPE)
    assert bool(copies.attempt("Compilation", lambda: copies.compiled(network, batch))) == (fault == 1)


def test_more_networks_compile_than_pytorch_allows_one_function(monkeypatch):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    for side in range(1, 11):  # the limit is eight
        network = stepping.Network(lambda images: images.sum((2, 3)))
        copies.compiled(network, torch.rand(2, 3, side, side))
    assert len(graphs) == 10


def test_folding_keeps_the_outputs_or_is_dropped():
    class Shortcut(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = convnet()

        def forward(self, x):
            raw = self.net[0](x)
            return self.net[2:](self.net[1](raw) + 5 * raw)

    images = torch.rand(4, *SHAPE)
    for model, folds in ((convnet(), True), (Shortcut().eval(), False)):
        fast, normalized = Attacker(model, images, attacks=4).copies.fast, []
        norm = next(m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d))
        with norm.register_forward_hook(lambda *_, seen=normalized: seen.append(1)):
            logits = fast(images)
        assert bool(normalized) != folds
        torch.testing.assert_close(logits, model(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("most", [1, 3])
def test_running_out_of_memory_shrinks_the_batch(most, unchallenged):
    net, images = convnet(), torch.rand(7, *SHAPE)

    def model(x):
        if len(x) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return net(x)

    assert abs(ratio(advdim.attack(model, images).distance, advdim.attack(net, images).distance) - 1) < 0.02
