"""The report of `measure` and of `study`."""

from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from advdim.analysis import chance, curves
from advdim.analysis.budgets import budget_table, size_table
from advdim.analysis.loose import is_loose
from advdim.analysis.models import paired_table
from advdim.analysis.scaling import scaling_table
from advdim.analysis.targeted import pools
from advdim.report import (
    account,
    accuracy,
    certificates,
    classes,
    explanation,
    gate,
    localization,
    models,
    next_step,
    paper,
    plain,
    rates,
    scaling,
    seeds,
    targeted,
    untargeted,
)
from advdim.report.blocks import Block, Plot, Report, Section, Table
from advdim.report.challenges import challenged
from advdim.report.checks import checks
from advdim.report.formats import listing, with_mark
from advdim.report.pictures import gallery_figure
from advdim.runs.run import Run


def report(run: Run) -> Report:
    summary, settings = run.summary, run.summary["settings"]
    study, norm = summary["kind"] == "study", settings["norm"]
    parts = {"": run} if study else run.by_model()
    several = len(parts) > 1
    title = "Robustness against resolution" if study else f"Robustness of {listing(parts)}"
    title += ", on synthetic images" * bool(settings.get("synthetic"))
    closing = models.for_each(parts, account.data) + models.for_each(parts, account.method)
    sections = gate.sections(summary.get("gate", {})) + account.failures(run)
    if "samples" not in run.tables:
        return Report(title, "No network was measured, because its jobs failed.", sections + closing)

    rows, exponents = curves.untargeted(run.samples), scaling_table(run.samples)
    names = {model: parts.get(model, run).summary["data"]["classes"] for model in rows["model"].unique()}
    table, picks = size_table(rows, norm), picks_of(run)
    budgets = challenged(run, accuracy.named_budgets(settings))
    table["most_robust"] = not several and _among(table, picks)
    shown = accuracy.with_budgets(table, rows, budgets)
    best, leaders = picks.merge(rows), _leaders(picks.merge(shown), study)
    results: dict[str, Any] = {"results": shown, "scaling": exponents}
    if settings.get("eps"):  # even if none is left, so that a rebuilt summary loses those that it had
        results["robust_accuracy"] = budget_table(rows, list(budgets.values())).assign(norm=norm)

    chosen = study and len(table) > len(picks)
    answer, details = plain.answer(leaders, norm, chosen=chosen), plain.robust(leaders, rows, norm, budgets)
    sections.append(accuracy.section(run, table, folded=several and bool(budgets)))
    if several:
        paired = results["paired"] = paired_table(rows, norm, budgets)
        terminal = models.overview(shown, paired, norm, budgets)
        sections.append(models.section(terminal, paired, budgets))
        details.append(models.verdict(paired, leaders))
    else:
        terminal = _with_budgets(untargeted.main_table(shown, norm, short=True), norm, budgets)
        answer = _joined(answer, plain.at_lowest(picks.merge(table), leaders, norm, chosen=chosen))
    if study:
        answer = _joined(answer, scaling.sentence(exponents))
        details.append(seeds.coverage(rows))
    answer = _joined(answer, _doubts(rows, table, names, several), _weak_attack(run, budgets))
    if missing := [name for name in parts if several and name not in names]:
        answer += f" There is no result for {listing(missing)}: see Failed jobs."
    if "certificates" in run.tables:
        certified = results["certified"] = certificates.radius_table(run.tables["certificates"], settings)
        sections.append(certificates.section(run.tables["certificates"], certified, summary))
        details.append(
            certificates.sentence(certified, leaders, settings["sigma"], summary["data"]["labelled"])
        )

    statements = [untargeted.statement(top, norm) for top in leaders.to_dict("records")]
    by_mse = [rates.section(rows, statements, norm), *scaling.sections(table, exponents)]
    by_mse += untargeted.sections(run, best, table)
    by_photo = classes.sections(run, leaders, names, budgets) + models.for_each(parts, _examples)
    if study:
        further, found = _of_study(run, best, picks.merge(table))
        sections, results = sections + by_mse + further + by_photo, results | found
    else:
        sections += by_photo + by_mse
    aimed, overheads = _targeted(parts, picks)
    results |= {"overhead": pd.concat(overheads)} if overheads else {}
    if overheads and not several:
        details.insert(0, targeted.sentence(overheads[0], leaders))
    if study:
        aimed.append(_as_in_the_paper(best, overheads, with_rates=chosen))
    results = {k: v.to_dict("records") if isinstance(v, pd.DataFrame) else v for k, v in results.items()}
    sections += [*(section for section in aimed if section.blocks), checks(run), *closing]
    return Report(
        title,
        answer,
        sections,
        results,
        terminal,
        list(filter(None, details)),
        [*plain.notes(run, leaders), *next_step.notes(run, leaders)],
    )


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def picks_of(run: Run) -> pd.DataFrame:
    """A study's most robust network at each resolution, and all of a `measure`."""
    rows = curves.untargeted(run.samples)
    if run.summary["kind"] != "study":
        return rows[curves.NETWORK].drop_duplicates()
    chosen = {int(r): name for r, name in run.summary.get("most_robust", {}).items()}
    if not chosen or is_loose(rows):  # a stored choice may have fallen on a loose network
        chosen |= curves.most_robust(run.tables.get("validation", rows), rows)
    picks = pd.DataFrame([(*name, r) for r, name in chosen.items()], columns=curves.NETWORK)
    return picks.sort_values("resolution")


def _among(table: pd.DataFrame, picks: pd.DataFrame) -> Any:
    return table.set_index(curves.NETWORK).index.isin(picks.set_index(curves.NETWORK).index)


def _leaders(picked: pd.DataFrame, study: bool) -> pd.DataFrame:
    """What the top of the page speaks of: each model, or the whole study, at its highest sound resolution."""
    groups = [picked] if study else [own for _, own in picked.groupby("model", sort=False)]
    return pd.concat((own if own["at_chance"].all() else own[~own["at_chance"]]).tail(1) for own in groups)


def _with_budgets(table: Table, norm: str, budgets: dict[str, float]) -> Table:
    """In place of the other units of MSE90, so that it fits a terminal."""
    if not budgets:
        return table
    kept = {name: cell for name, cell in table.columns.items() if name in ("px", "Accuracy", "Fooled")}
    mse90 = {name: cell for name, cell in table.columns.items() if name.startswith("MSE90")}
    return replace(table, columns=kept | accuracy.budget_columns(budgets, norm) | mse90)


def _of_study(run: Run, best: pd.DataFrame, picked: pd.DataFrame) -> tuple[list[Section], dict[str, Any]]:
    sections, results = seeds.sections(run.samples)
    results["most_robust"] = {r["resolution"]: [r["model"], r["regime"]] for r in picked.to_dict("records")}
    if "controls" in run.tables:
        section, results["controls"] = explanation.section(run)
        sections.append(section)
    if "separation" in run.tables:
        sections.append(localization.study_section(run, best, picked))
    return sections, results


def _as_in_the_paper(best: pd.DataFrame, overheads: list[pd.DataFrame], *, with_rates: bool) -> Section:
    """With one network at each resolution, the page's first curves are the paper's already."""
    blocks: list[Block] = [*paper.rate_plots({"": best})] if with_rates else []
    for overhead in overheads:
        if len(own := overhead.merge(best[curves.NETWORK].drop_duplicates())):
            blocks.append(paper.overhead_grid({"": own}))
    return Section("The most robust networks", blocks)


def _targeted(parts: dict[str, Run], picks: pd.DataFrame) -> tuple[list[Section], list[pd.DataFrame]]:
    """The section, if there were targets, and each model's table of their overhead."""
    found = {
        name: targeted.section(part.samples, picks.merge(part.samples), part.summary["data"]["classes"])
        for name, part in parts.items()
        if "samples" in part.tables and len(pools(part.samples))
    }
    sections = {name: found[name][0] if name in found else None for name in parts}
    return models.merged(sections), [overhead for _, overhead in found.values()]


def _examples(run: Run) -> Section | None:
    if "gallery" not in run.tables:
        return None
    data = run.summary["data"]
    draw = partial(gallery_figure, run.tables["gallery"], run.samples, data["classes"], data.get("sizes", {}))
    caption = "The first correctly classified images of the sample, with the smallest change found for each."
    if (run.tables["gallery"]["brightened"] > 1).any():
        caption += " Images that use only a part of their file's range are shown brighter."
    shown = curves.untargeted(run.samples).merge(run.tables["gallery"][curves.NETWORK].drop_duplicates())
    return Section("Examples", [Plot("gallery", with_mark(caption, shown), draw)])


def _weak_attack(run: Run, budgets: dict[str, float]) -> str:
    if budgets and run.summary["settings"]["effort"] == "quick" and "distance_default" not in run.samples:
        return "This is not the default attack, which may leave a lower robust accuracy."
    return ""


def _doubts(rows: pd.DataFrame, table: pd.DataFrame, names: dict[str, list[str]], several: bool) -> str:
    """Sentences on networks that may be hard to fool only because they do not read their images."""
    guessing = table[table["at_chance"]]
    if len(guessing):
        where, blind = " and ".join(map(str, guessing["resolution"].unique())), guessing["model"].unique()
        if several:
            which = f"{listing(blind)} {'is' if len(blind) == 1 else 'are'}"
        elif table["resolution"].is_unique:
            which = "The model is"
        else:
            which = f"Of {len(table)} networks, {len(guessing)} ended"
        return f"{which} at chance accuracy at {where} px: MSE90 means nothing there, and is in no exponent."
    return " ".join(
        f"{model if several else 'The model'} says one class, {names[model][said.iloc[0]]!r}, for every "
        "photo."
        for model, said in rows.groupby("model", sort=False)["prediction"]
        if table["images"].max() >= chance.LEAST_IMAGES and said.nunique() == 1
    )
