"""`measure --eps`, `--min-robust-accuracy` and `--certify`, against the exact distances of a linear model."""

import shutil

import numpy as np
import pytest
import torch
from releases import QUICK, Colors, blank_figures, measure, unmet, value  # noqa: F401
from scipy.stats import binomtest

import advdim

pytestmark = pytest.mark.usefixtures("all_unchallenged")

BIAS = (0, 0, 1.0)


def margins(photos, bias=(0, 0, 0)):
    """In L-infinity: half the gap between two channel means, and 0 for a wrong answer."""
    data = advdim.load_images(photos, 4)
    logits = Colors(bias)(data.images) / 10
    own = logits.gather(1, data.labels[:, None])[:, 0]
    return ((own - logits.scatter(1, data.labels[:, None], -torch.inf).amax(1)) / 2).clamp_min(0).numpy()


def test_robust_accuracy_is_a_share_of_all_photos(photos, tmp_path):
    run = measure(Colors(BIAS), photos, tmp_path, eps="4/255, 12/255", norm="linf")
    exact = margins(photos, BIAS)
    assert (exact == 0).any() and not run.summary.get("gate")
    for row, levels in zip(run.summary["robust_accuracy"], (4, 12), strict=True):
        test = binomtest(int((exact > levels / 255).sum()), 90)
        found = [row[f"robust_accuracy{end}"] for end in ("", "_low", "_high")]
        assert row["eps"] == levels / 255 and found == pytest.approx([test.statistic, *test.proportion_ci()])
        words = f"{found[0]:.1%} (95% interval {found[1]:.1%} to {found[2]:.1%}) at L-infinity {levels}/255"
        assert words in run.summary["answer"] and words in run.report.read_text()
    assert "At L-infinity 12/255" in run.summary["short_table"][0]
    marks = next(line for line in run.plot().axes[0].lines if line.get_marker() == "o")
    np.testing.assert_allclose(marks.get_xydata(), [[n, (exact > n / 255).mean()] for n in (4, 12)])


def test_the_gate_judges_every_budget_and_resolution(command, color_model, photos, tmp_path):
    share = (margins(photos) > 14 / 255).mean()
    arguments = ("measure", color_model, photos, "--out", tmp_path, "--norm", "linf", "--eps", "14/255,1/255")
    status, out, _ = command(*arguments, *QUICK, "--min-robust-accuracy", share - 0.001)
    assert status == 0 and "passed: at every resolution, robust accuracy is at least" in out
    options = ("--resolutions", "2,4", "--min-robust-accuracy", share + 0.05, "--json")
    status, summary, _ = command(*arguments, *options)
    judged = [c for c in summary["gate"]["conditions"] if c["name"] == "robust_accuracy"]
    assert status == 1 and [(c["resolution"], round(255 * c["eps"]), c["passed"]) for c in judged] == [
        (2, 1, True),
        (2, 14, False),
        (4, 1, True),
        (4, 14, False),
    ]


def overshoot(model, images, labels):
    images.requires_grad_()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    return images + 0.3 * images.grad.sign()


@pytest.mark.parametrize("also", [{}, {"fail_under": 1e-9}], ids=["alone", "with a limit on MSE"])
def test_a_weak_attack_does_not_pass_it(photos, tmp_path, also):
    options = {"eps": 14 / 255, "norm": "linf", "method": overshoot, "min_robust_accuracy": 0.9} | also
    run, share = measure(Colors(), photos, tmp_path, **options), (margins(photos) > 14 / 255).mean()
    assert run.samples["distance"].min() > 14 / 255 and unmet(run) == ["robust_accuracy"]
    assert value(run, "robust_accuracy") == run.summary["robust_accuracy"][0]["robust_accuracy"] == share


def test_without_a_gate_a_weak_attack_is_named(few_photos, tmp_path):
    run = measure(Colors(), few_photos, tmp_path / "run", eps=0.1, norm="l2", effort="quick")
    assert "may leave a lower robust accuracy" in run.summary["answer"]


def test_an_unreadable_photo_is_not_robust_and_labels_are_needed(photos, tmp_path):
    shutil.copytree(photos, tmp_path / "photos")
    (tmp_path / "photos" / "red" / "0.png").write_bytes(b"")
    options = {"eps": 0.01, "norm": "l2", "min_robust_accuracy": 1}
    run = measure(Colors(), tmp_path / "photos", tmp_path / "run", **options)
    assert unmet(run) == ["robust_accuracy"] and value(run, "robust_accuracy") == 89 / 90
    run = measure(Colors(), advdim.load_images(photos, 4).images[::6], tmp_path / "run", **options)
    assert unmet(run) == ["robust_accuracy"] and "no labels" in run.summary["gate"]["reason"]


def test_no_gradient_needs_consent(few_photos, tmp_path):
    def opaque(x):
        return torch.from_numpy(x.detach().numpy().mean((2, 3))[:, ::-1] * 10)

    options = {"resolutions": 2, "eps": 0.001, "norm": "l2", "min_robust_accuracy": 0.5}
    assert unmet(measure(opaque, few_photos, tmp_path / "run", **options)) == ["gradient"]
    assert measure(opaque, few_photos, tmp_path / "run", allow_black_box=True, **options).ok


def test_the_smoothed_model_lies_between_its_two_curves(command, few_photos, tmp_path):
    """Smoothing leaves the boundary of a linear model of two classes where it is."""
    shutil.rmtree(few_photos / "green")
    (tmp_path / "m.py").write_text("def build(): return lambda x: 10 * x.mean((2, 3))[:, [2, 0]]")
    options = ("--certify", "--sigma", 0.2, "--draws", 2000, "--out", tmp_path / "run", *QUICK)
    status, out, _ = command("measure", f"{tmp_path}/m.py:build", few_photos, *options)
    run, data = advdim.open_run(tmp_path / "run"), advdim.load_images(few_photos, 4)
    exact = (data.images.mean((2, 3))[:, ::2].diff().abs()[:, 0] * 8**0.5).numpy()
    rows = run.tables["certificates"].set_index("file").loc[data.files]
    assert status == 0 and (0.7 * exact < rows["radius"]).all() and (rows["radius"] <= exact).all()
    assert (exact <= rows["distance"]).all() and "The plain model has no certificate" in out
    for row in run.summary["certified"]:
        assert row["certified"] <= (exact > row["eps"]).mean() <= row["attacked"]
    attacked, certified, _ceiling = run.plot("certified").axes[0].lines
    assert not (certified.get_ydata() > attacked.get_ydata()).any() and certified.get_ydata()[0] == 1
    assert len(run.plot().axes[0].lines) == 1  # the plain model's figure has no certified line


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--eps", "8/255"), "--norm linf or --norm l2"),
        (("--eps", "0.5/255"), "--norm linf or --norm l2"),
        (("--eps", "8", "--norm", "linf"), "Did you mean 8/255"),
        (("--sigma", 0.5), "use it with --certify"),
        (("--certify", "--draws", 3), "can certify nothing"),
        (("--min-robust-accuracy", 0.5), "needs a budget"),
        (("--min-robust-accuracy", 50, "--eps", 0.5), "less than or equal to 1"),
    ],
)
def test_a_budget_that_could_mislead_is_refused(command, color_model, few_photos, tmp_path, options, message):
    status, _, error = command("measure", color_model, few_photos, "--out", tmp_path / "run", *options)
    assert status == 2 and message in error
