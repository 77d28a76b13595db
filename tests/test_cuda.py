"""What only a GPU can show. Each result is verified on the CPU."""

import copy
import gc

import pytest
import torch
from digits import ratio
from test_engine import BUDGETS, QUERYING, RULES, SHAPE, named
from truth import convnet, on_grid

import advdim
from advdim.attacks import chunks
from advdim.attacks.engine import copies, stepping

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a GPU.")


@pytest.fixture
def graphs(monkeypatch):
    """Those recorded. Even the tests' small networks are searched in float16."""
    made, record = [], stepping.record
    monkeypatch.setattr(copies, "HALVE_FROM", 0)
    monkeypatch.setattr(stepping, "record", lambda *what: (record(*what), made.append(what[2]))[0])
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


def test_graphs_live_as_long_as_the_model_stays_the_same(graphs):
    model, images = convnet().cuda(), torch.rand(40, *SHAPE, device="cuda")
    first, recorded = advdim.attack(model, images), len(graphs)
    again = advdim.attack(model, images)
    assert len(graphs) == recorded and abs(ratio(again.distance, first.distance) - 1) < 0.01
    with torch.no_grad():
        model[0].weight.neg_()
    changed = advdim.attack(model, images)
    assert len(graphs) > recorded
    assert abs(ratio(changed.distance, advdim.attack(copy.deepcopy(model), images).distance) - 1) < 0.01
    advdim.attack(model, images)
    del model
    gc.collect()
    assert not copies._kept


def test_a_model_that_waits_for_the_host_runs_without_a_graph(graphs):
    net = convnet().cuda()
    result = advdim.attack(lambda x: net(x) * (x.max().item() < 2), torch.rand(20, *SHAPE, device="cuda"))
    assert result.success.all() and not graphs and torch.cuda.get_sync_debug_mode() == 0


def test_chunks_come_from_the_host_while_others_are_searched(graphs, monkeypatch):
    monkeypatch.setattr(chunks, "chunk_size", lambda dimension, device: 16)
    model, images = convnet(), torch.rand(50, *SHAPE)
    result = advdim.attack(model, images, device="cuda")
    assert result.success.all() and holds(model, result)
    torch.testing.assert_close(result.distance, (result.adversarial - images).flatten(1).norm(dim=1))


def test_a_compiled_copy_is_recorded(graphs, monkeypatch):
    monkeypatch.setattr(copies, "COMPILE_FROM", 0)
    monkeypatch.setattr(
        copies, "_compiled", lambda *what, real=copies._compiled: real(*what) or pytest.fail()
    )
    model = convnet()
    result = advdim.attack(model, torch.rand(40, *SHAPE), device="cuda")
    assert graphs and result.success.all() and holds(model, result)
