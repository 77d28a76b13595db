"""The top of the page, in plain words: how large the change is, and what that means."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from advdim.analysis import curves
from advdim.analysis.budgets import sizes
from advdim.analysis.loose import is_loose, marked
from advdim.analysis.seeds import quantile_over_seeds, seed_count
from advdim.bounds.budget import LEVELS, Share
from advdim.report.accuracy import kind
from advdim.report.blocks import Note
from advdim.report.formats import listing, network_name, rounded
from advdim.runs.run import SURVIVAL_QUALITY, Run
from advdim.settings.common import METHODS
from advdim.settings.typed import NORM_NAMES

CHANGES = {
    "l2": "a change of {} levels of 255 in each pixel (root mean square)",
    "linf": "a change of at most {} levels of 255 in each pixel",
    "l1": "a change of {} levels of 255, summed over the whole photo,",
    "l0": "a change to {} of the photo's values",
}
UNITS = {"l2": "levels", "linf": "levels", "l1": "levels in all", "l0": "values"}
# By PSNR in dB, as image coding reads it: over 40 passes for lossless, and under 30 the loss is plain.
INVISIBLE, FAINT = 40, 30
Row = dict[str, Any]


def _each(leaders: pd.DataFrame, words: Callable[[Row], str]) -> str:
    """The `words` of each network, with its name where the run has several models."""
    rows = leaders.to_dict("records")
    return listing([words(row) + f" for {network_name(row)}" * row["named"] for row in rows])


def _counted(words: str) -> str:
    """With the singular, where a size has been rounded to 1."""
    return re.sub(r"(?<![\d.,])(1(?: \(loose\))? (?:level|value))s", r"\1", words)


def _in_units(size: float, norm: str) -> str:
    return _counted(f"{rounded(size)} {UNITS[norm]}")


def _share(row: Row, name: str) -> Share:
    return Share(row[name], row[f"{name}_low"], row[f"{name}_high"], loose=row[f"{name}_loose"])


def robust(leaders: pd.DataFrame, rows: pd.DataFrame, norm: str, budgets: dict[str, float]) -> list[str]:
    """A sentence for each of the `leaders`, if budgets were given."""

    def sentence(row: Row) -> str:
        what = f"For {network_name(row)}, {kind(rows).lower()}" if len(leaders) > 1 else kind(rows)
        shares = listing(f"{_share(row, name)} at {NORM_NAMES[norm]} {name}" for name in budgets)
        clean = "" if math.isnan(row["accuracy"]) else f" Clean accuracy is {row['accuracy']:.1%}."
        return f"{what} over all {row['images']:,} photos is {shares}.{clean}"

    return list(map(sentence, leaders.to_dict("records"))) if budgets else []


def _one(row: Row, norm: str, name: str) -> str:
    where = f"At {row['resolution']} px"
    if not row["attacked"]:
        return f"{where}, {name} classifies no image correctly, so there was nothing to attack."
    if not math.isfinite(row["size90"]):
        share = marked(f"{row['success']:.0%}", row["loose"])
        return (
            f"{where}, the attack fooled {name} on only {share} of the images, so MSE90 was "
            "not reached. That is no proof of robustness."
        )
    photos = "the photos" if math.isnan(row["accuracy"]) else "the photos that it gets right"
    size = marked(rounded(row["size90"]), row["loose"])
    return f"{where}, {_counted(CHANGES[norm].format(size))} fools {name} on 90% of {photos}."


def _median(row: Row) -> str:
    return marked(rounded(row["median_size"]), row["median_size_loose"])


def _several(leaders: pd.DataFrame, norm: str) -> str:
    """By the median of all photos. A model that leans toward a class would look the best at 90%."""
    rows, sentences = leaders.to_dict("records"), []
    if ranked := [row for row in rows if 0 < row["median_size"] < math.inf and not row["at_chance"]]:
        first, *others = ranked
        where = f"{first['resolution']} px" if leaders["resolution"].nunique() == 1 else "their own sizes"
        change = _counted(CHANGES[norm].format(_median(first)))
        outcome = "with another answer" if math.isnan(first["accuracy"]) else "wrong"
        sentences.append(
            f"At {where}, {change} leaves {network_name(first)} {outcome} on half of all photos."
        )
        if others:
            rest = listing(f"{_median(row)} for {network_name(row)}" for row in others)
            sentences.append(f"It takes {rest}.")
    for row in rows:
        if not row["median_size"]:
            sentences.append(
                f"{network_name(row)} is wrong on at least half of the photos with no change at all."
            )
        elif not math.isfinite(row["size90"]):
            sentences.append(_one(row, norm, network_name(row)))
    return " ".join(sentences)


def answer(leaders: pd.DataFrame, norm: str, *, chosen: bool) -> str:
    """`leaders` has one network for each model. `chosen` says that it is a study's most robust one."""
    top = leaders.to_dict("records")[0]
    name = f"the most robust network, {network_name(top)}," if chosen else network_name(top)
    size = _several(leaders, norm) if len(leaders) > 1 else _one(top, norm, name)
    if math.isinf(top["mse90_high"]) and math.isfinite(top["mse90"]) and len(leaders) == 1:
        size += f" With so few images attacked ({top['attacked']}), its interval has no upper end."
    return size


def at_lowest(picked: pd.DataFrame, leaders: pd.DataFrame, norm: str, *, chosen: bool) -> str:
    """`picked` has a network for each resolution, in rising order."""
    sound = picked[~picked["at_chance"]].to_dict("records")
    if len(sound) < 2 or not np.isfinite([sound[0]["size90"], leaders["size90"].iloc[0]]).all():
        return ""
    bottom = sound[0]
    which = "the most robust one" if chosen else "it"
    size = marked(_in_units(bottom["size90"], norm), bottom["loose"])
    return f"At {bottom['resolution']} px {which} takes {size}."


def _attacked(rows: pd.DataFrame, network: Row) -> pd.DataFrame:
    return curves.correct(
        rows[(rows[curves.NETWORK] == [network[key] for key in curves.NETWORK]).all(axis=1)]
    )


def _size_at(rate: float, column: str, rows: pd.DataFrame, norm: str) -> Callable[[Row], str]:
    def words(network: Row) -> str:
        own = _attacked(rows, network)
        size = quantile_over_seeds(own.assign(size=sizes(own, norm, column)), "size", rate).value
        shown = _in_units(size, norm) if math.isfinite(size) else "more than was found"
        return marked(shown, is_loose(own))

    return words


def _looks(row: Row) -> str:
    psnr = row["psnr90"]
    looks = "too small to see" if psnr >= INVISIBLE else "a faint noise" if psnr >= FAINT else "easy to see"
    return marked(looks, row["loose"])


def _how_large(known: pd.DataFrame, rows: pd.DataFrame, norm: str, levels: int) -> Note:
    words = f"In an image file, a pixel's brightness in each color runs from 0 to {LEVELS}. "
    if levels != LEVELS:
        steps = levels / LEVELS
        words = (
            f"These files run from 0 to {levels:,}, so a level of {LEVELS} is {steps:.0f} of their steps. "
        )
    if known["named"].any():
        most = _each(known, _size_at(curves.RATE, "distance", rows, norm))
        other = f"Fooling 90% of the photos that a model gets right takes {most}."
    else:
        other = f"Half of the photos need no more than {_each(known, _size_at(0.5, 'distance', rows, norm))}."
    looks = [_looks(row) for row in known.to_dict("records")]
    seen = looks[0] if len(set(looks)) == 1 else _each(known, _looks)
    seen = f"By the usual rule of thumb, the change that fools 90% is {seen}."
    if norm in ("l0", "l1"):
        seen = "Few values change, some of them by much, so the change may show as specks."
    return Note("How large is that?", f"{words}{other} {seen}")


def _survival(known: pd.DataFrame, rows: pd.DataFrame, norm: str, summary: dict[str, Any]) -> Note:
    title = "Does it survive a PNG or a JPEG?"
    if "distance_8bit" not in rows:
        how = "An attack of your own is tried in files only with --save-examples."
        own = summary["settings"]["method"] not in METHODS
        return Note(title, f"That was not measured. {how if own else 'Run again with --8bit.'}")
    attacked = pd.concat(_attacked(rows, network) for network in known.to_dict("records"))
    found = np.isfinite(attacked["distance_8bit"]).mean()
    size = _each(known, _size_at(curves.RATE, "distance_8bit", rows, norm))
    words = (
        f"PNG: {'yes' if found >= curves.RATE else f'for {found:.0%} of the photos'}. It stores whole levels "
        f"only, and among such images fooling 90% takes {size}"
    )
    sparse = norm == "l2" and (sizes(attacked, norm, "distance_8bit") < 1).mean() >= curves.RATE
    words += ": some pixels change by a whole level, and the rest stay." if sparse else "."
    if summary["data"]["levels"] != LEVELS:
        return Note(
            title,
            f"Kept on the files' own levels, the change that fools 90% takes {size}. JPEG holds 8 bits only.",
        )
    if "survives_jpeg" not in rows or attacked["survives_jpeg"].isna().all():
        return Note(title, f"{words} JPEG was not tried in this run.")

    def survivors(network: Row) -> str:
        tried = _attacked(rows, network)["survives_jpeg"].dropna()
        return f"{tried.sum():,} of {len(tried):,} cases"

    words += (
        f" JPEG: saved at quality {SURVIVAL_QUALITY}, those examples still fool the model in "
        f"{_each(known, survivors)}{', over all seeds' * (seed_count(rows) > 1)}."
    )
    if not rows["regime"].str.contains("jpeg").any():
        words += " They were not made to survive it. An attacker who expects JPEG aims through it"
        words += ", as --defense jpeg does." if summary["kind"] == "measure" else ", as in the regime jpeg."
    return Note(title, words)


def _meaning(known: pd.DataFrame, summary: dict[str, Any]) -> Note:
    settings = summary["settings"]
    unseen = settings["norm"] in ("l2", "linf") and (known["psnr90"] >= INVISIBLE).all()
    words = (
        f"Whoever has {'the' if len(known) == 1 else 'such a'} model and can edit a photo can change its "
        f"answer{', and nobody will see it' * bool(unseen)}. The change is aimed at the model: this says "
        "little about random noise or poor cameras. Each example was verified, so the model is at least this "
        "fragile."
    )
    if settings["method"] != "auto" or settings["effort"] == "quick" or is_loose(known):
        words += " The attack was a weak one here, so it may be far more so."
    return Note("What does it mean?", words)


def telling(leaders: pd.DataFrame) -> pd.DataFrame:
    """Those whose figures say something about robustness."""
    return leaders[np.isfinite(leaders["size90"]) & ~leaders["at_chance"]]


def notes(run: Run, leaders: pd.DataFrame) -> list[Note]:
    summary, norm, rows = run.summary, run.summary["settings"]["norm"], curves.untargeted(run.samples)
    known = telling(leaders).assign(named=len(leaders) > 1)
    if not len(known):
        words = (
            "This run shows nothing about robustness. Read Checks and Data below: the usual causes are a "
            "wrong normalization or class order, a weak method, and a model that gives no gradient."
        )
        return [Note("What does it mean?", words)]
    return [
        _how_large(known, rows, norm, summary["data"]["levels"]),
        _survival(known, rows, norm, summary),
        _meaning(known, summary),
    ]
