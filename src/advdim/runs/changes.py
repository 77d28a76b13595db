"""What sets a run apart from the one that it repeats."""

from typing import Any

from advdim.runs.pairing import photo_digests
from advdim.runs.run import Run

NAMED_PHOTOS = 3  # of those that changed in one way; the rest are counted
DIGESTS = {"weights": "The weights of {} have changed.", "files": "The file {} has changed."}


def held_against(earlier: Run, run: Run) -> dict[str, Any]:
    """The summary's account of a rerun."""
    names = (earlier.tables.keys() | run.tables.keys()) - {"thumbnails"}  # which only illustrate the rows
    differing = sorted(name for name in names if not _same_rows(earlier, run, name))
    return {
        "of": str(earlier.folder),
        "same_rows": not differing,
        "differing_tables": differing,
        "changed": [*_inputs(earlier, run), *_photos(earlier, run), *_machine(earlier.summary, run.summary)],
    }


def sentences(rerun: dict[str, Any]) -> list[str]:
    outcome = f"The rows are the same as those of {rerun['of']}."
    if not rerun["same_rows"]:
        outcome = f"The rows differ from those of {rerun['of']}, in {', '.join(rerun['differing_tables'])}."
    return [outcome, *(rerun["changed"] or ["Nothing that advdim records has changed."])]


def _same_rows(earlier: Run, run: Run, name: str) -> bool:
    if name not in earlier.tables or name not in run.tables:
        return False
    return earlier.tables[name].equals(run.tables[name])


def _inputs(earlier: Run, run: Run) -> list[str]:
    if "record" not in earlier.summary:
        return ["The earlier run has no digests of its weights or code, so a change in them cannot be told."]
    old, new = earlier.summary["record"], run.summary["record"]
    found = []
    for key in sorted(old["settings"].keys() | new["settings"].keys()):
        then, now = (record["settings"].get(key, "not set") for record in (old, new))
        if then != now:
            found.append(f"The setting {key} was {then}, and is {now}.")
    for kind, words in DIGESTS.items():
        found += [words.format(name) for name in _differing(old[kind], new[kind])]
    return found


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Among the names that both have."""
    return sorted(name for name in old if name in new and old[name] != new[name])


def _photos(earlier: Run, run: Run) -> list[str]:
    if earlier.summary["data"]["fingerprint"] == run.summary["data"]["fingerprint"]:
        return []
    old, new = photo_digests(earlier), photo_digests(run)
    groups = {
        "altered": _differing(old, new),
        "added": sorted(new.keys() - old.keys()),
        "no longer used": sorted(old.keys() - new.keys()),
    }
    told = [f"{len(names)} {how} ({_some(names)})" for how, names in groups.items() if names]
    if not (old and new and told):
        return ["The photos have changed, or their labels or splits."]
    return [f"The photos have changed: {'; '.join(told)}."]


def _some(names: list[str]) -> str:
    return ", ".join(names[:NAMED_PHOTOS]) + (" and others" if names[NAMED_PHOTOS:] else "")


def _machine(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    found = [
        f"The version of {name} was {old['versions'][name]}, and is {new['versions'][name]}."
        for name in _differing(old["versions"], new["versions"])
    ]
    if old["device"] != new["device"]:  # that of a CPU includes its threads
        found.append(f"The device was {old['device']}, and is {new['device']}.")
    return found
