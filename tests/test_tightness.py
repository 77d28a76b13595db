"""The default search on nonlinear networks, against a long run of an independent attack."""

from functools import cache

import pytest
import torch
from digits import digits, long_attack, network, ratio

import advdim
from advdim.attacks.strategy import challenge, efforts

# Over the independent attack's geometric mean: untargeted, and targeted. It is weak in L0.
LIMITS = {"l2": (1.015, 1.015), "linf": (1.025, 1.025), "l1": (1.05, 1.02), "l0": (0.54, 0.87)}
CASES = [(norm, targeted) for norm in LIMITS for targeted in (False, True)]


@cache
def problem(norm, targeted):
    model, images = network(), digits()[0][: 64 if targeted else 32]
    target = (model(images).argmax(1) + 3) % 10 if targeted else None
    return model, images, target, long_attack(model, images, target, norm)


def looseness(norm, targeted, **options):
    model, images, target, reference = problem(norm, targeted)
    return ratio(advdim.attack(model, images, target=target, norm=norm, **options).distance, reference)


@pytest.mark.parametrize(("norm", "targeted"), CASES)
def test_the_default_is_as_tight_as_a_long_independent_attack(norm, targeted):
    assert looseness(norm, targeted) < LIMITS[norm][targeted]


@pytest.fixture
def weakened(monkeypatch):
    monkeypatch.setitem(efforts.EFFORTS, "default", efforts.EFFORTS["default"]._replace(steps=0.1, rivals=0))


@pytest.mark.parametrize(("norm", "targeted"), CASES)
def test_a_weakened_search_would_be_noticed(norm, targeted, weakened, monkeypatch):
    """The challenge would repair it, so it is taken out too."""
    monkeypatch.setattr(challenge, "TACTICS", [])
    assert looseness(norm, targeted) > LIMITS[norm][targeted]


def test_the_challenge_repairs_a_weakened_search(weakened):
    assert looseness("l2", False) < LIMITS["l2"][0]


@pytest.mark.parametrize("targeted", [False, True])
def test_quick_is_within_a_tenth_and_thorough_no_looser(targeted):
    default = looseness("l2", targeted)
    assert looseness("l2", targeted, effort="quick") < 1.1 * default
    assert looseness("l2", targeted, effort="thorough") < 1.001 * default


@pytest.mark.parametrize("targeted", [False, True])
def test_8_bit_examples_lose_little_where_changes_span_many_levels(targeted):
    assert looseness("l2", targeted, quantize=True) < 1.04


def test_two_calls_give_the_same_rows():
    model, images = network(), digits()[0][:12]
    first, second = (advdim.attack(model, images) for _ in range(2))
    assert torch.equal(first.adversarial, second.adversarial) and torch.equal(first.steps, second.steps)
