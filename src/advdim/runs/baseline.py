"""Whether a model is no worse than a baseline, in the norm and at the budgets that its user has named.

A loss counts as it was measured. Intervals only tell whether more photos might change the verdict.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from advdim.analysis import chance
from advdim.analysis.budgets import right_chances, robust_chances, strongest
from advdim.analysis.comparison import paired_ratios
from advdim.analysis.loose import is_loose, marked
from advdim.bounds.budget import paired_change
from advdim.bounds.quantile import Estimate
from advdim.errors import InputError
from advdim.runs import pairing
from advdim.runs.conditions import Condition, at_least, unknown
from advdim.runs.run import Run, open_run
from advdim.settings.typed import show_budget

LEAST_SHARED = 0.9  # of the baseline's photos: a stray file may go missing
# Two searches of one model differ, and it must not fail against itself for that. As ratios of distances:
SAME_TYPICAL, SAME_PHOTO = 0.99, 0.98  # over all photos, and for a single one or a quantile
QUICK_SLACK = 0.9  # what the default effort may find under a quick one's distance, on a sound model
# Any new training moves single classes more than the whole, so a class fails only for a clear loss.
CLASS_RATIO, LEAST_CLASS = 0.85, 3  # of its typical distance, over at least so many photos


def open_baseline(folder: str | Path) -> Run:
    baseline = open_run(folder)
    pairing.check_comparable(baseline)
    if len(baseline.samples.filter(["model", "regime", "seed"]).drop_duplicates()) > 1:
        raise InputError(f"{baseline.folder} holds several networks. Measure one, and take that as baseline.")
    return baseline


def against(baseline: Run, run: Run, max_drop: float) -> Iterator[Condition]:
    """At each resolution of either run."""
    old, new = pairing.identified(baseline, run)
    for resolution in sorted({*old["resolution"], *new["resolution"]}):
        sides = (rows[rows["resolution"] == resolution] for rows in (old, new))
        for condition in _at_one_resolution(baseline, run, max_drop, *sides):
            yield replace(condition, resolution=int(resolution))


def _at_one_resolution(
    baseline: Run, run: Run, max_drop: float, old: pd.DataFrame, new: pd.DataFrame
) -> Iterator[Condition]:
    if not (len(old) and len(new)):
        lacking = "this run" if len(old) else "the baseline"
        yield unknown("baseline_photos", LEAST_SHARED, f"{lacking} was not measured at this resolution")
        return
    shared, count = sorted(set(old["photo"]) & set(new["photo"])), len(old)
    words = f"this run has {len(shared)} of the baseline's {count} photos, and must have {LEAST_SHARED:.0%}"
    yield (enough := at_least("baseline_photos", len(shared) / count, LEAST_SHARED, words))
    if not enough.passed:
        return

    old, new = (rows.set_index("photo").loc[shared] for rows in (old, new))
    comparison = _Comparison(baseline, run, max_drop)
    labelled = [side.summary["data"]["labelled"] for side in (baseline, run)]
    if all(labelled):
        yield from comparison.accuracy(old, new)
    elif any(labelled):
        yield unknown("baseline_accuracy", -max_drop, "only one of the runs has labels")
    yield from comparison.robustness(old, new)


def in_norm(run: Run, rows: pd.DataFrame, norm: str) -> pd.DataFrame | None:
    """With the least `distance` in `norm`, if advdim's own attack has searched in that norm."""
    settings = run.summary["settings"]
    if settings["norm"] == norm and (settings["method"] == "auto" or "distance_default" in rows):
        return strongest(rows)
    if norm == "l2" and "mse_default" in rows:
        rows = strongest(rows, "mse").drop(columns="distance_default", errors="ignore")
        return rows.assign(distance=np.sqrt(rows["mse"] * rows["dimension"]))
    return None


@dataclass(frozen=True)
class _Comparison:
    """Its methods take the two runs' rows of the same photos, in the same order."""

    baseline: Run
    run: Run
    max_drop: float

    def accuracy(self, old: pd.DataFrame, new: pd.DataFrame) -> Iterator[Condition]:
        before, after = right_chances(old), right_chances(new)
        yield self.share("baseline_accuracy", "accuracy", before, after)

        classes = {label: (new["label"] == label).to_numpy(bool) for label in new["label"].unique()}
        changes = {label: paired_change(before[own], after[own]) for label, own in classes.items()}
        label, change = min(changes.items(), key=lambda entry: entry[1].high)
        words = f"the accuracy of {self.name_of(label)} has changed by {_with_interval(change, '+z.1%')}"
        yield at_least("baseline_class_accuracy", change.high, -self.max_drop, words)

    def robustness(self, old_rows: pd.DataFrame, new_rows: pd.DataFrame) -> Iterator[Condition]:
        settings = self.run.summary["settings"]
        norm, kept = settings["norm"], 1 - self.max_drop
        old, new = in_norm(self.baseline, old_rows, norm), in_norm(self.run, new_rows, norm)
        if old is None or new is None:
            why = f"the baseline lacks the default attack in {norm}. Measure it again with --norm {norm}"
            if (own := self.baseline.summary["settings"]["norm"]) != norm:
                why += f", or this model with --norm {own}"
            yield unknown("baseline_robustness", kept * SAME_TYPICAL, why)
            return
        if self.both_quick(old):
            new = new.assign(distance=np.fmin(new_rows["distance"], new["distance"] / QUICK_SLACK))
        loose = is_loose(old) or is_loose(new)

        same = new["distance"].between(SAME_PHOTO * old["distance"], old["distance"])
        forgiven = new.assign(distance=new["distance"].mask(same, old["distance"]))
        for eps in settings.get("eps") or ():
            what = f"robust accuracy at {show_budget(eps, norm)}"
            before, after = robust_chances(old, eps), robust_chances(forgiven, eps)
            yield replace(self.share("baseline_robust_accuracy", what, before, after, loose=loose), eps=eps)

        if not len(pairs := self.pairs(old, new)):
            yield unknown("baseline_robustness", kept * SAME_TYPICAL, "no photo is right in both runs")
            return
        ratios = paired_ratios(pairs, "old", "new")
        for name, key, slack, what in (
            ("baseline_robustness", "typical", SAME_TYPICAL, f"the typical photo's {norm} distance"),
            ("baseline_at_90", "ratio", SAME_PHOTO, f"the {norm} distance that fools 90%"),
        ):
            ratio = Estimate(ratios[key], ratios[f"{key}_low"], ratios[f"{key}_high"])
            yield self.ratio(name, what, ratio, kept * slack, len(old), loose=loose)
        yield from self.weakest_class(pairs, loose=loose)

    def both_quick(self, old: pd.DataFrame) -> bool:
        """Then the baseline holds no default attack, and quick distances are set beside quick ones."""
        old_settings, new_settings = (side.summary["settings"] for side in (self.baseline, self.run))
        alike = all(old_settings[key] == new_settings[key] for key in ("method", "norm", "effort"))
        return alike and old_settings["effort"] == "quick" and "distance_default" not in old

    def pairs(self, old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
        """Of the photos that both models get right."""
        truth = new["label"].fillna(old["prediction"])
        counted = (old["distance"] > 0) & (new["distance"] > 0)
        if new["label"].isna().all():  # no loss of accuracy would show that the model leans toward a class
            counted &= ~new["prediction"].isin(chance.favored(new.assign(label=truth)))
        columns = {"file": new["file"], "class": truth, "old": old["distance"], "new": new["distance"]}
        return pd.DataFrame(columns)[counted].reset_index(drop=True)

    def weakest_class(self, pairs: pd.DataFrame, *, loose: bool) -> Iterator[Condition]:
        logs = np.log(pairs["new"] / pairs["old"])
        by_class = logs[np.isfinite(logs)].groupby(pairs["class"])
        if len(means := by_class.mean()[by_class.size() >= LEAST_CLASS]):
            ratio, limit = math.exp(means.min()), (1 - self.max_drop) * CLASS_RATIO
            words = f"the typical distance of {self.name_of(means.idxmin())} is "
            words += f"{marked(f'{ratio:.2f}', loose)} times the baseline's, and must be at least {limit:.2f}"
            yield at_least("baseline_class_robustness", ratio, limit, words, loose=loose)

    def share(
        self, name: str, what: str, before: np.ndarray, after: np.ndarray, *, loose: bool = False
    ) -> Condition:
        change = paired_change(before, after)
        words = (
            f"{what} is {marked(f'{after.mean():.1%}', loose)} against the baseline's {before.mean():.1%}, "
        )
        words += f"a change of {_with_interval(change, '+z.1%')}, and --max-drop accepts {self.max_drop:.1%}"
        return _with_advice(
            at_least(name, change.value, -self.max_drop, words, loose=loose), change, len(after)
        )

    def ratio(
        self, name: str, what: str, ratio: Estimate, limit: float, photos: int, *, loose: bool
    ) -> Condition:
        if not math.isfinite(ratio.value):
            return unknown(name, limit, "the attack failed on too many photos")
        words = f"{what} is {marked(_with_interval(ratio, '.2f'), loose)} times the baseline's, "
        words += f"and must be at least {limit:.2f}"
        if differing := pairing.differences(self.baseline, self.run):
            words += f"; the runs also differ in {' and '.join(differing)}"
        return _with_advice(at_least(name, ratio.value, limit, words, loose=loose), ratio, photos)

    def name_of(self, label: int) -> str:
        return f"the class {self.run.summary['data']['classes'][int(label)]!r}"


def _with_interval(figure: Estimate, spec: str) -> str:
    known = math.isfinite(figure.low) and math.isfinite(figure.high)
    return f"{figure.value:{spec}}" + f" ({figure.low:{spec}} to {figure.high:{spec}})" * known


def _with_advice(condition: Condition, figure: Estimate, photos: int) -> Condition:
    """Where luck may explain a failure: how many photos would tell. An interval shrinks with their root."""
    if condition.passed or not condition.limit <= figure.high < math.inf:
        return condition
    needed = photos * ((figure.high - figure.value) / (condition.limit - figure.value)) ** 2
    unit = 10 ** max(0, len(str(math.ceil(needed))) - 2)  # two digits say enough
    advice = f"; this may be luck, and about {math.ceil(needed / unit) * unit:,} photos would settle it"
    return replace(condition, reason=condition.reason + advice)
