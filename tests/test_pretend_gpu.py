"""The pretend GPU catches what a real one would. Otherwise the tests that pass on it would show nothing."""

import pytest
import torch
from pretend_gpu import pretend_gpu
from truth import convnet

import advdim
from advdim.attacks.algorithms.search import Search


@pytest.fixture
def machine():
    """Each test here breaks a rule on purpose."""
    with pretend_gpu() as machine:
        yield machine
        machine.violations.clear()


def attack_with(planted, monkeypatch):
    update = Search.update

    def faulty(rule, model, constraints, state):
        planted(state.problem.x)
        update(rule, model, constraints, state)

    monkeypatch.setattr(Search, "update", faulty)
    advdim.attack(convnet(), torch.rand(4, 3, 12, 12), effort="quick", device="cuda")


def recorded(work, stream, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool)
        work()
        graph.capture_end()
    return graph


def test_a_cpu_tensor_in_a_step_is_caught(machine, monkeypatch):
    with pytest.raises(RuntimeError, match="same device, but add found cpu and cuda:0"):
        attack_with(lambda x: x + torch.zeros(x.shape), monkeypatch)


WAITS = {
    "a value": lambda x: x.max().item(),
    "a branch": lambda x: 1 if x.any() else 0,
    "a mask": lambda x: x[x > 0.5],
    "a copy to the host": lambda x: x.cpu(),
    "a copy from it": lambda x: torch.tensor([1.0], device=x.device),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_in_a_step_fails_the_test_although_the_attack_goes_on(wait, unchallenged, monkeypatch):
    with pytest.raises(AssertionError, match="when stream is capturing"), pretend_gpu():
        attack_with(WAITS[wait], monkeypatch)


def test_two_cards_do_not_mix_and_numpy_reads_neither(machine):
    first = torch.ones(2, device="cuda")
    second = first.to("cuda:1")
    assert (first[:1].device.index, (2 * second).device.index) == (0, 1)
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        first + second
    with pytest.raises(RuntimeError, match="numpy"):
        first.numpy()


def test_a_card_holds_only_so_much(machine):
    machine.cards[0].capacity = 1000
    held = torch.zeros(200, device="cuda")
    assert torch.cuda.mem_get_info()[0] == 200
    with pytest.raises(torch.OutOfMemoryError):
        held + 1
    del held
    assert torch.cuda.memory_allocated() == 0


def test_a_graph_computes_only_when_replayed_and_runs_no_python(machine):
    total, steps = torch.zeros(1, device="cuda"), [1.0]
    graph = recorded(lambda: total.copy_(total + steps[0]), torch.cuda.Stream())
    assert total == 0
    steps[0] = 100.0
    graph.replay()
    graph.replay()
    assert total == 2


def test_a_graph_dies_with_its_sibling_and_a_pool_with_its_last_graph(machine):
    values, stream, pool = torch.zeros(1, device="cuda"), torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    first, second = (recorded(values.zero_, stream, pool) for _ in range(2))
    del first
    with pytest.raises(RuntimeError, match="freed with another graph"):
        second.replay()
    second.reset()
    with pytest.raises(RuntimeError, match="no live graph"):
        recorded(values.zero_, stream, pool)
