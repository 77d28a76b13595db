"""Each figure that is reported has been challenged, in whatever parts its job was done."""

import numpy as np
import pytest
import torch
from digits import digits, long_attack, network
from PIL import Image
from releases import blank_figures, unmet  # noqa: F401
from torch import nn
from torch.utils.data import TensorDataset

import advdim
from advdim.attacks import runner
from advdim.attacks.strategy import challenge, efforts, tactics
from advdim.attacks.strategy.efforts import EFFORTS
from advdim.jobs import attacking
from advdim.models.jpeg import JPEG

pytestmark = pytest.mark.usefixtures("blank_figures")


class Trapdoors(nn.Module):
    """The gradient leads the long way, across all pixels. A few images have a short way, which it hides.

    The long way grows with the darkness of an image. The second pixel says if the first opens a door.
    """

    classes, channels = ("dark", "light"), 1

    def forward(self, x):
        flat = x.flatten(1)
        door = ((flat[:, 0] - 0.5).abs() - 0.02).relu() * (flat[:, 1] - 0.9).mul(100).clamp(0, 1)
        score = flat[:, 2:].mean(1) - 0.9 + 2 * door
        return torch.stack([-score, score], 1)


def trapdoors(count, ranks):
    """Images in rising order of the long way, and their least distances. Those at `ranks` have a trapdoor."""
    levels = torch.linspace(200, 90, count).round() / 255
    images = levels.view(-1, 1, 1, 1).repeat(1, 1, 4, 4)
    images[:, 0, 0, 0], images[:, 0, 0, 1] = 128 / 255, 0
    images[ranks, 0, 0, 1] = 1
    least = (0.9 - levels) * 14**0.5
    least[ranks] = (0.9 - levels[ranks]) / 2 + 0.02
    return images, least


@pytest.fixture
def no_samples(monkeypatch):
    """So that only the figures can bring an image into the challenge."""
    monkeypatch.setattr(challenge, "sample_of", lambda rows, key, count: rows[:0])


@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize("rate", [0.5, 0.9])
def test_the_images_that_decide_a_quantile_are_attacked_again(rate, in_chunks, no_samples, monkeypatch):
    if in_chunks:
        monkeypatch.setattr(runner, "chunk_size", lambda dimension, device: 12)
    decider = round(40 * rate) - 1
    images, least = trapdoors(40, [decider])
    result = advdim.attack(Trapdoors(), images, eps=100, norm="l2")
    assert result.distance[decider] < 1.05 * least[decider]
    assert result.distance_at(rate).value == pytest.approx(float(least.sort().values[decider]), rel=0.01)
    assert result.audit["settled"] and not result.loose


def test_shards_end_in_a_challenge_of_the_whole_jobs_quantiles(no_samples, tmp_path, monkeypatch):
    monkeypatch.setattr(attacking, "CPU_SHARD", 12)
    images, least = trapdoors(40, [35])
    options = {"allow_chance": True, "eps": 100, "norm": "l2", "save_examples": True}
    run = advdim.measure(Trapdoors(), images, out=tmp_path / "run", **options)
    rows = run.samples.sort_values("distance")
    assert len(rows) == 40 and not rows["loose"].any()
    np.testing.assert_allclose(rows["distance"], least.sort().values, rtol=0.05)
    saved = torch.tensor(np.stack([Image.open(run.folder / name) for name in rows["example"]])) / 255
    changes = torch.cdist(saved.flatten(1), images.flatten(1)).amin(1)
    assert (changes <= torch.tensor(rows["distance_8bit"].to_numpy()) + 1e-5).all()
    assert changes[rows["distance"].sub(float(least[35])).abs().argmin()] < 1.1 * least[35]


def test_the_quantile_of_each_target_is_challenged(no_samples, tmp_path):
    images, least = trapdoors(40, [35])
    run = advdim.measure(Trapdoors(), images, out=tmp_path / "run", allow_chance=True, targets="all")
    aimed = run.samples[run.samples["target"] == 1]
    np.testing.assert_allclose(np.sort(aimed["distance"]), least.sort().values, rtol=0.05)


def test_quick_effort_stops_at_its_allowance_and_says_so(monkeypatch):
    images, least = trapdoors(40, list(range(40)))
    free = advdim.attack(Trapdoors(), images, effort="quick")
    monkeypatch.setattr(challenge, "LEAST_ALLOWANCE", 0)
    monkeypatch.setitem(EFFORTS, "quick", EFFORTS["quick"]._replace(allowance=0.01))
    short = advdim.attack(Trapdoors(), images, effort="quick")
    assert short.steps.sum() < free.steps.sum() and short.distance.median() > 1.1 * least.median()
    assert short.loose


@pytest.mark.parametrize("asked", [False, True])
def test_a_budget_is_challenged_alike_by_every_entry_point(asked, no_samples, tmp_path):
    """Image 6 lies just past the budget 1/sqrt(2), and image 10 past the customary 1."""
    plain = trapdoors(40, [])[1]
    eps = 0.999 * float(plain[6]) if asked else 1.0
    hidden = int((plain > eps).nonzero()[0])
    images, least = trapdoors(40, [hidden])
    truth, options = float((least > eps).double().mean()), {"eps": eps, "norm": "l2"} if asked else {}
    assert advdim.robust_accuracy(Trapdoors(), images, eps=eps, norm="l2").value == truth
    assert advdim.attack(Trapdoors(), images, **options).robust_accuracy(eps, "l2") == truth
    run = advdim.measure(Trapdoors(), images, out=tmp_path / "run", allow_chance=True, **options)
    assert (run.samples["distance"] > eps).mean() == truth and eps in run.summary["networks"][0]["challenged"]


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("blind", [0.0, 0.25])
def test_the_quantiles_hold_against_another_seed(norm, blind):
    model, images = network(blind), digits()[0][:60]
    result = advdim.attack(model, images, norm=norm)
    for rate in (0.5, 0.9):
        eps = 0.98 * result.distance_at(rate).value
        assert 1 - advdim.robust_accuracy(model, images, eps=eps, norm=norm, seed=1).value < rate - 1e-9


def test_no_image_behind_jpeg_is_further_than_plain_pgd_finds():
    model, images = nn.Sequential(JPEG(75), network()), digits()[0][:24]
    result, plain = advdim.attack(model, images), advdim.attack(model, images, method="pgd")
    assert (result.distance <= 1.001 * plain.distance).all() and not result.loose


def test_random_search_goes_on_from_the_near_misses_of_the_gradients():
    """Each pixel has a narrow pit at the ball's edge, on a side of its own, and no gradient shows it."""
    images, sides = torch.full((6, 1, 8, 8), 0.5), torch.randn(64).sign()
    images[:, 0, 0, 0] += torch.linspace(0, 0.01, 6)

    def model(x):
        change = x.flatten(1)[:, 1:] - 0.5
        pits = (change * sides[1:] - 0.098).relu().mul(500).clamp(max=0.5).sum(1)
        margin = 0.2 * x[:, 0, 0, 0] + 1 - 0.01 * (change * sides[1:]).square().sum(1).neg() - pits / 25
        return torch.stack([margin, 0 * margin], 1)

    assert advdim.robust_accuracy(model, images, eps=0.1, norm="linf").value == 0


@pytest.mark.parametrize("seed", range(3))
def test_queries_that_beat_the_gradients_go_on_though_no_image_is_near_the_budget(seed):
    """Gradients take three quarters of the margin. The rest gives way only to a long random search."""
    images, sides = 0.5 + 1e-4 * torch.randn(6, 1, 1, 1).expand(-1, 1, 16, 16), torch.randn(256).sign()

    def model(x):
        change = (x.flatten(1) - 0.5) * sides
        in_pits = (change[:, 1:] > 0.099).float().mean(1)
        margin = 1 - 7.5 * change[:, 0] - 0.5 * in_pits**4
        return torch.stack([margin, 0 * margin], 1)

    assert advdim.robust_accuracy(model, images, eps=0.1, norm="linf", seed=seed).value == 0


def test_a_quantile_just_above_a_named_budget_does_not_hide_it_from_random_search():
    """The next figure of every image is MSE90. Five lie too far from it for the effort that it alone gets."""
    least = torch.tensor([0.1] * 55 + [0.11] * 5)
    images = 0.5 - least.view(-1, 1, 1, 1) + 1e-4 * torch.rand(60, 1, 4, 4)

    def model(x):
        brightness = x.mean((1, 2, 3))
        return torch.stack([1 - brightness, brightness], 1)

    result = advdim.attack(model, images, eps=0.08, norm="linf")
    assert result.distance.tolist() == pytest.approx(least.tolist(), rel=0.01)
    assert sum(map(len, result.audit["tactics"]["random search"])) >= 60


def test_every_model_gets_every_tactic_and_what_gains_nothing_stays_at_a_sample():
    result = advdim.attack(network(), digits()[0][:200])
    tried = {name: sum(map(len, gains)) for name, gains in result.audit["tactics"].items()}
    assert list(tried) == [tactic.name for tactic in tactics.TACTICS]
    assert all(tried[tactic.name] >= tactic.sample for tactic in tactics.TACTICS)
    assert tried["boundary walk"] <= 2 and result.findings == {}
    assert result.steps.float().median() < 30


def test_a_figure_that_is_still_falling_is_loose_and_fails_a_gate(tmp_path, monkeypatch):
    model, (images, labels) = network(blind=0.3), (part[:24] for part in digits())
    settled = advdim.attack(model, images)
    assert not settled.loose and settled.distance.median() < long_attack(model, images, None, "l2").median()
    monkeypatch.setitem(efforts.EFFORTS, "default", efforts.EFFORTS["default"]._replace(rounds=1))
    result = advdim.attack(model, images)
    assert result.loose and result.mse_at(0.9).loose and "still falling" in repr(result)
    run = advdim.measure(
        model, TensorDataset(images, labels), out=tmp_path / "run", fail_under=1e-9, allow_black_box=True
    )
    assert unmet(run) == ["settled"] and "(loose)" in run.report.read_text()


def test_quick_effort_does_less_at_a_budget():
    model, images = network(), digits()[0][:100]
    quick, default = (
        advdim.robust_accuracy(model, images, eps=0.4, norm="l2", effort=e) for e in ("quick", "default")
    )
    assert quick.steps.sum() < 0.5 * default.steps.sum() and quick.value <= default.value + 0.02
