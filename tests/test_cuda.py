"""What only a GPU can show. Each result is verified on the CPU."""

import pytest
import torch
from digits import ratio
from test_engine import BUDGETS, QUERYING, RULES, SHAPE, named
from truth import convnet, on_grid

import advdim
from advdim import devices
from advdim.attacks import runner
from advdim.attacks.engine import copies
from advdim.attacks.engine.graphs import Graphs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a GPU.")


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


def holds(model, result, target=None):
    answers = model(result.adversarial.cpu()).argmax(1)
    fooled = answers != result.prediction.cpu() if target is None else answers == target
    return fooled[result.success.cpu()].all()


@pytest.mark.parametrize("options", RULES, ids=named)
def test_every_rule_is_recorded_and_agrees_with_the_cpu(options, graphs):
    model, images = convnet(), on_grid(40, *SHAPE)
    expected, result = (advdim.attack(model, images, device=d, **options) for d in ("cpu", "cuda"))
    assert graphs and holds(model, result, options.get("target"))
    both = result.success & expected.success & expected.attacked
    assert result.success.sum() >= expected.success.sum() - 1
    assert ratio(result.distance[both], expected.distance[both]) < 1.05
    if options.get("quantize"):
        assert ((result.adversarial * 255).round() / 255).equal(result.adversarial)


@pytest.mark.parametrize("method", QUERYING, ids=named)
def test_black_box_attacks(method):
    model = convnet()
    result = advdim.attack(model, torch.rand(20, *SHAPE), method=method, device="cuda")
    assert result.success.any() and holds(model, result)


@pytest.mark.parametrize("options", BUDGETS, ids=named)
def test_robust_accuracy_agrees_with_the_cpu(options, graphs):
    model, images = convnet(), on_grid(60, *SHAPE)
    expected, score = (advdim.robust_accuracy(model, images, device=d, **options) for d in ("cpu", "cuda"))
    assert graphs and (score.robust != expected.robust).sum() <= 2
    assert (model(score.adversarial).argmax(1) == model(images).argmax(1)).equal(score.robust)


def test_certificates_agree_with_the_cpu(graphs):
    model, images = convnet(), on_grid(8, *SHAPE)
    expected, found = (
        advdim.certify(model, images, sigma=0.1, attack=True, device=d) for d in ("cpu", "cuda")
    )
    torch.testing.assert_close(found.radius, expected.radius, atol=0.01, rtol=0.15)
    assert (found.radius < found.distance).all()


def test_a_job_gives_its_memory_back_and_the_next_one_repeats_it(graphs):
    model, images = convnet().cuda(), torch.rand(40, *SHAPE, device="cuda")
    with devices.repeatable():
        first = advdim.attack(model, images).distance
        held = torch.cuda.memory_allocated()
        for norm in ("linf", "l1", "l0"):
            advdim.attack(model, images, norm=norm, effort="quick")
        assert torch.cuda.memory_allocated() == held
        assert advdim.attack(model, images).distance.equal(first)


def test_a_model_that_waits_for_the_host_runs_without_a_graph(graphs):
    net = convnet().cuda()
    result = advdim.attack(lambda x: net(x) * (x.max().item() < 2), torch.rand(20, *SHAPE, device="cuda"))
    assert result.success.all() and not graphs and torch.cuda.get_sync_debug_mode() == 0


def test_chunks_come_from_the_host(graphs, monkeypatch):
    monkeypatch.setattr(runner, "chunk_size", lambda dimension, device: 16)
    model, images = convnet(), torch.rand(50, *SHAPE)
    result = advdim.attack(model, images, device="cuda")
    assert result.success.all() and holds(model, result)
    torch.testing.assert_close(result.distance, (result.adversarial - images).flatten(1).norm(dim=1))


def test_a_compiled_copy_is_recorded(graphs, monkeypatch, caplog):
    monkeypatch.setattr(copies, "COMPILE_FROM", 0)
    model = convnet()
    with caplog.at_level("INFO", "advdim"):
        result = advdim.attack(model, torch.rand(40, *SHAPE), device="cuda")
    assert "skipped" not in caplog.text
    assert graphs and result.success.all() and holds(model, result)
