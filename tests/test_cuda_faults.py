"""What goes wrong on GPUs. These tests set a card's state, so they use the pretend one on any machine."""

import pickle
import threading
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pretend_gpu import pretend_gpu
from pretend_gpu.graphs import Graph
from test_cuda import SHAPE, Reader, holds, quick_attack
from truth import convnet

import advdim
from advdim.analysis import volumes
from advdim.attacks import attacker
from advdim.attacks.algorithms.search import Search
from advdim.attacks.engine.graphs import Graphs, recordable
from advdim.attacks.engine.queue import Engine
from advdim.attacks.judging.results import Results
from advdim.attacks.runner import Chunks, Runner
from advdim.attacks.speedups import copies, folding
from advdim.attacks.strategy.challenge import Challenge
from advdim.jobs import cluster
from advdim.jobs.execution import execute
from advdim.jobs.job import Job
from advdim.models.contract import Classifier
from advdim.smoothing.votes import Voting
from advdim.training.adversarial import Recipe
from advdim.training.examples import Examples
from advdim.training.finetune import finetune

GPU = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def machine():
    with pretend_gpu() as machine:
        yield machine


@pytest.fixture
def card(machine):
    return machine.cards[0]


def test_a_model_and_its_images_may_be_on_different_cards(unchallenged):
    model, images = convnet().cuda(), torch.rand(6, *SHAPE, device="cuda")
    first = advdim.attack(model, images, effort="quick")
    second = advdim.attack(model.to("cuda:1"), images, effort="quick")
    assert second.adversarial.device == GPU and second.adversarial.equal(first.adversarial)


def test_no_graph_is_left_for_the_garbage_collector(unchallenged, monkeypatch):
    made, record = [], Graphs.record
    monkeypatch.setattr(Graphs, "record", lambda *what: made.append(record(*what)) or made[-1])
    quick_attack(convnet(), torch.rand(6, *SHAPE))
    assert made and not any(graph.recorder for graph in made)


def test_the_end_of_one_job_spares_the_graphs_of_another():
    total, outer, inner = torch.zeros(1, device=GPU), Graphs(), Graphs()
    with outer.kept():
        graph = outer.record(lambda: total.add_(1), GPU)
        with inner.kept():
            inner.record(total.zero_, GPU)
        graph.replay()
    assert total == 1


def test_a_search_for_waits_raises_in_no_other_thread(machine):
    finished = []

    def in_another_thread():
        thread = threading.Thread(target=lambda: finished.append(machine.wait_for_host()))
        thread.start()
        thread.join()

    recordable(in_another_thread, GPU)
    assert finished


def test_a_model_that_cannot_be_recorded_still_runs(unchallenged, monkeypatch, caplog):
    def refuse(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Graph, "capture_begin", refuse)
    with caplog.at_level("INFO", "advdim"):
        assert quick_attack(convnet(), torch.rand(6, *SHAPE)).success.all()
    assert caplog.text.count("CUDA graphs were skipped: operation not permitted") == 1


@pytest.fixture
def run_out_in(card, monkeypatch):
    return lambda owner, name: monkeypatch.setattr(owner, name, card.run_out_in(getattr(owner, name)))


PLACES = {
    "a batch of the diagnosis": (Engine, "map"),
    "the clean images": (attacker.Attacker, "logits"),
    "the folded copy": (folding, "folded"),
    "the halved copy": (folding, "halved"),
    "a step": (Search, "update"),
    "a recording": (Graphs, "record"),
    "a chunk": (Results, "__init__"),
    "verification": (Results, "offer"),
    "the results": (Runner, "keep"),
}


@pytest.mark.parametrize("place", PLACES)
def test_an_attack_recovers_from_running_out_of_memory(place, card, run_out_in, unchallenged, monkeypatch):
    monkeypatch.setattr(copies, "HALVE_FROM", 0)
    model, images = convnet(), torch.rand(6, *SHAPE)
    run_out_in(*PLACES[place])
    result = quick_attack(model, images.cuda())
    assert card.failures and result.success.all() and holds(model, result) and not result.findings
    changes = result.adversarial.cpu() - images
    torch.testing.assert_close(result.distance.cpu(), changes.flatten(1).norm(dim=1))


def test_graphs_go_on_after_memory_ran_out_in_the_first(machine, card, unchallenged, monkeypatch):
    replayed, replay = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: replayed.append(replay(graph)))
    card.refuses = lambda size: machine.capturing and not card.failures
    assert quick_attack(convnet(), torch.rand(6, *SHAPE)).success.all() and card.failures and replayed


def test_robust_accuracy_recovers_in_its_challenge(card, run_out_in):
    model, images = convnet(), torch.rand(6, *SHAPE)
    run_out_in(Challenge, "run")
    score = advdim.robust_accuracy(model, images, eps=0.1, norm="l2", effort="quick", device="cuda")
    assert card.failures and (model(score.adversarial).argmax(1) == model(images).argmax(1)).equal(
        score.robust
    )


@pytest.mark.parametrize("count", [1, 3])
def test_certificates_recover(count, card, run_out_in):
    model, images = convnet(), torch.rand(count, *SHAPE)
    run_out_in(Voting, "noisy")
    found = advdim.certify(model, images, sigma=1e-7, draws=100, device="cuda")
    assert card.failures and found.prediction.equal(model(images).argmax(1)) and (found.draws == 200).all()


def test_a_card_that_fills_up_during_a_job_gives_smaller_chunks(card, unchallenged, monkeypatch):
    model, images, run = convnet(), torch.rand(40, *SHAPE), Runner.run

    def on_a_full_card(runner):
        card.refuses = lambda size: size > images[:32].nbytes  # a batch of 16 fits, with its activations
        run(runner)
        assert runner.chunks.size < len(images)

    monkeypatch.setattr(Runner, "run", on_a_full_card)
    result = quick_attack(model, images)
    assert result.success.all() and holds(model, result)


@pytest.mark.parametrize("job", [quick_attack, partial(advdim.certify, device="cuda")])
def test_a_card_with_no_room_at_all_gives_pytorchs_error(job, card, monkeypatch):
    start = Chunks.__init__

    def and_fill_the_card(*what):
        start(*what)
        card.capacity = 0

    monkeypatch.setattr(Chunks, "__init__", and_fill_the_card)
    with pytest.raises(torch.OutOfMemoryError):
        job(convnet(), torch.rand(3, *SHAPE))


def test_pytorchs_own_cache_counts_as_free(card):
    card.cached = card.capacity
    assert torch.cuda.mem_get_info()[0] == 0
    volumes.check_memory(1000, GPU)
    card.cached, card.capacity = 0, 2**20
    with pytest.raises(advdim.InputError, match="GiB are free"):
        volumes.check_memory(1000, GPU)


def tuned(network, head, recipe, folder):
    network.get_classifier = lambda: head
    pixels = np.random.default_rng(0).integers(256, size=(12, *SHAPE), dtype=np.uint8)
    examples, model = Examples(pixels.__getitem__, np.arange(12) % 3, GPU), Classifier(network, classes="abc")
    options = {"epochs": 1, "further": False, "rate": None, "seed": 0, "progress_file": folder / "progress"}
    return finetune(model, examples, examples, recipe=recipe, **options)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)])
def test_fine_tuning_uses_bfloat16_only_on_a_card_that_has_it(capability, dtype, card, tmp_path):
    card.capability, network, seen = capability, convnet(3), set()
    network[0].register_forward_hook(lambda _, x, y: seen.add(y.dtype) if y.requires_grad else None)
    tuned(network, network[-1], None, tmp_path)
    assert seen == {dtype}


def test_a_recurrent_backbone_is_trained_adversarially(tmp_path):
    network = Reader()
    assert tuned(network, network.head, Recipe(), tmp_path)["best_epoch"] == 1


class Processes:
    """Stands in for Ray. Each worker runs here, and a new one finds the card working, as a process would."""

    cloudpickle = SimpleNamespace(dumps=lambda jobs: jobs)
    exceptions = SimpleNamespace(RayError=ConnectionError)

    def __init__(self, card):
        self.card, self.killed = card, []

    def nodes(self):
        return [{"NodeID": "only", "Alive": True, "Resources": {"CPU": 1, "GPU": 1}}]

    def put(self, value):
        return value

    def remote(self, **needs):
        return lambda kind: SimpleNamespace(remote=lambda: self.worker(kind()))

    def worker(self, inner):
        def work(*arguments):
            (answer := Future()).set_result(inner.work(*arguments))
            return answer

        def settle(*_):
            (answer := Future()).set_result(None)
            return answer

        return SimpleNamespace(settle=SimpleNamespace(remote=settle), work=SimpleNamespace(remote=work))

    def wait(self, answers):
        return answers[-1:], answers[:-1]

    def get(self, answer):
        return answer.result()

    def kill(self, worker):
        self.killed.append(worker)
        self.card.fatal_error = None


@pytest.fixture
def jobs(card, tmp_path):
    """The first fails as any job may, the second takes the GPU down, and the third is sound."""
    held = torch.ones(1, device=GPU)

    def failing(folder):
        raise RuntimeError("an ordinary error")

    def fatal(folder):
        card.fatal_error = "an illegal memory access was encountered"
        return sound(folder)

    def sound(folder):
        return {"sum": float(held.sum())}

    return [Job(work.__name__, tmp_path / work.__name__, work) for work in (failing, fatal, sound)]


def test_a_worker_that_lost_its_gpu_is_replaced(jobs, card, monkeypatch):
    monkeypatch.setattr(pickle, "loads", lambda jobs: jobs)
    ray = Processes(card)
    failures = execute(jobs, cluster.RayPool(ray, GPU))
    assert list(failures) == ["failing", "fatal"] and "illegal memory access" in failures["fatal"]
    assert len(ray.killed) == 1 + cluster.RETRIES


def test_a_process_that_lost_its_gpu_tries_no_later_job(jobs):
    failures = execute(jobs)
    assert "ordinary error" in failures["failing"] and "illegal memory access" in failures["fatal"]
    assert "Not tried, since the GPU failed in 'fatal'" in failures["sound"]
