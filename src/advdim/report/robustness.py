"""The report of `measure` and of `study`."""

from functools import partial

import pandas as pd

from advdim.analysis import chance, curves
from advdim.analysis.scaling import scaling_table
from advdim.analysis.targeted import pools
from advdim.attacks.findings import loose
from advdim.report import account, explanation, gate, localization, seeds, targeted, untargeted
from advdim.report.blocks import Plot, Report, Section
from advdim.report.checks import checks
from advdim.report.pictures import gallery_figure
from advdim.runs.run import Run
from advdim.runs.verdict import sentence


def report(run: Run) -> Report:
    summary, settings = run.summary, run.summary["settings"]
    title = "Robustness against resolution" + ", on synthetic images" * bool(settings.get("synthetic"))
    closing = [account.data(run), account.method(run)]
    opening = gate.sections(summary.get("gate", {})) + account.failures(run)
    verdict = f" {sentence(summary['gate'])}" if "gate" in summary else ""
    if "samples" not in run.tables:
        return Report(title, f"No network was measured, because its jobs failed.{verdict}", opening + closing)

    rows, names = run.samples, summary["data"]["classes"]
    table, scaling = curves.network_table(rows), scaling_table(rows)
    chosen = summary.get("most_robust") or curves.most_robust(rows)
    picks = pd.DataFrame([(*name, int(r)) for r, name in chosen.items()], columns=curves.NETWORK).sort_values(
        "resolution"
    )
    table["most_robust"] = table.set_index(curves.NETWORK).index.isin(picks.set_index(curves.NETWORK).index)
    best, leaders = picks.merge(rows), picks.merge(table)

    sound = leaders if leaders["at_chance"].all() else leaders[~leaders["at_chance"]]
    answer = untargeted.answer(sound, scaling, settings["norm"], len(table) > len(leaders))
    answer += _doubts(rows, table, names)
    if loose(summary["networks"]):
        answer += " The attack was a weak one here (see Checks), so far smaller changes may be enough."
    answer += verdict
    results = {"results": table.to_dict("records"), "scaling": scaling.to_dict("records")}
    sections = opening + untargeted.sections(
        curves.untargeted(rows), curves.untargeted(best), table, scaling, settings["norm"]
    )
    if summary["kind"] == "study":
        answer += f" {seeds.coverage(rows)}"
        compared, tables = seeds.sections(rows)
        sections, results = sections + compared, results | tables
    if len(pools(rows)):
        section, overhead = targeted.section(rows, best, names)
        sections.append(section)
        results["overhead"] = overhead.to_dict("records")
    if "controls" in run.tables:
        section, controls = explanation.section(run)
        sections.append(section)
        results["controls"] = controls.to_dict("records")
    if "separation" in run.tables:
        sections.append(localization.study_section(run, curves.untargeted(best), leaders))
    if "gallery" in run.tables:
        caption = (
            "The first correctly classified images of the sample, with the smallest change found for each."
        )
        sections.append(
            Section(
                "Examples",
                [
                    Plot(
                        "gallery",
                        caption,
                        partial(
                            gallery_figure,
                            run.tables["gallery"],
                            rows,
                            names,
                            run.summary["data"].get("sizes", {}),
                        ),
                    )
                ],
            )
        )
    terminal = untargeted.main_table(table, settings["norm"], short=True)
    return Report(title, answer, [*sections, checks(run), *closing], results, terminal)


def _doubts(rows: pd.DataFrame, table: pd.DataFrame, names: list[str]) -> str:
    """Sentences on networks that may be hard to fool only because they do not read their images."""
    guessing = table[table["at_chance"]]
    if len(guessing):
        where = " and ".join(map(str, guessing["resolution"].unique()))
        which = (
            "The model is"
            if table["resolution"].is_unique
            else f"Of {len(table)} networks, {len(guessing)} ended"
        )
        return f" {which} at chance accuracy at {where} px: MSE90 means nothing there, and is in no exponent."
    if table["images"].max() >= chance.LEAST_IMAGES and rows["prediction"].nunique() == 1:
        return f" The model says one class, {names[rows['prediction'].iloc[0]]!r}, for every photo."
    return ""
