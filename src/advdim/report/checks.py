"""The section that says how the distances were checked."""

from advdim.attacks.findings import FINDINGS, audit_sentence
from advdim.report.account import plain_table
from advdim.report.blocks import Block, Section
from advdim.report.formats import network_title
from advdim.runs.run import Run

SHOWN_AUDITS = 8  # more are folded away


def checks(run: Run) -> Section:
    networks, settings = run.summary["networks"], run.summary["settings"]
    records = [
        {
            "network": network_title(n, settings),
            "attacks": count,
            "found": FINDINGS[name][0],
            "done": FINDINGS[name][1],
        }
        for n in networks
        for name, count in n["findings"].items()
    ]
    blocks: list[Block] = [
        "Every distance is that of an example that fooled the model itself in float32, with a margin. It "
        "is an upper bound: a better attack can only lower it. An image that was not fooled has an "
        "infinite distance and stays in every count."
    ]
    audits = [
        {"network": network_title(n, settings), "audit": audit_sentence(verdict)}
        for n in networks
        for verdict in n.get("audits", ())
    ]
    if len(audits) == 1:
        blocks.append(audits[0]["audit"])
    elif audits:
        caption = "The images that decide each figure were attacked again, in ways that fail differently."
        blocks.append(plain_table("audits", caption, audits, folded=len(audits) > SHOWN_AUDITS))
    checked, queries = (sum(n[key] for n in networks) for key in ("spot_checked", "spot_queries"))
    if checked:
        beaten = any({"spot_check", "outdone"} & n["findings"].keys() for n in networks)
        verdict = "It found smaller examples; see below." if beaten else "It found no smaller example."
        blocks.append(
            f"A gradient-free spot check spent {queries:,} queries on {checked} of the most robust-looking "
            f"images. {verdict}"
        )
    if run.summary["settings"]["method"] != "auto":
        blocks.append(
            "Only the method auto challenges its figures. These distances may be far above the least."
        )
    if records:
        blocks.append(
            plain_table("diagnostics", "What the diagnostics found, and what was done about it.", records)
        )
    else:
        blocks.append("No diagnostic fired.")
    return Section("Checks", blocks)
