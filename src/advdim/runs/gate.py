"""The release gate: conditions on a run's rows. Each has a value and a limit, and NaN meets no limit."""

import math
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from advdim.analysis import bootstrap, chance
from advdim.analysis.budgets import strongest
from advdim.analysis.comparison import paired_results, paired_rows
from advdim.analysis.curves import RATE, correct, source_class, untargeted
from advdim.analysis.loose import is_loose, marked
from advdim.bounds.budget import robust_share
from advdim.bounds.quantile import quantile
from advdim.errors import InputError
from advdim.runs import pairing
from advdim.runs.run import Run, open_run
from advdim.settings.common import Gating
from advdim.settings.typed import show_budget

LEAST_PHOTOS = 10  # fewer have no 90th percentile below their maximum
LEAST_SHARE = 0.9  # of the photos read, and of the baseline's photos present: a stray file may go missing
SAME_WITHIN = 0.98  # as a ratio of MSE: one model must not fail against itself for the search's own slack
EFFORTS = ("quick", "default", "thorough")
DEFAULT_ATTACK = {
    "method": "auto",
    "effort": "default",
    "step": None,
    "queries": None,
    "compare_pgd": False,
    "eight_bit": True,
}


@dataclass(frozen=True)
class Condition:
    name: str
    value: float
    limit: float
    passed: bool
    reason: str  # what was found, in words that fit both verdicts
    resolution: int | None = None
    model: str | None = None
    eps: float | None = None
    loose: bool = False  # its value is a loose figure


def _at_least(name: str, value: float, limit: float, reason: str) -> Condition:
    return Condition(name, value, limit, bool(value >= limit), reason)


def _figure_at_least(name: str, value: float, limit: float, words: str, shown: str, loose: bool) -> Condition:
    """For a value that rests on an attack. It is `shown` in the place that `words` leave for it."""
    before, _, after = words.rpartition("{}")  # the last, since the name of a class may hold one too
    reason = before + marked(shown, loose) + after
    return replace(_at_least(name, value, limit, reason), loose=loose)


def _unknown(name: str, limit: float, why: str) -> Condition:
    return Condition(name, math.nan, limit, False, f"{name.replace('_', ' ')} cannot be judged: {why}")


def judged_norms(settings: Gating, norm: str) -> dict[str, str]:
    """The columns that the gate reads, each with the norm in which the default attack must fill it."""
    wanted = {"mse": settings.gates_mse, "distance": settings.min_robust_accuracy is not None}
    return {column: own for column, own in (("mse", "l2"), ("distance", norm)) if wanted[column]}


def is_default_attack(settings: dict[str, Any], norm: str) -> bool:
    """In `norm`; or the same with more effort."""
    return (settings["method"], settings["norm"]) == ("auto", norm) and settings["effort"] != "quick"


def open_baseline(settings: Gating, folder: Path) -> Run | None:
    if not settings.baseline:
        return None
    baseline = open_run(settings.baseline)
    if baseline.folder.resolve() == folder.resolve():
        raise InputError(f"This run would replace its baseline, {folder}. Choose another folder with --out.")
    pairing.check_comparable(baseline)
    if len(baseline.samples.filter(["model", "regime", "seed"]).drop_duplicates()) > 1:
        raise InputError(f"{baseline.folder} holds several networks. Measure one, and take that as baseline.")
    return baseline


def judge(run: Run, settings: Gating, baseline: Run | None, *, blind: Collection[str]) -> dict[str, Any]:
    """The summary's entry for the gate. For the `blind` models the default attack had no usable gradient."""
    parts, conditions = run.by_model(), []
    for name, part in parts.items():
        whose = f"for {name}, " * (len(parts) > 1)
        conditions += [
            replace(c, model=name, reason=whose * (c.name != "failed_jobs") + c.reason)
            for c in _of_model(part, settings, baseline, name in blind)
        ]
    attack = run.summary["settings"]
    failed = [condition for condition in conditions if not condition.passed]
    if failed:
        reason = failed[0].reason + f" (and {len(failed) - 1} more; see the report)" * (len(failed) > 1)
    else:
        asked: list[Any] = [
            settings.min_accuracy and f"accuracy is at least {settings.min_accuracy:.1%}",
            settings.min_robust_accuracy
            and f"robust accuracy is at least {settings.min_robust_accuracy:.1%} at "
            + show_budget(max(attack["eps"]), attack["norm"]),
            settings.fail_under and f"MSE90 over all photos is at least {settings.fail_under:.2e}",
            baseline and f"the model is no worse than {baseline.folder}",
        ]
        reason = "for every model and " * (len(parts) > 1) + "at every resolution, "
        reason += ", and ".join(filter(None, asked)) or "the model is above chance"
        reason = marked(reason, any(condition.loose for condition in conditions))
    verdict = {"passed": not failed, "reason": reason, "fail_under": settings.fail_under}
    return verdict | {"conditions": [asdict(condition) for condition in conditions]}


def _of_model(run: Run, settings: Gating, baseline: Run | None, blind: bool) -> Iterator[Condition]:
    yield from _evidence(run)
    if run.summary["failures"]:
        return
    if settings.gates_robustness:
        yield from _tightness(untargeted(run.samples), settings, blind)
    for resolution, rows in untargeted(run.samples).groupby("resolution"):
        found = list(_of_rung(rows, settings, run.summary["data"]))
        if settings.min_robust_accuracy is not None:
            found += _robust_accuracy(rows, settings.min_robust_accuracy, run.summary)
        found += _against(baseline, run, resolution) if baseline else []
        yield from (
            replace(c, resolution=resolution, reason=f"at {resolution} px, {c.reason}") for c in found
        )


def _evidence(run: Run) -> Iterator[Condition]:
    data, failed = run.summary["data"], len(run.summary["failures"])
    why = "".join(
        f", such as {name} ({reason})" for name, reason in list(run.summary["failures"].items())[:1]
    )
    yield Condition("failed_jobs", failed, 0, not failed, f"{failed} jobs failed{why}")
    for name, value, limit, words in (
        ("photos_read", data["read_share"], LEAST_SHARE, "{:.0%} of the files were read, and {:.0%} must be"),
        ("photos", data["images"], LEAST_PHOTOS, "{} photos were judged, and {} must be"),
    ):
        yield _at_least(
            name, value, limit, "too little evidence: " * (value < limit) + words.format(value, limit)
        )


def _judged(rows: pd.DataFrame, settings: Gating) -> dict[str, pd.DataFrame]:
    """The rows as the gate reads them, for each column that it reads."""
    return {column: strongest(rows, column) for column in judged_norms(settings, "l2")}


def _holds(name: str, passed: bool, reason: str) -> Condition:
    return Condition(name, 1 if passed else 0, 1, passed, reason)


def _tightness(rows: pd.DataFrame, settings: Gating, blind: bool) -> Iterator[Condition]:
    """A loose figure fails under the name of its cause, since only a missing gradient can be waived."""
    loose = any(map(is_loose, _judged(rows, settings).values()))
    if loose and blind:
        if not settings.allow_black_box:
            words = (
                "the model gives no gradient to rely on, so its distances are loose (see --allow-black-box)"
            )
            yield _holds("gradient", False, words)
        return
    if not settings.allow_black_box:
        yield _holds("gradient", True, "no figure rests on a missing gradient")
    if loose:
        words = (
            "its figures are loose: they were still falling when the effort ran out (try --effort thorough)"
        )
        yield _holds("settled", False, f"the model cannot be judged, as {words}")
    else:
        yield _holds("settled", True, "no figure was still falling when the attack ended")


def _of_rung(rows: pd.DataFrame, settings: Gating, data: dict[str, Any]) -> Iterator[Condition]:
    """A photo that could not be read counts as one that the model got wrong."""
    right = correct(rows)
    yield _discernment(rows, data["classes"])
    if settings.min_accuracy is not None:
        if data["labelled"]:
            accuracy = len(right) / (len(rows) + data["unreadable"])
            words = f"accuracy is {accuracy:.1%}, and must be at least {settings.min_accuracy:.1%}"
            yield _at_least("accuracy", accuracy, settings.min_accuracy, words)
        else:
            yield _unknown("accuracy", settings.min_accuracy, "the photos have no labels")
    if settings.gates_robustness and len(right):
        judged = _judged(right, settings)
        fooled = min(float(np.isfinite(own[column]).mean()) for column, own in judged.items())
        words = "the attack fooled {} of the photos"
        words += ", so MSE90 was not reached, which is no proof of robustness" * (fooled < RATE)
        yield _figure_at_least(
            "fooled", fooled, RATE, words, f"{fooled:.0%}", any(map(is_loose, judged.values()))
        )
    if settings.fail_under:
        yield _mse90(strongest(rows, "mse"), settings.fail_under, data)


def _robust_accuracy(rows: pd.DataFrame, limit: float, summary: dict[str, Any]) -> Iterator[Condition]:
    """Over all photos. One that could not be read is not robust."""
    settings, data = summary["settings"], summary["data"]
    if not data["labelled"]:
        yield _unknown("robust_accuracy", limit, "the photos have no labels")
        return
    rows = strongest(rows)
    distances = np.append(rows["distance"], np.zeros(data["unreadable"]))
    for eps in settings["eps"]:
        share, budget = robust_share(distances, eps).value, show_budget(eps, settings["norm"])
        words = f"robust accuracy at {budget} is {{}}, and must be at least {limit:.1%}"
        condition = _figure_at_least("robust_accuracy", share, limit, words, f"{share:.1%}", is_loose(rows))
        yield replace(condition, eps=eps)


def _discernment(rows: pd.DataFrame, names: list[str]) -> Condition:
    labels, predictions = source_class(rows), rows["prediction"]
    share, name = chance.largest_share(predictions), names[int(predictions.mode()[0])]
    if rows["label"].isna().any() or labels.nunique() == 1:
        words = f"the model says one class, {name!r}, for {share:.0%} of the photos"
        words += ", and no label shows that it can tell others from it" * (share > chance.ONE_CLASS)
        return Condition("largest_class", share, chance.ONE_CLASS, share <= chance.ONE_CLASS, words)
    accuracy, level = float((labels == predictions).mean()), chance.chance_level(labels, predictions)
    guesses = chance.at_chance(labels, predictions)
    words = f"accuracy is {accuracy:.1%}, {'at' if guesses else 'above'} chance ({level:.1%})"
    words += f": the model says one class, {name!r}" * (guesses and share > chance.ONE_CLASS)
    return Condition("above_chance", accuracy, level, not guesses, words)


def _mse90(rows: pd.DataFrame, limit: float, data: dict[str, Any]) -> Condition:
    """Over all photos, a wrong one at distance 0; and again without the classes that the model favors.

    A model that leans toward a class puts that class's photos far from the boundary, and MSE90 would
    tell of those alone.
    """
    favored, lost = chance.favored(rows), np.zeros(data["unreadable"])
    others = rows[~source_class(rows).isin(favored)]
    whole, rest = (quantile(np.append(part["mse"], lost), RATE).value for part in (rows, others))
    value, over = whole, "all photos"
    if rest < whole:
        shown = ", ".join(repr(data["classes"][index]) for index in favored[:3])
        shown += f" and {len(favored) - 3} more classes" * (len(favored) > 3)
        value, over = rest, f"all photos outside {shown}, which the model favors,"
    if math.isinf(value):
        return _unknown("mse90", limit, "the attack did not reach it")
    words = f"MSE90 over {over} is {{}}, and must be at least {limit:.2e}"
    return _figure_at_least("mse90", value, limit, words, f"{value:.2e}", is_loose(rows))


def _shared_measure(baseline: Run, run: Run) -> str | None:
    """The column in which the default search measured both runs."""
    old, new = baseline.summary["settings"], run.summary["settings"]
    if (old["method"], old["norm"]) == ("auto", "l2") or "mse_default" in baseline.samples:
        return "mse"
    alike = old["method"] == new["method"] == "auto" and old["norm"] == new["norm"]
    return "distance" if alike and EFFORTS.index(new["effort"]) >= EFFORTS.index(old["effort"]) else None


def _unfavored_pairs(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """With no labels, no loss of accuracy would show that the new model leans toward a class."""
    both = new.drop(columns="label").merge(old[["photo"]].assign(label=old["prediction"]), on="photo")
    return paired_rows(old, new[~new["prediction"].isin(chance.favored(both))])


def _against(baseline: Run, run: Run, resolution: int) -> Iterator[Condition]:
    """The model fails where the whole paired interval lies on the worse side, so a value is its upper end."""
    old, new = (strongest(r[r["resolution"] == resolution], "mse") for r in pairing.identified(baseline, run))
    if not len(old):
        yield _unknown("baseline_photos", LEAST_SHARE, "the baseline was not measured at this resolution")
        return
    pairs = paired_rows(old, new)
    words = f"this run has {len(pairs)} of the baseline's {len(old)} photos, and must have {LEAST_SHARE:.0%}"
    yield (shared := _at_least("baseline_photos", len(pairs) / len(old), LEAST_SHARE, words))
    if not shared.passed:
        return
    column, differing = _shared_measure(baseline, run), pairing.differences(baseline, run)
    labelled = [side.summary["data"]["labelled"] for side in (baseline, run)]
    result = paired_results(pairs if any(labelled) else _unfavored_pairs(old, new), column or "mse")
    few = f"an interval needs {bootstrap.LEAST_IMAGES} photos that both models get right and the attack fools"

    def unless_worse(
        name: str, key: str, limit: float, words: str, spec: str, loose: bool = False
    ) -> Condition:
        value, low, high = (result[key + end] for end in ("", "_low", "_high"))
        if math.isinf(high):
            return _unknown(name, limit, few if math.isinf(low) else "the attack failed on too many photos")
        shown = f"{value:{spec}} ({low:{spec}} to {high:{spec}})"
        return _figure_at_least(name, high, limit, words, shown, loose)

    if all(labelled):
        words = f"accuracy is {result['accuracy_second']:.1%} against the baseline's "
        words += f"{result['accuracy_first']:.1%}, a change of {{}}"
        yield unless_worse("baseline_accuracy", "accuracy_change", 0.0, words, "+z.1%")
    elif any(labelled):
        yield _unknown("baseline_accuracy", 0.0, "only one of the runs has labels")
    if column is None:
        why = "the baseline was measured with another attack. Measure it again with the default one"
        yield _unknown("baseline_robustness", SAME_WITHIN, why)
        return
    size = "MSE" if column == "mse" else "distance"
    aside = f"; the runs also differ in {' and '.join(differing)}" * bool(differing)
    for name, key, what in (
        ("baseline_robustness", "typical", f"the typical photo's {size}"),
        ("baseline_at_90", "ratio", f"the {size} that fools 90%"),
    ):
        yield unless_worse(
            name, key, SAME_WITHIN, f"{what} is {{}} times the baseline's{aside}", ".2f", is_loose(pairs)
        )
