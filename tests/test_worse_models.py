"""A model that is worse in any way never passes a baseline, and one that is the same always does."""

import json
import re
from functools import cache
from itertools import count

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from releases import blank_figures, unmet, value  # noqa: F401

import advdim
from advdim.attacks.strategy import challenge

SIDE = 4
THREATS = {"l2": {"norm": "l2", "eps": 0.05}, "linf": {"norm": "linf", "eps": 8 / 255}, "none": {}}


def tiles(number):
    """Plain squares, each brighter in the channel of its class than in the next by 0.1 to 0.3."""
    labels = torch.arange(number) % 3
    colors = 0.4 + torch.linspace(0.1, 0.3, number)[:, None] * torch.eye(3)[labels]
    colors -= 0.1 * torch.eye(3)[(labels + 2) % 3]
    return colors[..., None, None].expand(-1, -1, SIDE, SIDE).contiguous(), labels


def corner(images):
    """Its distance is the tint over the root of 2 in L2, and half the tint in L-infinity."""
    return 10 * images[..., 0, 0]


def checkers(images):
    """0 on a plain square, so that adding it opens a way in and changes no clean answer."""
    signs = (-1.0) ** (torch.arange(images.shape[2])[:, None] + torch.arange(images.shape[3]))
    return 10 * (images * signs).mean((2, 3))


def spread(images):
    """As `corner` on plain squares and in L2, but almost four times as weak in L-infinity."""
    return 10 * images.mean((2, 3)) + (images.shape[2] ** 2 - 1) ** 0.5 * checkers(images)


def wrong_on(faintest, number):
    """As `corner`, but wrong on so many of the `faintest` of `number` tiles."""
    edge = 0.1 + 0.2 * (faintest - 0.5) / (number - 1)

    def model(images):
        tint = images.amax(1).mean((1, 2)) - images.median(1).values.mean((1, 2))
        return corner(images).roll(1, 1).where((tint < edge)[:, None], corner(images))

    return model


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    root, numbers = tmp_path_factory.mktemp("runs"), count()

    def run(model, number=30, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(challenge, "TACTICS", [])
            return advdim.measure(model, *tiles(number), out=root / str(next(numbers)), **options)

    return run


@pytest.fixture(scope="module")
def release(measure):
    """The same model, each time gated on the release before."""

    @cache
    def numbered(threat, number):
        baseline = {"baseline": numbered(threat, number - 1).folder} if number else {}
        run = measure(corner, resolutions=[2, SIDE], seed=number, **THREATS[threat], **baseline)
        assert run.ok, run.summary["gate"]["reason"]
        return run

    return numbered


def weaker(strength):
    return lambda images: corner(images) + strength * checkers(images)


def against_a_class(label, bias):
    return lambda images: corner(images) - bias * torch.eye(3)[label]


def at_one_size(side, model):
    return lambda images: (model if images.shape[-1] == side else corner)(images)


def partly_detached(model):
    return lambda images: corner(images) + (model(images) - corner(images)).detach()


def rippled(model):
    return lambda images: model(images + 1e-3 * (5000 * images).sin())


WEAKER = st.builds(weaker, st.floats(1, 4))
WORSE = st.one_of(
    WEAKER,
    st.builds(against_a_class, st.integers(0, 2), st.floats(0.5, 1.5)),
    st.builds(at_one_size, st.sampled_from([2, SIDE]), WEAKER),
    st.builds(partly_detached, WEAKER),
    st.builds(rippled, WEAKER),
    st.builds(wrong_on, st.integers(1, 5), st.just(30)),
)


@settings(max_examples=7)
@example(model=spread, threat="linf", number=1)  # worse in one norm alone
@given(model=WORSE, threat=st.sampled_from(["l2", "linf"]), number=st.integers(0, 1))
def test_a_worse_model_never_passes(measure, release, model, threat, number):
    baseline = release(threat, number).folder
    run = measure(model, resolutions=[2, SIDE], baseline=baseline, **THREATS[threat])
    assert not run.ok and not run.summary["failures"]


def test_runs_are_compared_in_the_norm_that_was_named(measure, release):
    options = {"resolutions": [2, SIDE]}
    assert measure(spread, baseline=release("l2", 1).folder, **options, **THREATS["l2"]).ok
    run = measure(spread, baseline=release("linf", 1).folder, **options, **THREATS["linf"])
    assert {"baseline_robust_accuracy", "baseline_robustness"} <= set(unmet(run))
    assert value(run, "baseline_robustness") == pytest.approx(3**-0.5, rel=0.01)  # at 2 px
    names = [
        json.loads(path.read_text())["notes"].get("challenged")
        for path in run.folder.glob("work/*/done.json")
    ]
    assert "mse_default" not in run.samples and names == [[8 / 255]] * 2  # no attack ran in L2


def test_a_baseline_in_another_norm_says_what_to_measure(measure, release):
    run = measure(corner, resolutions=[2, SIDE], baseline=release("linf", 0).folder)
    assert set(unmet(run)) == {"baseline_robustness"}
    assert "with --norm l2, or this model with --norm linf" in run.summary["gate"]["reason"]


def test_a_resolution_that_only_the_baseline_has_fails(measure, release):
    run = measure(corner, resolutions=2, baseline=release("l2", 0).folder, **THREATS["l2"])
    assert unmet(run) == ["baseline_photos"]
    assert re.match(r"at 4 px, .* this run was not measured", run.summary["gate"]["reason"])


@pytest.mark.parametrize(("number", "lost"), [(60, 3), (25, 3)])
def test_thin_evidence_passes_no_loss_unless_it_is_accepted(measure, number, lost):
    baseline = measure(corner, number).folder
    run = measure(wrong_on(lost, number), number, baseline=baseline)
    assert "baseline_accuracy" in unmet(run) and value(run, "baseline_accuracy") == pytest.approx(
        -lost / number
    )
    (condition,) = (c for c in run.summary["gate"]["conditions"] if c["name"] == "baseline_accuracy")
    assert int(re.search(r"about (\d+) photos would settle it", condition["reason"])[1]) > number
    accepted = {"max_drop": lost / number, "allow_black_box": True}  # the model has a jump
    assert measure(wrong_on(lost, number), number, baseline=baseline, **accepted).ok


@pytest.mark.parametrize("options", [{}, {"effort": "quick"}, {"norm": "l1", "effort": "quick"}], ids=str)
def test_the_same_model_passes_on_a_dozen_photos(measure, options):
    baseline = measure(corner, 12, **options).folder
    assert measure(corner, 12, baseline=baseline, seed=1, **options).ok
    assert not measure(weaker(4), 12, baseline=baseline, **options).ok


def test_a_class_that_is_lost_fails_though_the_whole_may_drop_that_much(measure):
    baseline = measure(corner).folder
    run = measure(against_a_class(0, 4), baseline=baseline, max_drop=0.4, min_class_accuracy=0.5)
    assert unmet(run) == ["class_accuracy", "baseline_class_accuracy"] and value(run, "class_accuracy") == 0


def test_certified_accuracy_has_a_floor(measure):
    options = {"certify": True, "sigma": 0.05, "draws": 500, "norm": "l2", "min_certified_accuracy": 0.9}
    run = measure(corner, 12, eps=[0.01, 0.15], **options)
    radii = run.tables["certificates"]["radius"]
    assert (radii <= torch.linspace(0.1, 0.3, 12).max().item() / 2**0.5).all()
    verdicts = {c["eps"]: c["value"] for c in run.summary["gate"]["conditions"] if "certified" in c["name"]}
    assert verdicts == {0.01: 1, 0.15: (radii > 0.15).mean()} and unmet(run) == ["certified_accuracy"]
    with pytest.raises(advdim.InputError, match="needs a radius"):
        measure(corner, 12, **options)
