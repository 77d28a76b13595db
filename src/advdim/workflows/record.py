"""The record of a run: its settings with every default filled in, and all else that decided its rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from advdim import storage
from advdim.attacks.algorithms.pgd import PGD
from advdim.attacks.algorithms.registry import NAMED
from advdim.jobs.denoising import denoiser_plan
from advdim.models.checkpoint import weights_digest
from advdim.runs import invocation
from advdim.runs.changes import held_against
from advdim.runs.redaction import redacted
from advdim.runs.run import SETTINGS, WORKFLOWS, Run, plain, replace_outputs, write_summary
from advdim.runs.sources import file_digests
from advdim.settings.common import Common, Denoiser
from advdim.settings.files import RECORD, applicable, as_toml, without_none
from advdim.workflows.measure.models import OWN
from advdim.workflows.target.preparing import Candidate
from advdim.workflows.target.target import Target

HEADING = "Every setting of this run. `advdim rerun THIS_FOLDER --out NEW` runs it again."


@dataclass(frozen=True)
class Record:
    """Taken before the work starts, since a file may be edited during a long run."""

    settings: Mapping[str, Common]  # by the name of their model
    device: torch.device
    facts: dict[str, Any]

    def added_to(self, run: Run) -> Run:
        """Also writes the run's settings.toml."""
        summary, asked = run.summary, invocation.current()
        command = asked.command or f"advdim.{'rerun' if asked.repeats else WORKFLOWS[summary['kind']]}(...)"
        facts = {"command": command, "photos": summary["data"]["fingerprint"]} | self.facts
        facts["weights"] = facts["weights"] | _trained_weights(run)
        facts, values = redacted(plain([facts, self._values(summary)]))
        about = {key: summary[key] for key in ("kind", "device", "versions")} | facts
        storage.write_text(run.folder / SETTINGS, as_toml(values | {RECORD: about}, self._remarks(values)))
        replace_outputs(run.folder, RECORD, [run.folder / SETTINGS])

        summary = summary | {RECORD: facts | {"settings": values}}
        if asked.repeats:
            # As they are stored, since Parquet changes the types of some columns.
            stored = {name: pd.read_parquet(run.folder / f"{name}.parquet") for name in run.tables}
            summary["rerun"] = held_against(asked.repeats, Run(run.folder, summary, stored))
        write_summary(run.folder, summary)
        return replace(run, summary=summary)

    def _values(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Several or named models get a table each, for what they do not have to share."""
        each = {
            name: _resolved(settings, summary | summary.get("models", {}).get(name, {}), self.device)
            for name, settings in self.settings.items()
        }
        first, *others = each.values()
        if "models" not in summary:
            return first
        own = ("model", *OWN)
        shared = {k: v for k, v in first.items() if k not in own and all(o.get(k) == v for o in others)}
        if any(other.get("sizes") != first.get("sizes") for other in others):
            shared.pop("resolutions", None)
            # As they were asked for, since one number keeps each model's own proportions.
            shared |= without_none({key: summary["settings"][key] for key in ("resolutions", "sizes")})
        return shared | {"models": {name: {k: v[k] for k in own if k in v} for name, v in each.items()}}

    def _remarks(self, values: dict[str, Any]) -> list[str]:
        written = {"out", *values, *(key for own in values.get("models", {}).values() for key in own)}
        fields = type(next(iter(self.settings.values()))).model_fields
        unset = ", ".join(key for key in fields if key not in written)
        return [HEADING, "Paths count from record.directory.", f"Not in use, or left to the input: {unset}."]


def record_of(settings: Common, device: torch.device, **given: Any) -> Record:
    """`given` are the arguments that may be objects, by their names."""
    return Record({"": settings}, device, _facts([settings], {}, given))


def record_of_models(candidates: Sequence[Candidate], targets: Sequence[Target], **given: Any) -> Record:
    model = next((one.model for one in candidates if one.model is not None), None)
    transform = next((one.transform for one in candidates if one.transform is not None), None)
    each = {target.name: target.settings for target in targets}
    weights = {target.name: weights_digest(target.model) for target in targets}
    facts = _facts(each.values(), weights, {"model": model, "transform": transform} | given)
    return Record(each, targets[0].device, facts)


def _facts(each: Iterable[Common], weights: dict[str, str], given: Mapping[str, Any]) -> dict[str, Any]:
    files = {name: digest for one in each for name, digest in file_digests(one.model_dump()).items()}
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "directory": str(Path.cwd()),
        "in_memory": [name for name, value in given.items() if _is_object(value)],
        "weights": weights,
        "files": files,
    }


def _is_object(value: Any) -> bool:
    return value is not None and not isinstance(value, str | Path)


def _trained_weights(run: Run) -> dict[str, str]:
    """Those that training began and ended with. A job that an earlier release finished has neither."""
    trained = {n["checkpoint"]: n["training"] for n in run.summary.get("networks", []) if "checkpoint" in n}
    trained |= {stage["file"]: stage for stage in run.summary.get("stages", [])}
    found = {}
    for name, notes in trained.items():
        if "initial_weights" in notes:
            found[f"{name} before training"] = notes["initial_weights"]
        if "weights" in notes:
            found[name] = notes["weights"]
    return found


def _resolved(settings: Common, summary: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The summary's settings, and whatever they left to the data, the device or the attack."""
    values, data = dict(summary["settings"]), summary["data"]
    sizes = list(data.get("sizes", {}).values())
    chosen = {
        "resolutions": data.get("resolutions") or sorted(min(size) for size in sizes),
        "sizes": sorted(size for size in sizes if size[0] != size[1]) or None,
        "split": data.get("split"),
        "step": PGD.step,
        "queries": getattr(NAMED.get(values["method"]), "queries", None),
    }
    values |= {key: value for key, value in chosen.items() if key in values and values[key] is None}
    values |= {"device": str(device), "out": None}
    if "denoiser" in summary and not values["denoiser"]["weights"]:
        values["denoiser"] = vars(denoiser_plan(Denoiser(**values["denoiser"]), device))
    elif "denoiser" not in summary:
        values["denoiser"] = None
    return applicable(type(settings), values, settings.model_fields_set)
