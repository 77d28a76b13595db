"""A network whose gradient is blind to the most useful pixels, as L-infinity training makes it."""

import numpy as np
import pytest
import torch
from digits import digits, network, ratio
from PIL import Image
from releases import blank_figures  # noqa: F401
from test_obstacles import WrongBackward
from torch import nn
from truth import assert_near, linear, optimum

import advdim
from advdim import subspaces
from advdim.attacks import runner
from advdim.attacks.attacker import Attacker
from advdim.attacks.strategy import challenge, tactics
from advdim.jobs import attacking

SHAPE, DEAD_ZONE, HIDDEN = (1, 4, 4), 0.08, 12.0


class Shortcut(nn.Module):
    """Class 0 while the mean is under 0.9, unless the first pixel leaves a dead zone around one half.

    The gradient leads the long way, across all pixels. The short way is known in closed form.
    """

    classes, channels = ("dark", "light"), 1

    def forward(self, x):
        first = ((x[:, 0, 0, 0] - 0.5).abs() - DEAD_ZONE).relu()
        score = x.flatten(1)[:, 1:].mean(1) - 0.9 + HIDDEN * first
        return torch.stack([-score, score], 1)


def shortcut(count):
    images = torch.randint(70, 130, (count, *SHAPE)) / 255
    images[:, 0, 0, 0] = 128 / 255
    way = (0.9 - images.flatten(1)[:, 1:].mean(1)) / HIDDEN + DEAD_ZONE - 0.5 / 255
    return images, way


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target": 1},
        {"norm": "linf"},
        {"norm": "l1"},
        {"quantize": True},
        {"subspace": subspaces.patch(SHAPE, 3, top=0, left=0)},
        {"subspace": subspaces.dct(SHAPE, 16)},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_audit_finds_a_way_that_the_gradient_hides(options):
    images, way = shortcut(20)
    result = advdim.attack(Shortcut(), images, **options)
    # In the patch, the long way does not reach the boundary at all.
    assert result.audit["settled"] and 20 in (result.findings.get("audit"), result.findings.get("no_room"))
    assert ratio(result.distance, way) < 1.06 and (result.distance < 1.2 * way).all()
    assert "An audit searched" in repr(result)


def test_the_audit_works_in_l0():
    assert advdim.attack(Shortcut(), shortcut(20)[0], norm="l0").distance.eq(1).all()


def test_the_answer_does_not_hang_on_the_seed_or_the_batch():
    model, images = network(blind=0.3), digits()[0][:16]
    results = [advdim.attack(model, images, seed=seed).distance for seed in range(3)]
    results.append(torch.cat([advdim.attack(model, few).distance for few in images.split(4)]))
    assert all(abs(ratio(distance, results[0]) - 1) < 0.05 for distance in results)


def test_one_image_is_searched_from_every_start():
    images, way = shortcut(1)
    assert advdim.attack(Shortcut(), images).distance < 1.1 * way


def test_later_chunks_get_what_gained_on_the_first(monkeypatch):
    monkeypatch.setattr(challenge, "FAR_OUT", torch.inf)
    monkeypatch.setattr(runner, "chunk_size", lambda dimension, device: 10)
    images, way = shortcut(30)
    result = advdim.attack(Shortcut(), images, eps=100, norm="l2")  # no image is near a budget
    assert result.findings["audit"] == 30 and (result.distance < 1.2 * way).all()


def test_shards_share_one_audit_and_the_page_gives_it(tmp_path, monkeypatch):
    monkeypatch.setattr(attacking, "CPU_SHARD", 10)
    images, way = shortcut(23)
    (tmp_path / "photos").mkdir()
    for index, image in enumerate(images):
        Image.fromarray((image[0] * 255).round().numpy().astype(np.uint8)).save(
            tmp_path / f"photos/{index:02}.png"
        )
    run = advdim.measure(Shortcut(), tmp_path / "photos", out=tmp_path / "run", allow_chance=True)
    (about,) = run.summary["networks"]
    assert len(about["audits"]) == 1 and about["findings"]["audit"] == 23
    assert (run.samples.sort_values("file")["distance"].to_numpy() < 1.2 * way.numpy()).all()
    assert "An audit searched" in run.report.read_text()


@pytest.mark.parametrize("kind", ["decoy", "missing branch", "no_grad", "backward"])
def test_finite_differences_find_a_wrong_gradient(kind):
    decoy, real, images = linear(classes=2), linear(classes=2), 0.45 + 0.1 * torch.rand(4, 3, 4, 4)
    half = (torch.arange(4) < 2).float()

    def model(x):
        if kind == "decoy":
            path = 0.3 * real(x) + decoy(x)
            return real(x).detach() + path - path.detach()
        if kind == "no_grad":
            with torch.no_grad():
                rest = x * (1 - half)
            return real(x * half + rest)
        return real(WrongBackward.apply(x) if kind == "backward" else x * half + x.detach() * (1 - half))

    result = advdim.attack(model, images)
    assert "wrong_gradient" in result.findings
    assert_near(result.distance, optimum(real, images), 0.01)


def test_a_wrong_gradient_that_cannot_be_repaired_is_called_loose():
    real = linear((3, 20, 20), classes=2)
    result = advdim.attack(lambda x: real(WrongBackward.apply(x)), torch.rand(2, 3, 20, 20), effort="quick")
    assert "misleading" in result.findings and result.loose


def test_random_search_alone_finds_the_hidden_way(monkeypatch):
    only = [
        tactics.REFINE._replace(run=lambda *_: None),
        *(t for t in tactics.TACTICS if t.name == "random search"),
    ]
    monkeypatch.setattr(challenge, "TACTICS", only)
    monkeypatch.setattr(challenge, "REFINE", only[0])
    images, way = shortcut(3)
    result = advdim.attack(Shortcut(), images, norm="linf")
    assert "spot_check" in result.findings and (result.distance < 1.1 * way).all()


def test_another_method_that_random_search_outdoes_is_loose(tmp_path):
    options = {"allow_chance": True, "eight_bit": False, "method": "pgd"}
    run = advdim.measure(Shortcut(), shortcut(3)[0], out=tmp_path / "run", **options)
    assert "outdone" in run.summary["networks"][0]["findings"] and run.samples["loose"].all()


def test_a_kink_at_the_probe_is_not_taken_for_a_wrong_gradient():
    """There, central differences agree with each other and not with the true, one-sided gradient."""
    images, slope, kink = torch.rand(4, 3, 20, 20), torch.randn(1200), 3 * torch.randn(1200)
    probe = Attacker(lambda x: x.mean((2, 3)), images[:1], attacks=4).diagnosis.probe[0]

    def model(x):
        margin = (x - 0.5).flatten(1) @ slope + ((x - probe).flatten(1) @ kink + 1e-4).abs()
        return torch.stack([margin, -margin], 1)

    assert not {"misleading", "wrong_gradient"} & set(advdim.attack(model, images).findings)
