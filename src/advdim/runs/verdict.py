"""The gate's verdict. It is kept under `gate` in the summary alone, and the page is rendered from that."""

from typing import Any

WITHDRAWN: dict[str, Any] = {
    "passed": None,
    "reason": "a later run into this folder has not finished",
    "conditions": [],
}
OUTCOMES = {True: "passed", False: "failed", None: "has no verdict"}


def sentence(summary: dict[str, Any]) -> str:
    """Empty for a run that is no gate."""
    gate = summary.get("gate")
    return f"The release gate {OUTCOMES[gate['passed']]}: {gate['reason']}." if gate else ""
