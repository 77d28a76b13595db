"""What the file of a trained network did not say of itself before 0.3.0."""

import json
import re
from pathlib import Path
from typing import Any

REGIME_IN_NAME = re.compile(r"-(standard|adversarial|jpeg|denoise)-\d+(\.\w+)?$")


def upgraded_description(file: Path, about: dict[str, Any]) -> dict[str, Any]:
    """With the "regime" that its name tells, and the "fit" of the study in whose folder it lies."""
    in_name = REGIME_IN_NAME.search(file.stem)
    regime = about.get("regime") or (in_name[1] if in_name else "standard")
    return about | {"regime": regime, "fit": about.get("fit") or _fit_of_its_study(file.resolve())}


def _fit_of_its_study(file: Path) -> str | None:
    try:
        summary = json.loads((file.parent.parent / "summary.json").read_bytes())
        names = {Path(network["checkpoint"]).name for network in summary["networks"]}
        return summary["settings"]["fit"] if file.name in names else None
    except (OSError, ValueError, KeyError, TypeError):  # the file was copied out of its study
        return None
