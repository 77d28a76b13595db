"""`advdim.harden`, and the training under it."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import advdim
from advdim.errors import InputError
from advdim.training import hardening, loop
from advdim.training.examples import Examples
from advdim.training.threat import Threat
from advdim.training.trainable import trainable_copy

EPS = 0.1


def two_cues(count, seed=0):
    """Gray and oblong. The top row tells the class loudly, and all other pixels tell it faintly."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    sign = (2.0 * labels - 1).view(-1, 1, 1, 1)
    images = 0.5 + 0.02 * sign + 0.01 * torch.randn(count, 1, 6, 10, generator=generator)
    images[:, :, :1] += 0.3 * sign
    return images, labels


def fragile():
    """It sums all pixels, so it is always right, and EPS in L-infinity always fools it."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(60, 2))
    with torch.no_grad():
        model[1].weight.copy_(0.05 * torch.tensor([[-1.0], [1.0]]))
        model[1].bias.copy_(1.5 * torch.tensor([1.0, -1.0]))
    return model


def exact_robust_accuracy(model, images, labels, eps, dual):
    weight, logits = model[1].weight[1] - model[1].weight[0], model(images)
    margin = (logits[:, 1] - logits[:, 0]) * (2 * labels - 1)
    return float((margin > eps * weight.norm(dual)).float().mean())


@pytest.mark.parametrize(("norm", "eps", "dual"), [("linf", EPS, 1), ("l2", 0.7, 2)])
def test_it_finds_the_robust_cue(norm, eps, dual):
    model, test = fragile(), two_cues(100, seed=1)
    hardened = advdim.harden(model, *two_cues(200), eps=eps, norm=norm, epochs=15)
    assert exact_robust_accuracy(model, *test, eps, dual) == 0
    assert exact_robust_accuracy(hardened, *test, eps, dual) == 1


class Awkward(nn.Module):
    """Frozen, with statistics, dropout and weight normalization. It writes to its input and uses `view`."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 4, 3).requires_grad_(False), nn.BatchNorm2d(4, momentum=0.01)
        self.drop, self.out = nn.Dropout(0.1), nn.utils.spectral_norm(nn.Linear(128, 2))

    def forward(self, x):
        x -= 0.5
        return {"logits": self.out(self.drop(self.norm(self.conv(x)).relu().view(len(x), -1)))}


def test_the_original_and_the_world_stay_as_they_are():
    model, (images, labels) = Awkward(), two_cues(40)
    model(images.clone())
    model.drop.eval()
    state, pixels, random = copy.deepcopy(model.state_dict()), images.clone(), torch.get_rng_state()
    with torch.inference_mode():
        hardened = advdim.harden(model, images, labels, eps="4/255", norm="linf", epochs=30)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(images, pixels) and torch.equal(torch.get_rng_state(), random)
    assert model.training and not model.drop.training and not any(m.training for m in hardened.modules())
    assert type(hardened) is Awkward and hardened.norm.momentum == 0.01
    assert not torch.equal(hardened.conv.weight, model.conv.weight)
    for one in (model, hardened):
        assert not one.conv.weight.requires_grad and one.norm.weight.requires_grad
        assert all(p.grad is None and p.is_contiguous() for p in one.parameters())


def fragile_in_3d():
    conv, linear = nn.Conv3d(1, 2, (1, 6, 10)), fragile()[1]
    conv.load_state_dict({"weight": linear.weight.view_as(conv.weight), "bias": linear.bias})
    return nn.Sequential(nn.Unflatten(1, (1, 1)), conv, nn.Flatten())


@pytest.mark.parametrize("build", [lambda: fragile().half(), fragile_in_3d], ids=["half", "3d"])
def test_other_kinds_of_module_learn_too(build):
    model, (images, labels) = build(), two_cues(200)
    hardened = advdim.harden(model, images, labels, eps=EPS, norm="linf", epochs=15)
    worst = images - EPS * (2 * labels - 1).view(-1, 1, 1, 1)
    assert (fragile()(worst).argmax(1) != labels).all()
    assert (hardened(worst).argmax(1) == labels).all()
    for new, old in zip(hardened.parameters(), model.parameters(), strict=True):
        assert new.requires_grad and old.grad is None and not torch.equal(new, old.float())


def test_every_form_of_the_images_gives_the_same_model():
    images, labels = two_cues(20)
    levels = (images * 255).round().byte()
    data = TensorDataset(levels / 255, labels)
    forms = [(levels / 255, labels), (levels.numpy(), labels.tolist()), (data,), (DataLoader(data, 7),)]
    first, *others = (
        advdim.harden(fragile(), *form, eps=0.5, norm="l2", epochs=2)[1].weight for form in forms
    )
    assert all(torch.allclose(first, other, atol=1e-6) for other in others)


def test_a_class_that_mirroring_would_change_is_kept():
    """The left half is bright, or the right, or neither."""
    labels = torch.arange(150) % 3
    images = (torch.arange(8) // 4 == labels[:, None]).float().view(-1, 1, 1, 8).expand(-1, 1, 8, 8)
    model, options = nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), {"eps": 0.1, "norm": "l2", "epochs": 20}
    plain, mirrored = (
        nn.functional.cross_entropy(
            advdim.harden(model, images, labels, mirror=mirror, **options)(images[:2]), labels[:2]
        )
        for mirror in (False, True)
    )
    assert plain < 0.35 and mirrored > 0.6


def test_a_rare_class_is_not_given_up():
    """At this budget the rare class can hardly be robust, so plain training never says it."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.tensor([0] * 300 + [1] * 300 + [2] * 20)
    centers = torch.tensor([[0.3, 0.3], [0.7, 0.3], [0.3, 0.45]]).repeat_interleave(8, 1).view(3, 1, 4, 4)
    images = centers[labels] + 0.02 * torch.randn(len(labels), 1, 4, 4, generator=generator)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    hardened = advdim.harden(model, images, labels, eps=0.05, norm="linf", epochs=20, learning_rate=0.05)
    right = hardened(images).argmax(1) == labels
    assert all(right[labels == label].float().mean() > 0.9 for label in range(3))


def test_a_model_that_ends_up_saying_one_class_is_an_error():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(60, 8), nn.ReLU(), nn.Linear(8, 2))
    with pytest.raises(InputError, match="to every image"):
        advdim.harden(model, *two_cues(100), eps=EPS, norm="linf", epochs=3, learning_rate=10)


class Detached(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)).detach()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        (lambda: lambda x: x.mean((2, 3)), {}, "Only a torch.nn.Module"),
        (lambda: torch.ao.quantization.quantize_dynamic(fragile()), {}, "int8"),
        (nn.Flatten, {}, "no PyTorch parameters"),
        (lambda: Detached(60, 2), {}, "no gradient"),
        (lambda: nn.Linear(3, 2), {}, "fails on images"),
        (fragile, {"labels": None}, "needs the class"),
        (fragile, {"labels": range(8)}, "classes 0 to 1"),
        (fragile, {"eps": 8, "norm": "linf"}, "8/255"),
        (fragile, {"norm": None}, "linf"),
        (fragile, {"eps": 0}, "above 0"),
        (fragile, {"norm": "l0"}, "l2"),
        (fragile, {"eps": None}, "Give a budget"),
        (fragile, {"sigma": 0.25, "norm": "linf"}, "Leave out norm"),
        (fragile, {"images": torch.rand(2, 1, 6, 10), "labels": [0, 1]}, "at least 3"),
    ],
)
def test_bad_input_is_named(model, change, message):
    given = dict(zip(("images", "labels"), two_cues(8), strict=True)) | {"eps": 0.5, "norm": "l2"} | change
    with pytest.raises(InputError, match=message):
        advdim.harden(model(), **given)


@given(st.sampled_from([("l2", 2, 2), ("linf", np.inf, 1)]), st.floats(0.01, 0.2), st.integers(2, 10))
def test_the_training_attack_stays_in_its_ball_and_nears_the_worst_case(norms, eps, steps):
    torch.manual_seed(0)
    (norm, order, dual), model = norms, nn.Sequential(nn.Flatten(), nn.Linear(60, 2)).requires_grad_(False)
    images, labels = torch.full((4, 1, 6, 10), 0.5), torch.zeros(4, dtype=torch.long)
    images[0] = torch.randint(2, (1, 6, 10))
    found = Threat(norm, eps).attacked(model, images, labels, steps)
    assert (found - images).flatten(1).norm(order, dim=1).max() <= eps + 1e-6
    assert found.min() >= 0 and found.max() <= 1
    weight = model[1].weight[1] - model[1].weight[0]
    assert ((found - images).flatten(1)[1:] @ weight >= 0.85 * eps * weight.norm(dual)).all()


def train(file=None):
    images, labels = two_cues(64)
    examples = Examples(images.numpy().__getitem__, labels.numpy(), torch.device("cpu"))
    with trainable_copy(fragile(), examples) as learner:
        plan = hardening.Hardening(Threat("linf", EPS), epochs=15, rate=0.01)
        return hardening.train_robustly(learner, examples, plan, file), learner.module


def test_a_short_attack_that_stops_working_is_replaced_and_a_kill_changes_nothing(monkeypatch, tmp_path):
    attacked, calls = Threat.attacked, []

    def defeated(threat, model, images, labels, steps):
        calls.append(steps)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return images if steps < 3 else attacked(threat, model, images, labels, steps)

    monkeypatch.setattr(Threat, "attacked", defeated)
    monkeypatch.setattr(loop, "SAVE_EVERY", 0)
    stop = 0
    notes, model = train()
    assert len(notes["repeated_epochs"]) == 1 and notes["attack_steps"] == 3
    assert exact_robust_accuracy(model, *two_cues(100, seed=1), EPS, 1) == 1
    uninterrupted, first_longer = len(calls), calls.index(3)
    for stop in (first_longer - 2, first_longer + 2):  # inside the epoch that collapses, and its repeat
        calls.clear()
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / str(stop))
        again, resumed = train(tmp_path / str(stop))
        assert again == notes and torch.equal(resumed[1].weight, model[1].weight)
        assert len(calls) <= uninterrupted + 3
