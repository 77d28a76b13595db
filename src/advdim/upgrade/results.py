"""What the summary and the rows of an earlier advdim lack."""

from typing import Any

import numpy as np
import pandas as pd

ATTACK_TABLES = ("samples", "validation", "controls")
# The findings that make each flag true in a run that has none. Only another method than auto is outdone.
NO_GRADIENT = {"no_gradient", "misleading"}
LOOSE_BY = {
    "loose": NO_GRADIENT | {"outdone"},
    "mse_default_loose": NO_GRADIENT,
    "distance_default_loose": NO_GRADIENT,
}
FIRST_ATTACK = "3"  # the revision of the attack in 0.1.0, which did not record it
VERDICT_OPENING = "The release gate "
Tables = dict[str, pd.DataFrame]


def upgraded(summary: dict[str, Any], tables: Tables) -> tuple[dict[str, Any], Tables]:
    """With `challenged` for each network, and `loose` for each row of an attack."""
    summary = _with_its_release(summary)
    if "data" in summary:
        summary = summary | {"data": {"levels": 255} | summary["data"]}
    if "gallery" in tables and "brightened" not in tables["gallery"]:
        tables = tables | {"gallery": tables["gallery"].assign(brightened=1.0)}
    if "hardened" in summary and "stages" not in summary:  # up to 0.2.0 there was one, and no curve
        eps = summary["settings"]["eps"]
        stage = summary["training"] | {"eps": eps, "file": summary["hardened"], "regime": "hardened"}
        summary = summary | {"stages": [stage | {"losses": []}], "budget": eps}
    if "controls" in tables:
        summary = {"explained": summary["settings"]["backbones"][0]} | summary
    if "pairs" in tables:
        return _comparison(summary, tables)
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
    return summary | {"answer": summary["answer"].partition(VERDICT_OPENING)[0].rstrip()}


def _with_its_release(summary: dict[str, Any]) -> dict[str, Any]:
    """Release 0.2.0 called itself 0.1.0. Unlike that one, it recorded the revision of its attack."""
    versions = summary.get("versions", {})
    if versions.get("advdim") != "0.1.0":
        return summary
    known = {"advdim": "0.2.0"} if "attack" in versions else {"attack": FIRST_ATTACK}
    return summary | {"versions": versions | known}


def _comparison(summary: dict[str, Any], tables: Tables) -> tuple[dict[str, Any], Tables]:
    """It keeps no findings that could tell a loose figure."""
    unknown: dict[str, Any] = dict.fromkeys(("loose_first", "loose_second"), False)
    if "differences" not in summary:  # 0.1.0 kept only the MSE of the photos that both got right
        unknown |= dict.fromkeys(("right_first", "right_second", "own_first", "own_second"), np.nan)
        unknown |= dict.fromkeys(("at_chance_first", "at_chance_second"), False)
        by_name = {"some runs": {"photos": "they were matched by name"}}
        summary = summary | {"norm": "l2", "differences": {} if summary["same_data"] else by_name}
    lacking = {name: value for name, value in unknown.items() if name not in tables["pairs"]}
    return summary, tables | {"pairs": tables["pairs"].assign(**lacking)}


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
