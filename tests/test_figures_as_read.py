"""Figures mean what a reader takes them to mean: budgets, random models, copies, labels and samples."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import truth
from releases import Colors, blank_figures, measure  # noqa: F401
from scipy.stats import binomtest, norm
from torch.utils.data import TensorDataset

import advdim
from advdim.analysis.budgets import right_chances, robust_chances
from advdim.data.decoding import inspected
from advdim.data.ladder import build_ladder
from advdim.data.listing import list_images

pytestmark = pytest.mark.usefixtures("unchallenged")


def tinted(count):
    """Images that `Colors` gets right with room to spare, and their labels."""
    labels = torch.arange(count) % 3
    return 0.3 + 0.1 * torch.rand(count, 3, 4, 4) + 0.3 * torch.eye(3)[2 - labels, :, None, None], labels


@pytest.mark.parametrize("name", ["attack", "robust_accuracy", "harden", "measure", "run_harden"])
@pytest.mark.parametrize(
    ("budget", "words"), [({"eps": 0.03}, "needs its norm"), ({"eps": 0, "norm": "linf"}, "above 0")]
)
def test_a_budget_names_its_norm_and_is_above_zero(name, budget, words):
    with pytest.raises(advdim.InputError, match=words):
        getattr(advdim, name)(Colors(), *tinted(6), **budget)


def test_so_does_a_budget_that_is_read_from_a_result():
    result = advdim.attack(Colors(), *tinted(6))
    assert result.robust_accuracy(0.03, "l2") == 1
    for named, words in ((None, "needs its norm"), ("linf", "distances are in l2")):
        with pytest.raises(advdim.InputError, match=words):
            result.robust_accuracy(0.03, named)


def slips(per_batch):
    """Right in 70% of calls. In the others it names the next class."""

    def model(x):
        logits = Colors()(x)
        return logits.where(torch.rand(1 if per_batch else len(x), 1) < 0.7, logits.roll(1, 1))

    return model


def test_a_random_models_accuracy_is_what_one_call_gets_even_if_it_draws_once_for_a_batch():
    score = advdim.robust_accuracy(slips(per_batch=True), *tinted(30), eps=0.001, norm="linf", effort="quick")
    assert score.clean.value == pytest.approx(0.7, abs=0.09)
    assert 0.5 < score.value <= score.clean.value and score.chance.mean() == pytest.approx(score.value)


@pytest.mark.parametrize("function", [advdim.robust_accuracy, advdim.attack])
def test_an_attack_lowers_the_chance_of_one_call_before_it_turns_the_majority(function):
    plain, images, sigma = truth.linear(classes=2), torch.rand(24, 3, 4, 4) / 2 + 0.25, 0.1
    normal = plain[1].weight.diff(dim=0).detach().view(1, 3, 4, 4)
    lead = plain(images).detach().diff().view(-1, 1, 1, 1) / normal.norm()
    images, labels = images + (0.3 - lead) * normal / normal.norm(), [1] * 24  # 0.3 from the boundary

    def model(x):
        return plain(x + sigma * torch.randn_like(x))

    budgets = [0.1, 0.25, 0.35, 0.6]
    found = function(model, images, labels, eps=budgets, norm="l2", effort="quick")
    values = [
        found.robust_accuracy(eps) if function is advdim.attack else found[eps].value for eps in budgets
    ]
    assert values == pytest.approx([norm.cdf((0.3 - eps) / sigma) for eps in budgets], abs=0.1)
    if function is advdim.robust_accuracy:
        calls = model(found[0.25].adversarial.repeat(50, 1, 1, 1)).argmax(1)
        assert calls.float().mean() == pytest.approx(values[1], abs=0.1)
        for eps in budgets[1:3]:  # each point has gone the whole budget toward the boundary, and no further
            change = (found[eps].adversarial - images).flatten(1)
            assert change.norm(dim=1).max() < eps * 1.0001
            assert (change @ -normal.flatten() / normal.norm()).min() > 0.95 * eps


def test_the_worst_point_of_a_random_model_serves_every_rival():
    """Each rival has its own pixels, and can just draw level. That leaves a third of the calls."""

    def model(x):
        left, right = (30 * (x.mean((1, 2)) - 0.6)).T
        logits = torch.stack([0 * left, left, right], 1)
        return logits + 0.5 * torch.randn_like(logits)

    images = 0.5 + 0.001 * torch.randn(40, 1, 4, 2)
    score = advdim.robust_accuracy(model, images, [0] * 40, eps=0.1, norm="linf")
    assert score.value == pytest.approx(1 / 3, abs=0.05)


def test_the_rows_and_the_page_of_a_random_model_give_one_call(tmp_path):
    options = {"labels": None, "eps": 0.001, "norm": "linf", "effort": "quick"}
    run = measure(slips(per_batch=False), TensorDataset(*tinted(30)), tmp_path / "run", **options)
    clean, robust = right_chances(run.samples), robust_chances(run.samples, 0.001)
    assert clean.mean() == pytest.approx(0.7, abs=0.09) and (robust <= clean).all() and robust.mean() > 0.5
    assert run.summary["results"][0]["accuracy"] == pytest.approx(clean.mean())
    assert run.summary["robust_accuracy"][0]["robust_accuracy"] == pytest.approx(robust.mean())
    assert robust_chances(run.samples.assign(distance=0.0), 0.001).max() == 0
    assert f"Clean accuracy is {clean.mean():.1%}" in run.report.read_text()


def test_copies_among_tensors_count_once_and_keep_their_rows():
    images, labels = tinted(2)
    images, labels = images.repeat(30, 1, 1, 1), labels.repeat(30)
    score = advdim.robust_accuracy(Colors(), images, labels, eps=0.001, norm="linf")
    assert len(score.robust) == 60 and "58 images are copies" in repr(score)
    assert score.low == score.clean.low == pytest.approx(binomtest(2, 2).proportion_ci().low)
    result = advdim.attack(Colors(), images, labels)
    assert len(result.distance) == 60 and result.mse_at().high == np.inf
    assert advdim.certify(Colors(), images, labels, draws=100).accuracy().low == score.low


def test_a_copy_with_another_label_counts_against_the_model():
    images = tinted(1)[0].repeat(4, 1, 1, 1)
    images[3, 0, 0, 0] += 0.01  # no copy, though it differs in one value only
    score = advdim.robust_accuracy(Colors(), images, [0, 0, 1, 0], eps=0.001, norm="linf")
    assert score.to_frame()["counted"].tolist() == [True, False, True, True] and score.value == 2 / 3


@pytest.mark.parametrize("limit", [None, 12])
def test_copies_of_files_count_once_and_take_no_place_in_a_sample(few_photos, tmp_path, limit):
    for index in range(30):
        shutil.copy(few_photos / "red" / "0.png", few_photos / "red" / f"copy{index}.png")
    run = measure(Colors(), few_photos, tmp_path / "run", limit=limit, eps=0.001, norm="linf")
    (share,) = run.summary["robust_accuracy"]
    assert share["images"] == 12 and run.summary["data"]["read_share"] == 1
    assert share["robust_accuracy_low"] == pytest.approx(binomtest(12, 12).proportion_ci().low)
    assert "Each photo counts once" in run.report.read_text()


def test_a_study_tests_on_each_photo_once(few_photos, tmp_path):
    for path in list(few_photos.glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"copy{path.stem}"))
    ladder = build_ladder(inspected(list_images(few_photos, None)), [4], tmp_path, fit="squash", seed=0)
    assert len(ladder.photos("test")) == len(ladder.photos("validation")) == 3


def test_without_labels_there_is_no_accuracy():
    score = advdim.robust_accuracy(Colors(), tinted(6)[0], eps=0.001, norm="linf")
    assert "accuracy" not in repr(score).lower() and "Predictions that hold" in repr(score)
    assert score.value == 1 and np.isnan(score.clean.value) and "correct" not in score.to_frame()


def test_a_limit_keeps_the_proportions_of_the_classes(photos, tmp_path):
    for seed in range(3):
        small, large = (advdim.load_images(photos, 4, limit=limit, seed=seed) for limit in (8, 20))
        assert sorted(large.labels.bincount().tolist()) == [6, 7, 7] and large.files[:8] == small.files
    images, labels = tinted(120)
    kept = (labels == 0) | (torch.arange(120) < 60)  # classes of 40, 20 and 20
    images, labels = images[kept], labels[kept]
    for source, given, counts in (
        (photos, None, [4, 4, 4]),
        (images, labels, [6, 3, 3]),
        (TensorDataset(images, labels), None, [6, 3, 3]),
    ):
        run = measure(Colors(), source, tmp_path / "run", labels=given, limit=12)
        assert Counter(run.samples["label"]) == dict(enumerate(counts))


def test_the_page_names_the_ceiling_of_the_draws(few_photos, tmp_path):
    run = measure(Colors(), few_photos, tmp_path / "run", limit=2, certify=True, draws=200)
    top = 0.25 * norm.ppf(0.001 ** (1 / 200))
    assert f"no radius above {top:.3g}" in run.report.read_text()
    assert [row["eps"] for row in run.summary["certified"]] == [0, 0.125, 0.25]
