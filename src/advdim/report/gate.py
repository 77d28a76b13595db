"""The section that lists the conditions of a release gate."""

from typing import Any

import pandas as pd

from advdim.report.blocks import Section, Table
from advdim.report.formats import figure, fixed, text

TITLE, TABLE = "Release gate", "gate"


def sections(gate: dict[str, Any]) -> list[Section]:
    if not gate.get("conditions"):
        return []
    columns = {
        "Condition": text("name"),
        "Verdict": lambda row: "met" if row["passed"] else "NOT MET",
        "Value": figure(fixed("value")),
        "Limit": fixed("limit"),
        "Finding": text("reason"),
    }
    caption = "Every condition must be met. One that cannot be judged is not."
    unmet = [f"Not met: {c['reason']}." for c in gate["conditions"] if not c["passed"]]
    table = Table(TABLE, caption, pd.DataFrame(gate["conditions"]), columns, folded=True)
    return [Section(TITLE, [*(unmet or [f"All {len(table.data)} conditions are met."]), table])]
