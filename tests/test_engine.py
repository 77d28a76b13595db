import copy

import pytest
import torch
from truth import convnet

import advdim
from advdim.attacks import acceleration, engine
from advdim.attacks.attacker import Attacker
from advdim.attacks.constraints import Constraints


def distances(model, images, **engine_settings):
    attacker = Attacker(model, images, attacks=len(images))
    vars(attacker.engine).update(engine_settings)
    logits = attacker.logits(images)
    goal = (logits.argmax(1), torch.zeros(len(images), dtype=torch.bool))
    return attacker.run(images, *goal, logits=logits, method="auto", constraints=Constraints()).distance


def test_the_callers_model_and_settings_come_back_untouched():
    model, images = convnet().train(), torch.rand(4, 3, 12, 12)
    model[0].weight.requires_grad_(False)
    expected = advdim.attack(copy.deepcopy(model).eval(), images).distance
    before = copy.deepcopy(model.state_dict())

    def settings():
        return (
            torch.backends.cudnn.allow_tf32,
            torch.get_float32_matmul_precision(),
            torch.get_rng_state().tolist(),
        )

    world = settings()
    for wrapped in (model, lambda x: model(x)):
        torch.testing.assert_close(advdim.attack(wrapped, images).distance, expected, rtol=0.02, atol=0)
        assert all(module.training for module in model.modules()) and settings() == world
        assert all(value.equal(before[name]) for name, value in model.state_dict().items())
        assert [p.requires_grad for p in model.parameters()][:2] == [False, True]
        assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_context_does_not_matter(context):
    model, images = convnet(), torch.rand(3, 3, 12, 12)
    expected = advdim.attack(model, images).distance
    with context():
        assert advdim.attack(model, images.clone()).distance.equal(expected)


def test_fixed_slots_and_replayed_steps_give_the_same_distances(monkeypatch):
    """The path that a GPU takes, with a stand-in for the recording itself."""
    model, images, recordings = convnet(), torch.rand(16, 3, 12, 12), []
    monkeypatch.setattr(engine, "record", lambda warm_up, work, device: recordings.append(warm_up()) or work)
    expected = distances(model, images, slots=3)
    torch.testing.assert_close(
        distances(model, images, slots=3, fixed_shape=True, graphs=True), expected, rtol=0.01, atol=0
    )
    assert len(recordings) == 1


def test_a_model_that_cannot_be_recorded_still_runs(monkeypatch):
    def refuse(*_):
        raise RuntimeError("called a synchronizing operation")

    monkeypatch.setattr(engine, "record", refuse)
    assert (
        distances(convnet(), torch.rand(12, 3, 12, 12), slots=2, fixed_shape=True, graphs=True)
        .isfinite()
        .all()
    )


def test_a_search_in_reduced_precision_lands_in_float32(monkeypatch):
    model, images = convnet(), torch.rand(8, 3, 12, 12)
    expected = advdim.attack(model, images).distance
    thorough = advdim.attack(model, images, effort="thorough").distance
    monkeypatch.setattr(acceleration, "_reduced_precision", lambda device: torch.bfloat16)
    monkeypatch.setattr(acceleration, "REDUCE_FROM", 0)
    monkeypatch.setattr(acceleration, "_remembered", lambda key, trial: 1.0 if "half" in key else 2.0)
    assert Attacker(model, images, attacks=8).fast.precision == "bfloat16"
    result = advdim.attack(model, images)
    assert (model(result.adversarial).argmax(1) != result.prediction).all()
    assert (result.distance / expected).log().mean() < 0.03
    assert advdim.attack(model, images, effort="thorough").distance.equal(thorough)

    # Next to the boundary, the error of bfloat16 is larger than the margin.
    near = torch.lerp(result.adversarial, images, 0.02)
    again = advdim.attack(model, near)
    assert not again.findings and (again.distance < 0.05 * result.distance).all()


def test_a_long_job_is_compiled_and_survives_a_failing_compiler(monkeypatch, tmp_path):
    def broken(model, **_):
        def run(images):
            raise RuntimeError("no compiler")

        calls.append(model)
        return run

    calls = []
    monkeypatch.setenv("ADVDIM_CACHE", str(tmp_path))
    monkeypatch.setattr(torch, "compile", broken)
    attacker = Attacker(convnet(), torch.rand(1, 3, 12, 12), attacks=10**9)
    assert not attacker.fast.compiled and len(calls) == 1


def test_a_slightly_wrong_copy_is_not_compiled(monkeypatch):
    def misfolded(model, probe, dtype):
        return lambda images: 1.01 * model(images)

    model, images = convnet(), torch.rand(2, 3, 12, 12)
    monkeypatch.setattr(acceleration, "_folded", misfolded)
    monkeypatch.setattr(acceleration, "_reduced_precision", lambda device: None)
    monkeypatch.setattr(acceleration, "_remembered", lambda key, trial: 1 if "compiled float32" in key else 9)
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    fast = Attacker(model, images, attacks=10**9).fast
    assert fast.compiled
    torch.testing.assert_close(fast.model(images), model(images))


def test_folding_keeps_the_outputs_or_is_dropped():
    class Shortcut(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = convnet()

        def forward(self, x):
            raw = self.net[0](x)
            return self.net[2:](self.net[1](raw) + 5 * raw)

    images = torch.rand(4, 3, 12, 12)
    for model, folds in ((convnet(), True), (Shortcut().eval(), False)):
        attacker = Attacker(model, images, attacks=4)
        assert (attacker.fast.model.__qualname__ == "_fast.<locals>.logits") == folds
        torch.testing.assert_close(attacker.fast.model(images), model(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("most", [1, 3])
def test_running_out_of_memory_shrinks_the_batch(most):
    net, images = convnet(), torch.rand(7, 3, 12, 12)

    def model(x):
        if len(x) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return net(x)

    torch.testing.assert_close(
        advdim.attack(model, images).distance, advdim.attack(net, images).distance, rtol=0.02, atol=0
    )
