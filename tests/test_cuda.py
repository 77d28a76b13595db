"""Attacks on a GPU: the real one if there is one, and otherwise a pretend one. The CPU checks each result."""

import gc
import re
from functools import partial

import pretend_gpu
import pytest
import torch
from digits import digits, network, ratio
from graphs import Net, photos
from torch import nn
from truth import convnet, on_grid

import advdim
from advdim import devices, subspaces
from advdim.attacks import runner
from advdim.attacks.attacker import Attacker
from advdim.attacks.engine.graphs import Graphs, recordable
from advdim.attacks.engine.stepping import Stepper
from advdim.attacks.speedups import copies

SHAPE, NORMS = (3, 12, 12), ("l2", "linf", "l1", "l0")
RULES = [
    *({"norm": norm, "quantize": quantize} for norm in NORMS for quantize in (False, True)),
    {"target": 1},
    {"subspace": subspaces.dct(SHAPE, 48)},
    {"subspace": subspaces.upsampled(SHAPE, 4)},
    {"method": advdim.PGD(steps=30)},
]
BUDGETS = [{"norm": norm, "eps": eps} for norm, eps in {"l2": 0.1, "linf": 0.005, "l1": 0.7, "l0": 2}.items()]
QUERYING = [advdim.SimBA(60), advdim.Square(60), advdim.HopSkipJump(60)]
RECORDED_RULES = 2  # the search and the ascent
quick_attack = partial(advdim.attack, effort="quick", device="cuda")


def named(options):
    """Without addresses, so that every worker gives a test the same name."""
    return re.sub(r"<\S*\.(\w+) object at \w+>", r"\1", str(options))


@pytest.fixture(autouse=True)
def gpu():
    with pretend_gpu.some_gpu():
        yield


@pytest.fixture
def graphs(monkeypatch):
    """Those recorded. Even the tests' small networks are searched in float16."""
    made, record = [], Graphs.record

    def recording(*what):
        made.append(graph := record(*what))
        assert graph
        return graph

    monkeypatch.setattr(copies, "HALVE_FROM", 0)
    monkeypatch.setattr(Graphs, "record", recording)
    return made


@pytest.fixture
def never_waiting(monkeypatch):
    """Fails if a step waits for the host, even one that is not recorded."""
    step = Stepper._in_place

    def checked(stepper):
        if stepper.taken == 1 and stepper.state.done.is_cuda:
            assert recordable(partial(step, stepper), stepper.state.done.device), stepper.rule
        else:
            step(stepper)

    monkeypatch.setattr(Stepper, "_in_place", checked)


def holds(model, result, target=None):
    answers = model(result.adversarial.cpu()).argmax(1)
    fooled = answers != result.prediction.cpu() if target is None else answers == target
    return fooled[result.success.cpu()].all()


@pytest.mark.parametrize("options", RULES, ids=named)
def test_every_rule_is_recorded_and_agrees_with_the_cpu(options, graphs, never_waiting, unchallenged):
    model, images = convnet(), on_grid(20, *SHAPE)
    options = options if "method" in options else options | {"effort": "quick"}
    expected = advdim.attack(model, images, **options)
    result = advdim.attack(model, images, device="cuda", batch_size=20, **options)
    assert 1 <= len(graphs) <= 2 * RECORDED_RULES and holds(model, result, options.get("target"))
    both = result.success & expected.success & expected.attacked
    assert result.success.sum() >= expected.success.sum() - 1
    assert abs(ratio(result.distance[both], expected.distance[both]) - 1) < 0.05
    if options.get("quantize"):
        assert ((result.adversarial * 255).round() / 255).equal(result.adversarial)


@pytest.mark.parametrize(
    "options", [*({"norm": n} for n in NORMS), {"subspace": subspaces.dct(SHAPE, 48)}], ids=named
)
def test_the_challenge_is_recorded_too(options, graphs, never_waiting):
    model = convnet()
    result = quick_attack(model, on_grid(3, *SHAPE), **options)
    assert graphs and result.success.all() and holds(model, result)


def test_a_repaired_gradient_is_recorded(graphs, never_waiting, unchallenged):
    net = convnet().cuda()
    result = quick_attack(lambda x: net((7 * x).round() / 7), on_grid(3, *SHAPE))
    assert graphs and result.success.all() and "blocked" in result.findings


@pytest.mark.parametrize("method", QUERYING, ids=named)
def test_black_box_attacks(method, graphs, never_waiting):
    model = convnet()
    result = advdim.attack(model, torch.rand(16, *SHAPE), method=method, device="cuda")
    assert result.success.any() and holds(model, result)


@pytest.mark.parametrize("options", BUDGETS, ids=named)
def test_robust_accuracy_agrees_with_the_cpu(options, graphs, never_waiting, unchallenged):
    model, images = convnet(), on_grid(16, *SHAPE)
    expected = advdim.robust_accuracy(model, images, effort="quick", **options)
    score = advdim.robust_accuracy(model, images, effort="quick", device="cuda", **options)
    assert graphs and (score.robust != expected.robust).sum() <= 2
    assert (model(score.adversarial).argmax(1) == model(images).argmax(1)).equal(score.robust)


def test_robust_accuracy_records_each_size_once_for_any_number_of_budgets(graphs):
    model, images = network(), digits()[0][:16]
    for budgets in ([0.3, 0.5], [0.3, 0.4, 0.5]):
        graphs.clear()
        scores = advdim.robust_accuracy(model, images, eps=budgets, norm="l2", effort="quick", device="cuda")
        assert 1 <= len(graphs) <= 3 * RECORDED_RULES
        for score in scores.values():
            assert (model(score.adversarial).argmax(1) == model(images).argmax(1)).equal(score.robust)


def test_a_large_job_wastes_few_slots_and_keeps_to_four_shapes(graphs, unchallenged, monkeypatch):
    attackers, shapes, run = [], set(), Attacker.run
    monkeypatch.setattr(Attacker, "run", lambda self, *a, **k: attackers.append(self) or run(self, *a, **k))
    model = network()
    with model.register_forward_pre_hook(lambda _, inputs: shapes.add(len(inputs[0]))):
        assert advdim.attack(model, digits()[0][:1100], device="cuda").success.all()
    counts = attackers[0].engine.counts
    assert len(shapes) <= 4 and len(graphs) <= 3 * RECORDED_RULES and counts["slots"] < 1.3 * counts["busy"]


def test_certificates_agree_with_the_cpu():
    model, images = convnet(), on_grid(3, *SHAPE)
    expected = advdim.certify(model, images, sigma=0.01, draws=1000)
    found = advdim.certify(model, images, sigma=0.01, draws=1000, attack=True, device="cuda")
    torch.testing.assert_close(found.radius, expected.radius, atol=0.004, rtol=0.25)
    assert (found.radius < found.distance).all()


def test_the_same_seed_repeats_a_job_whatever_ran_in_between(graphs, unchallenged):
    model, images = convnet().cuda(), torch.rand(8, *SHAPE, device="cuda")
    with devices.repeatable():
        first = quick_attack(model, images).distance
        for norm in NORMS[1:]:
            quick_attack(model, images, norm=norm)
        assert quick_attack(model, images).distance.equal(first)


def test_a_job_gives_its_memory_back(graphs, unchallenged):
    model, images, held = convnet(), torch.rand(4, *SHAPE), []
    for _ in range(2):  # cuBLAS keeps the workspaces that it takes in the first
        quick_attack(model, images)
        gc.collect()
        held.append(torch.cuda.memory_allocated())
    assert held[0] == held[1]


def test_a_model_that_waits_for_the_host_runs_without_a_graph(graphs, unchallenged, caplog):
    net = convnet().cuda()
    with caplog.at_level("INFO", "advdim"):
        result = quick_attack(lambda x: net(x) * (x.max().item() < 2), torch.rand(8, *SHAPE, device="cuda"))
    assert result.success.all() and not graphs and torch.cuda.get_sync_debug_mode() == 0
    assert re.search(r"CUDA graphs were skipped: \S*test_cuda.py:\d+ waits for the host", caplog.text)


def test_chunks_come_from_the_host(graphs, unchallenged, monkeypatch):
    monkeypatch.setattr(runner, "chunk_size", lambda dimension, device: 16)
    model, images = convnet(), torch.rand(40, *SHAPE)
    result = quick_attack(model, images)
    assert result.success.all() and holds(model, result) and not result.adversarial.is_cuda
    torch.testing.assert_close(result.distance, (result.adversarial - images).flatten(1).norm(dim=1))


def test_a_compiled_copy_is_recorded(graphs, unchallenged, monkeypatch, caplog):
    monkeypatch.setattr(copies, "COMPILE_FROM", 0)
    model = convnet()
    with caplog.at_level("INFO", "advdim"):
        result = quick_attack(model, torch.rand(20, *SHAPE))
    assert "skipped" not in caplog.text
    assert graphs and result.success.all() and holds(model, result)


@pytest.mark.parametrize("module", ["torchvision.transforms", "torchvision.transforms.v2"])
def test_torchvisions_normalize_is_recorded_as_our_error_message_advises_it(module, graphs, unchallenged):
    model = nn.Sequential(pytest.importorskip(module).Normalize([0.1, 0, 0], [0.9, 1, 1.1]), convnet())
    result = quick_attack(model, torch.rand(8, *SHAPE))
    assert graphs and result.success.all() and holds(model, result)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_twin_is_recorded_and_its_runtime_is_not(graphs, tmp_path):
    pytest.importorskip("onnxruntime")
    net, images = Net(), photos(3)
    torch.onnx.export(net, (images,), tmp_path / "net.onnx", dynamo=False)
    result = quick_attack(advdim.load_model(tmp_path / "net.onnx"), images)
    assert graphs and result.success.any() and holds(net, result)


class Reader(nn.Module):
    """Reads an image row by row."""

    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.rnn, self.head = kind(12, 8, 2, dropout=0.5, batch_first=True), nn.Linear(96, 3)
        with torch.no_grad():
            self.head.bias -= self.eval()(torch.rand(32, *SHAPE)).mean(0)

    def forward(self, images):
        return self.head(self.rnn(images.mean(1))[0].flatten(1))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_model_is_attacked_by_its_gradient_with_no_dropout(kind, unchallenged):
    model, images = Reader(kind), torch.rand(6, *SHAPE)
    expected, result = quick_attack(model, images, device="cpu"), quick_attack(model, images)
    assert not result.findings and holds(model, result) and ratio(result.distance, expected.distance) < 1.03
    assert not model.rnn.training and model.rnn.dropout == 0.5


def test_a_recurrent_model_is_hardened():
    model, images = Reader(), torch.rand(24, *SHAPE)
    hardened = advdim.harden(model, images, torch.arange(24) % 3, eps=0.1, norm="l2", epochs=1, device="cuda")
    assert not hardened.rnn.weight_hh_l0.equal(model.rnn.weight_hh_l0) and hardened.rnn.dropout == 0.5
