import copy
import re
from collections import Counter

import pytest
import torch
from digits import digits, network, ratio
from hypothesis import given
from hypothesis import strategies as st
from truth import convnet, on_grid

import advdim
from advdim import devices, subspaces
from advdim.attacks import attacker
from advdim.attacks.attacker import Attacker
from advdim.attacks.engine import copies, queue, stepping

SHAPE, GPU = (3, 12, 12), torch.device("cuda")
RULES = [
    *(
        {"norm": norm, "quantize": quantize}
        for norm in ("l2", "linf", "l1", "l0")
        for quantize in (False, True)
    ),
    {"target": 1},
    {"subspace": subspaces.dct(SHAPE, 48)},
    {"subspace": subspaces.upsampled(SHAPE, 4)},
    {"method": advdim.PGD(steps=30)},
]
BUDGETS = [{"norm": norm, "eps": eps} for norm, eps in {"l2": 0.1, "linf": 0.005, "l1": 0.7, "l0": 2}.items()]
RECORDED_RULES = 2  # the search and the ascent
QUERYING = [advdim.SimBA(60), advdim.Square(60), advdim.HopSkipJump(60)]


def named(options):
    """Without addresses, so that every worker gives a test the same name."""
    return re.sub(r"<\S*\.(\w+) object at \w+>", r"\1", str(options))


class Replayed:
    def __init__(self, work, pool, device):
        self.replay = work


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A GPU's batch sizes and late answers, with a stand-in for the recording itself."""
    recordings = []
    monkeypatch.setattr(devices, "total_memory", lambda device: 2**35)
    monkeypatch.setattr(attacker, "slots_for", lambda device, *job: queue.slots_for(GPU, *job))
    monkeypatch.setattr(attacker, "batch_sizes", lambda device, slots: queue.batch_sizes(GPU, slots))
    monkeypatch.setattr(copies, "never_waits", lambda work, device: True)
    monkeypatch.setattr(stepping.Network, "pool", "pool")
    monkeypatch.setattr(stepping, "record", lambda *what: recordings.append(what) or Replayed(*what))
    return recordings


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
def test_the_callers_context_does_not_matter(context):
    model, images = convnet(), torch.rand(3, *SHAPE)
    expected = advdim.attack(model, images).distance
    with context():
        assert advdim.attack(model, images.clone()).distance.equal(expected)


@pytest.mark.parametrize("options", RULES, ids=named)
def test_replayed_steps_in_a_gpus_batches_give_the_same_distances(options, request):
    model, images = convnet(), on_grid(40, *SHAPE)
    expected = advdim.attack(model, images, **options).distance
    recordings = request.getfixturevalue("as_on_a_gpu")
    found = advdim.attack(model, images, batch_size=32, **options).distance
    attacked = expected > 0
    assert found.isinf().equal(expected.isinf()) and 1 <= len(recordings) <= 2 * RECORDED_RULES
    assert abs(ratio(found[attacked], expected[attacked]) - 1) < 0.04


def test_a_gpus_job_wastes_few_slots_and_keeps_to_four_shapes(as_on_a_gpu):
    shapes, (pixels, _) = Counter(), digits()

    def model(x):
        shapes[len(x), torch.is_grad_enabled()] += 1
        return network()(x)

    result = advdim.attack(model, torch.cat([pixels, pixels[:203].roll(1, 3)]))
    assert (
        result.success.all()
        and len({size for size, _ in shapes}) <= 4
        and len(as_on_a_gpu) <= 3 * RECORDED_RULES
    )
    assert (
        sum(size * calls for (size, gradient), calls in shapes.items() if gradient) < 1.3 * result.steps.sum()
    )


def test_robust_accuracy_on_a_gpus_batches_records_each_size_once(request):
    model, images = network(), digits()[0][:300]
    expected = advdim.robust_accuracy(model, images, eps=[0.3, 0.5])
    recordings = request.getfixturevalue("as_on_a_gpu")
    for eps, score in advdim.robust_accuracy(model, images, eps=[0.3, 0.5]).items():
        assert (score.robust != expected[eps].robust).sum() <= 1
    assert 1 <= len(recordings) <= 3 * RECORDED_RULES


@given(st.integers(1, 10**6), st.integers(0, 2**33), st.sampled_from(["cpu", "cuda"]))
def test_sizes_descend_and_fit_the_card(attacks, activations, kind):
    device, image = torch.device(kind), torch.empty(3, 64, 64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "total_memory", lambda device: 2**34)
        sizes = queue.batch_sizes(device, queue.slots_for(device, activations, image, attacks))
    assert list(sizes) == sorted(set(sizes), reverse=True) and (kind == "cpu" or len(sizes) <= 3)
    assert sizes[0] == 1 or sizes[0] * activations <= 2**32


@pytest.mark.parametrize(
    "options", [*RULES, *BUDGETS, *({"method": method} for method in QUERYING), {"rounds": True}], ids=named
)
def test_no_step_waits_for_the_host(options, monkeypatch):
    """On the meta device, reading a value raises, and so does a tensor that was left on the CPU."""
    net, meta, stepped, stepper = convnet(), torch.device("meta"), set(), stepping.Network.stepper

    def checked(self, rule, constraints, state):
        moved = {k: v.to(meta) for k, v in vars(constraints).items() if isinstance(v, subspaces.Subspace)}
        if rule not in stepped:
            stepped.add(rule)
            rule.update(
                copy.deepcopy(net).to(meta),
                type(constraints)(**vars(constraints) | moved),
                state.map(lambda t: t.to(meta)),
            )
        return stepper(self, rule, constraints, state)

    monkeypatch.setattr(stepping.Network, "stepper", checked)
    model = (lambda x: net((7 * x).round() / 7)) if "rounds" in options else net
    run = advdim.robust_accuracy if "eps" in options else advdim.attack
    run(model, on_grid(3, *SHAPE), **{k: v for k, v in options.items() if k != "rounds"})
    assert stepped


def test_a_model_that_cannot_be_recorded_still_runs(as_on_a_gpu, monkeypatch):
    def refuse(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(stepping, "record", refuse)
    assert advdim.attack(convnet(), torch.rand(12, *SHAPE)).success.all()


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


def test_a_model_that_cannot_be_copied_or_halved_still_runs(halved):
    model, images = Awkward().eval(), torch.rand(6, *SHAPE)
    assert Attacker(model, images, attacks=6).copies.fast.precision == "float32"
    assert advdim.attack(model, images).success.all()


def test_a_search_in_half_precision_lands_by_forward_passes(request):
    model, images, gradients = network(), digits()[0][:60], []
    expected = advdim.attack(model, images).distance
    thorough = advdim.attack(model, images[:4], effort="thorough").distance
    request.getfixturevalue("halved")
    assert Attacker(model, images, attacks=8).copies.fast.precision == "float16"
    watched = copy.deepcopy(model)
    watched[0].register_forward_hook(lambda _, x, y: gradients.extend([y.dtype] * len(y) * y.requires_grad))
    result = advdim.attack(watched, images)
    assert (model(result.adversarial).argmax(1) != result.prediction).all()
    assert ratio(result.distance, expected) < 1.02 and gradients.count(torch.float32) < 0.1 * len(gradients)
    assert advdim.attack(model, images[:4], effort="thorough").distance.equal(thorough)

    # Next to the boundary, the error of float16 is larger than the margin.
    near = torch.lerp(result.adversarial, images, 0.02)
    assert (advdim.attack(model, near).distance < 0.025 * result.distance).all()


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
    assert bool(copies._compiled(stepping.Network(convnet()), torch.rand(4, *SHAPE))) == (fault == 1)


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
def test_running_out_of_memory_shrinks_the_batch(most):
    net, images = convnet(), torch.rand(7, *SHAPE)

    def model(x):
        if len(x) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return net(x)

    assert abs(ratio(advdim.attack(model, images).distance, advdim.attack(net, images).distance) - 1) < 0.02
