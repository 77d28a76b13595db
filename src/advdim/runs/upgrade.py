"""What a run lacks because an earlier advdim wrote it, supplied so that no reader has to ask."""

from typing import Any

import numpy as np
import pandas as pd

from advdim.runs.verdict import OPENING

ATTACK_TABLES = ("samples", "validation", "controls")
# The findings that make each flag true in a run that has none. Only another method than auto is outdone.
NO_GRADIENT = {"no_gradient", "misleading"}
LOOSE_BY = {
    "loose": NO_GRADIENT | {"outdone"},
    "mse_default_loose": NO_GRADIENT,
    "distance_default_loose": NO_GRADIENT,
}
Tables = dict[str, pd.DataFrame]


def upgraded(summary: dict[str, Any], tables: Tables) -> tuple[dict[str, Any], Tables]:
    """With `challenged` for each network, and `loose` for each row of an attack."""
    summary = _with_its_release(summary)
    if "data" in summary:
        summary = summary | {"data": {"levels": 255} | summary["data"]}
    if "gallery" in tables and "brightened" not in tables["gallery"]:
        tables = tables | {"gallery": tables["gallery"].assign(brightened=1.0)}
    if "pairs" in tables:  # a comparison keeps no findings that could tell
        flags = {flag: False for flag in ("loose_first", "loose_second") if flag not in tables["pairs"]}
        return summary, tables | {"pairs": tables["pairs"].assign(**flags)}
    if "networks" not in summary:
        return summary, tables
    budgets = _challenged(summary["settings"], tables.get("samples", pd.DataFrame()))
    networks = [entry | {"challenged": entry.get("challenged", budgets)} for entry in summary["networks"]]
    flagged = {name: _flagged(tables[name], networks) for name in ATTACK_TABLES if name in tables}
    summary = without_verdict_in_answer(summary) | {"networks": networks}
    if gate := summary.get("gate"):
        conditions = [c | {"loose": c.get("loose", False)} for c in gate.get("conditions", [])]
        summary["gate"] = gate | {"conditions": conditions} if conditions else gate
    return summary, tables | flagged


def without_verdict_in_answer(summary: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.2.0, the answer ended in the gate's verdict."""
    if "gate" not in summary or "answer" not in summary:
        return summary
    return summary | {"answer": summary["answer"].partition(OPENING)[0].rstrip()}


def _with_its_release(summary: dict[str, Any]) -> dict[str, Any]:
    """Release 0.2.0 called itself 0.1.0. Unlike that one, it recorded the revision of its attack."""
    versions = summary.get("versions", {})
    if versions.get("advdim") == "0.1.0" and "attack" in versions:
        return summary | {"versions": versions | {"advdim": "0.2.0"}}
    return summary


def _challenged(settings: dict[str, Any], rows: pd.DataFrame) -> list[float]:
    if settings["method"] != "auto" and "distance_default" not in rows:
        return []
    return np.atleast_1d(settings.get("eps") or []).tolist()  # `harden` has a single budget


def _flagged(rows: pd.DataFrame, networks: list[dict[str, Any]]) -> pd.DataFrame:
    for flag, findings in LOOSE_BY.items():
        if flag in rows:  # null where no attack made the row, as for the exact linear control
            rows = rows.assign(**{flag: rows[flag].astype("boolean").fillna(False).astype(bool)})
        elif flag == "loose" or flag.removesuffix("_loose") in rows:
            loose = [entry for entry in networks if findings & entry["findings"].keys()]
            rows = rows.assign(**{flag: _belongs_to(rows, loose)})
    return rows


def _belongs_to(rows: pd.DataFrame, networks: list[dict[str, Any]]) -> pd.Series:
    found = pd.Series(False, rows.index)
    for entry in networks:
        keys = [key for key in ("model", "regime", "resolution", "seed") if key in entry and key in rows]
        found |= (rows[keys] == [entry[key] for key in keys]).all(axis=1)
    return found
