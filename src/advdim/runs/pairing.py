"""Two runs side by side: which of their photos are the same, and what else sets them apart."""

from typing import Any

import pandas as pd

from advdim.analysis.curves import untargeted
from advdim.errors import InputError
from advdim.runs.run import Run

ATTACK = ("method", "norm", "effort", "step", "queries")
RESIZING, NORMALIZATION, DEFENSE = ("fit", "sizes"), ("mean", "std"), ("defense", "jpeg_quality")


def check_comparable(run: Run) -> None:
    if run.summary["kind"] not in ("measure", "study") or "samples" not in run.tables:
        raise InputError(f"{run.folder} has no rows of a measure or study run to compare.")


def photo_digests(run: Run) -> dict[str, str]:
    """By file name. Empty for a run that lists none."""
    table = run.tables.get("photos", run.tables.get("split", pd.DataFrame()))
    return dict(zip(table["file"], table["digest"], strict=True)) if "digest" in table else {}


def _digests(run: Run) -> pd.Series | None:
    """Those of the attacked photos. Copies are numbered, so that they pair one to one."""
    if not (listed := photo_digests(run)):
        return None
    digests = pd.Series(listed).filter(run.samples["file"].unique()).sort_index()
    return digests + "-" + digests.groupby(digests).cumcount().astype(str)


def identified(first: Run, second: Run) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Both runs' untargeted rows with the column `photo`: its content if both know it, or else its name."""
    sides = [(untargeted(run.samples), _digests(run)) for run in (first, second)]
    known = all(digests is not None for _, digests in sides)
    a, b = (
        rows.assign(photo=rows["file"].map(digests) if known else rows["file"]) for rows, digests in sides
    )
    return a, b


def of_one_data_set(first: Run, second: Run) -> bool:
    """Whether they share a photo, or else their classes and a file's name, as photos saved again would."""
    a, b = identified(first, second)
    same_classes = first.summary["data"]["classes"] == second.summary["data"]["classes"]
    return bool(a["photo"].isin(b["photo"]).any() or (same_classes and a["file"].isin(b["file"]).any()))


def differences(first: Run, second: Run) -> dict[str, str]:
    """In words, under the keys "attack", "photos" and "preprocessing", where the runs differ in them."""

    def described(run: Run) -> dict[str, Any]:
        settings = run.summary["settings"]
        revision = run.summary["versions"]["attack"]
        quality = settings.get("jpeg_quality") if settings.get("defense") == "jpeg" else None
        resize = run.summary["data"].get("resize", settings["fit"])
        return settings | {"jpeg_quality": quality, "revision": revision, "fit": resize}

    a, b = described(first), described(second)

    def changed(keys: tuple[str, ...]) -> str:
        return ", ".join(
            f"{key} {b.get(key) or 'none'} against {a.get(key) or 'none'}"
            for key in keys
            if a.get(key) != b.get(key)
        )

    # The same pixels may come about in ways that are named differently, and another file may hold its mean.
    inputs = [run.summary["data"].get("inputs") for run in (first, second)]
    resizing = () if inputs[0] and inputs[0] == inputs[1] else RESIZING
    normalization = NORMALIZATION if a.get("model") == b.get("model") else ()
    found = {
        "attack": changed((*ATTACK, "revision")),
        "photos": _other_photos(first, second),
        "preprocessing": changed((*resizing, *normalization, *DEFENSE)),
    }
    return {aspect: words for aspect, words in found.items() if words}


def _other_photos(first: Run, second: Run) -> str:
    a, b = (set(rows["photo"]) for rows in identified(first, second))
    if a != b:
        return f"{len(a & b)} are shared, of {len(b)} against {len(a)}"
    by_name = _digests(first) is None or _digests(second) is None
    if by_name and first.summary["data"]["fingerprint"] != second.summary["data"]["fingerprint"]:
        return "their fingerprints are not the same, and they were matched by name"
    return ""
