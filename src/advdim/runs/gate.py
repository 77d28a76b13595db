"""The release gate: conditions on a run's rows. baseline.py has those that compare it with another run."""

import math
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from advdim.analysis import chance
from advdim.analysis.budgets import right_chances, robust_chances, strongest
from advdim.analysis.curves import correct, source_class, untargeted
from advdim.analysis.loose import is_loose, marked
from advdim.bounds.budget import robust_share
from advdim.bounds.quantile import RATE, quantile
from advdim.runs.baseline import against
from advdim.runs.conditions import Condition, at_least, figure_at_least, holds, unknown
from advdim.runs.run import Run
from advdim.settings.common import Gating
from advdim.settings.typed import show_budget

LEAST_PHOTOS = 10  # fewer have no 90th percentile below their maximum
LEAST_SHARE = 0.9  # of the photos read: a stray file may be damaged
DEFAULT_ATTACK = {
    "method": "auto",
    "effort": "default",
    "step": None,
    "queries": None,
    "compare_pgd": False,
    "eight_bit": True,
}


def judged_norms(settings: Gating, norm: str) -> dict[str, str]:
    """The columns that the gate reads, each with the norm in which the default attack must fill it."""
    wanted = {"mse": settings.fail_under, "distance": settings.gates_distance}
    return {column: own for column, own in (("mse", "l2"), ("distance", norm)) if wanted[column]}


def is_default_attack(settings: dict[str, Any], norm: str) -> bool:
    """In `norm`; or the same with more effort."""
    return (settings["method"], settings["norm"]) == ("auto", norm) and settings["effort"] != "quick"


def judge(run: Run, settings: Gating, baseline: Run | None, *, blind: Collection[str]) -> dict[str, Any]:
    """The summary's entry for the gate. For the `blind` models the default attack had no usable gradient."""
    parts, conditions = run.by_model(), []
    for name, part in parts.items():
        whose = f"for {name}, " * (len(parts) > 1)
        conditions += [
            replace(c, model=name, reason=whose * (c.name != "failed_jobs") + c.reason)
            for c in _of_model(part, settings, baseline, name in blind)
        ]
    failed = [condition for condition in conditions if not condition.passed]
    if failed:
        reason = failed[0].reason + f" (and {len(failed) - 1} more; see the report)" * (len(failed) > 1)
    else:
        reason = "for every model and " * (len(parts) > 1) + "at every resolution, "
        reason += ", and ".join(_asked(settings, run, baseline)) or "the model is above chance"
        reason = marked(reason, any(condition.loose for condition in conditions))
    verdict = {"passed": not failed, "reason": reason, "fail_under": settings.fail_under}
    return verdict | {"conditions": [asdict(condition) for condition in conditions]}


def _asked(settings: Gating, run: Run, baseline: Run | None) -> Iterator[str]:
    """What a model that has passed is known to meet."""
    norm, budgets = run.summary["settings"]["norm"], run.summary["settings"].get("eps")
    at = f" at {show_budget(max(budgets), norm)}" if budgets else ""
    for floor, what, where in (
        (settings.min_accuracy, "accuracy", ""),
        (settings.min_class_accuracy, "the accuracy of every class", ""),
        (settings.min_robust_accuracy, "robust accuracy", at),
        (settings.min_certified_accuracy, "the smoothed model's certified accuracy", at),
    ):
        if floor:
            yield f"{what} is at least {floor:.1%}{where}"
    if settings.fail_under:
        yield f"MSE90 over all photos is at least {settings.fail_under:.2e}"
    if baseline:
        yield f"the model is no worse than {baseline.folder} in {norm}, within {settings.max_drop:.1%}"


def _of_model(run: Run, settings: Gating, baseline: Run | None, blind: bool) -> Iterator[Condition]:
    yield from _evidence(run)
    if run.summary["failures"]:
        return
    if settings.gates_robustness:
        yield from _tightness(untargeted(run.samples), settings, blind)
    found = [
        replace(condition, resolution=resolution)
        for resolution, rows in untargeted(run.samples).groupby("resolution")
        for condition in _of_rung(run, rows, settings)
    ]
    found += against(baseline, run, settings.max_drop) if baseline else []
    yield from (replace(c, reason=f"at {c.resolution} px, {c.reason}") for c in found)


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
        yield at_least(
            name, value, limit, "too little evidence: " * (value < limit) + words.format(value, limit)
        )


def _judged(rows: pd.DataFrame, settings: Gating) -> dict[str, pd.DataFrame]:
    """The rows as the gate reads them, for each column that it reads."""
    return {column: strongest(rows, column) for column in judged_norms(settings, "l2")}


def _tightness(rows: pd.DataFrame, settings: Gating, blind: bool) -> Iterator[Condition]:
    """A loose figure fails under the name of its cause, since only a missing gradient can be waived."""
    loose = any(map(is_loose, _judged(rows, settings).values()))
    if loose and blind:
        if not settings.allow_black_box:
            words = (
                "the model gives no gradient to rely on, so its distances are loose (see --allow-black-box)"
            )
            yield holds("gradient", False, words)
        return
    if not settings.allow_black_box:
        yield holds("gradient", True, "no figure rests on a missing gradient")
    if loose:
        words = (
            "its figures are loose: they were still falling when the effort ran out (try --effort thorough)"
        )
        yield holds("settled", False, f"the model cannot be judged, as {words}")
    else:
        yield holds("settled", True, "no figure was still falling when the attack ended")


def _of_rung(run: Run, rows: pd.DataFrame, settings: Gating) -> Iterator[Condition]:
    """A photo that could not be read counts as one that the model got wrong."""
    data = run.summary["data"]
    yield _discernment(rows, data["classes"])
    if settings.gates_robustness and len(right := correct(rows)):
        yield _fooled(right, settings)
    if settings.fail_under:
        yield _mse90(strongest(rows, "mse"), settings.fail_under, data)
    for name, floor, conditions in (
        ("accuracy", settings.min_accuracy, _accuracy),
        ("class_accuracy", settings.min_class_accuracy, _class_accuracy),
        ("robust_accuracy", settings.min_robust_accuracy, _robust_accuracy),
        ("certified_accuracy", settings.min_certified_accuracy, _certified_accuracy),
    ):
        if floor is not None and data["labelled"]:
            yield from conditions(run, rows, floor)
        elif floor is not None:
            yield unknown(name, floor, "the photos have no labels")


def _fooled(right: pd.DataFrame, settings: Gating) -> Condition:
    judged = _judged(right, settings)
    fooled = min(float(np.isfinite(own[column]).mean()) for column, own in judged.items())
    words = "the attack fooled {} of the photos"
    words += ", so MSE90 was not reached, which is no proof of robustness" * (fooled < RATE)
    return figure_at_least(
        "fooled", fooled, RATE, words, f"{fooled:.0%}", any(map(is_loose, judged.values()))
    )


def _share_of_all(chances: np.ndarray, run: Run) -> float:
    return float(chances.sum() / (len(chances) + run.summary["data"]["unreadable"]))


def _accuracy(run: Run, rows: pd.DataFrame, floor: float) -> Iterator[Condition]:
    accuracy = _share_of_all(right_chances(rows), run)
    yield at_least(
        "accuracy", accuracy, floor, f"accuracy is {accuracy:.1%}, and must be at least {floor:.1%}"
    )


def _class_accuracy(run: Run, rows: pd.DataFrame, floor: float) -> Iterator[Condition]:
    data = run.summary["data"]
    by_class = pd.Series(right_chances(rows)).groupby(rows["label"].to_numpy()).agg(["mean", "size"])
    if absent := sorted(set(data["class_mapping"].values()) - set(by_class.index)):
        why = f"no photo of {data['classes'][absent[0]]!r} was judged. Raise --limit, or mend its files"
        yield unknown("class_accuracy", floor, why)
        return
    label = by_class["mean"].idxmin()
    accuracy, photos = by_class.loc[label]
    words = f"the weakest class, {data['classes'][int(label)]!r}, has an accuracy of {accuracy:.1%} on "
    yield at_least(
        "class_accuracy", accuracy, floor, f"{words}{photos:.0f} photos, and must have {floor:.1%}"
    )


def _robust_accuracy(run: Run, rows: pd.DataFrame, floor: float) -> Iterator[Condition]:
    settings, rows = run.summary["settings"], strongest(rows)
    for eps in settings["eps"]:
        share, budget = _share_of_all(robust_chances(rows, eps), run), show_budget(eps, settings["norm"])
        words = f"robust accuracy at {budget} is {{}}, and must be at least {floor:.1%}"
        condition = figure_at_least("robust_accuracy", share, floor, words, f"{share:.1%}", is_loose(rows))
        yield replace(condition, eps=eps)


def _certified_accuracy(run: Run, rows: pd.DataFrame, floor: float) -> Iterator[Condition]:
    certificates = run.tables["certificates"]
    radii = certificates.loc[certificates["resolution"] == rows["resolution"].iloc[0], "radius"]
    for eps in run.summary["settings"]["eps"]:
        share = robust_share(np.append(radii, np.zeros(run.summary["data"]["unreadable"])), eps).value
        words = f"the smoothed model's certified accuracy at {show_budget(eps, 'l2')} is {share:.1%}, "
        condition = at_least("certified_accuracy", share, floor, f"{words}and must be at least {floor:.1%}")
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
        return unknown("mse90", limit, "the attack did not reach it")
    words = f"MSE90 over {over} is {{}}, and must be at least {limit:.2e}"
    return figure_at_least("mse90", value, limit, words, f"{value:.2e}", is_loose(rows))
