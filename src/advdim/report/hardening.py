"""The page of `advdim harden`: clean and robust accuracy, before and after."""

import shlex
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from advdim.analysis.calls import per_call
from advdim.analysis.chance import near_chance
from advdim.analysis.loose import is_loose, loose_column, marked
from advdim.analysis.seeds import as_columns
from advdim.bounds.budget import chances_at, collapsed, paired_change, robust_share
from advdim.bounds.quantile import Estimate
from advdim.plots.accuracy import Curve, accuracy_figure
from advdim.report import account, formats
from advdim.report.blocks import Note, Plot, Report, Section, Table
from advdim.report.checks import checks
from advdim.report.formats import interval, text, with_mark
from advdim.report.trade import trade, training
from advdim.runs.run import Run
from advdim.settings.typed import show_budget
from advdim.smoothing.sampling import ceiling
from advdim.smoothing.settings import Smoothing

TITLE = "Hardening"
STAGES = ("original", "hardened")
NAMED = 3  # collapsed classes in the verdict
NONE_KEPT = "No model was kept. These figures are the mildest one's."
SMOOTHED = "These figures are of each model smoothed with noise, and say nothing of it without that."
SMALLER = "Try a smaller budget, more photos or more --epochs."


@dataclass(frozen=True)
class Measure:
    """What judges the two models: the default attack, or the certificates of their smoothed versions."""

    table: str
    column: str
    words: str
    method: str


ATTACKED = Measure("samples", "distance", "robust accuracy", "under the default attack")
CERTIFIED = Measure("certificates", "radius", "certified accuracy", "for the smoothed models")


class Pair:
    """The original and the hardened model, on the same photos."""

    def __init__(self, rows: pd.DataFrame, measure: Measure, eps: float) -> None:
        self.rows, self.measure, self.eps = rows, measure, eps
        self.of = {stage: rows[rows["regime"] == stage].sort_values("file") for stage in STAGES}
        self.distances = {stage: per_call(own, measure.column) for stage, own in self.of.items()}

    def change_at(self, budget: float) -> Estimate:
        return paired_change(*(chances_at(self.distances[stage], budget) for stage in STAGES))


def report(run: Run) -> Report:
    summary = run.summary
    measure = CERTIFIED if "smoothing" in summary else ATTACKED
    rows = run.tables.get(measure.table)
    if rows is None or set(rows["regime"]) != set(STAGES):
        answer = "The model was trained, but the attacks failed, so nothing is known of its robustness."
        return Report(TITLE, answer, [*account.failures(run), training(run), account.data(run)])

    pair, names = Pair(rows, measure, summary["budget"]), summary["data"]["classes"]
    budget = show_budget(pair.eps, summary["settings"]["norm"])
    shown, classes = _before_and_after(pair, budget), _by_class(rows, measure, pair.eps, names)
    clean, robust = pair.change_at(0), replace(pair.change_at(pair.eps), loose=is_loose(rows))
    guessing, fallen = _is_guessing(pair.of["hardened"], len(names)), classes[classes["collapsed"]]
    helped = robust.low > 0 and not guessing and fallen.empty and bool(summary["hardened"])

    verdict = _verdict(robust, guessing, fallen) if summary["hardened"] else NONE_KEPT
    answer = (
        f"{verdict} On {rows['file'].nunique():,} held-out photos, {measure.words} at {budget} "
        f"went {_moved(shown.data, 'robust_accuracy', robust)}."
    )
    details = [f"Clean accuracy went {_moved(shown.data, 'accuracy', clean)}."]
    gain = as_columns("accuracy", clean) | as_columns("robust_accuracy", robust) | loose_column(rows)
    results = {"results": shown.data.to_dict("records"), "gain": gain}
    results |= {"helped": helped, "collapsed": list(fallen["class"])}

    sections = account.failures(run)
    sections.append(Section("Before and after", [shown, _curves(run, pair), _class_table(classes, measure)]))
    if traded := trade(run):
        section, shown = traded
        sections.append(section)
        results["trade"] = shown.data.to_dict("records")
    sections.append(training(run))
    if measure is CERTIFIED:
        details.append(SMOOTHED)
    else:
        sections.append(checks(run))
    sections.append(account.data(run))
    return Report(TITLE, answer, sections, results, shown, details, [_next(run, helped)])


def _before_and_after(pair: Pair, budget: str) -> Table:
    table = pd.DataFrame(
        {"model": stage, "images": pair.rows["file"].nunique()}
        | as_columns("accuracy", robust_share(pair.distances[stage], 0))
        | as_columns("robust_accuracy", robust_share(pair.distances[stage], pair.eps))
        | loose_column(pair.of[stage])
        for stage in STAGES
    )
    columns = {
        "Model": text("model"),
        "Clean accuracy": interval("accuracy", ".1%"),
        f"{pair.measure.words.capitalize()} at {budget}": formats.figure(interval("robust_accuracy", ".1%")),
    }
    caption = f"Shares of all held-out photos, {pair.measure.method}, with exact 95% intervals."
    return Table("hardening", caption, table, columns)


def _curves(run: Run, pair: Pair) -> Plot:
    top = ceiling(Smoothing(**run.summary["smoothing"])) if pair.measure is CERTIFIED else None
    curves = [
        Curve(
            pair.distances[stage], marked(stage, is_loose(pair.of[stage])), certified=bool(top), ceiling=top
        )
        for stage in STAGES
    ]
    caption = with_mark(f"{pair.measure.words.capitalize()} at every budget, with 95% bands.", pair.rows)
    draw = partial(accuracy_figure, curves, run.summary["settings"]["norm"], budgets=[pair.eps])
    return Plot("accuracy", caption, draw)


def _is_guessing(rows: pd.DataFrame, classes: int) -> bool:
    said = rows["prediction"].fillna(classes)  # to abstain is to say no class
    return near_chance(list(rows["label"]), list(said), classes)


def _moved(table: pd.DataFrame, column: str, gain: Estimate) -> str:
    points = f"{100 * gain.value:+.1f} points, 95% interval {100 * gain.low:+.1f} to {100 * gain.high:+.1f}"
    before, after = (
        marked(f"{row[column]:.1%}", gain.loose and row["loose"]) for row in table.to_dict("records")
    )
    return f"from {before} to {after} ({points})"


def _by_class(rows: pd.DataFrame, measure: Measure, eps: float, names: list[str]) -> pd.DataFrame:
    """Each class's accuracy, clean and at `eps`. Those that lost the most come first."""
    records = []
    for label, own in rows.groupby("label"):
        record = {"class": names[int(str(label))], "images": own["file"].nunique(), "loose": is_loose(own)}
        for stage in STAGES:
            distances = per_call(own[own["regime"] == stage], measure.column)
            record[f"accuracy_{stage}"] = robust_share(distances, 0).value
            record[f"robust_accuracy_{stage}"] = robust_share(distances, eps).value
        records.append(record)
    table = pd.DataFrame(records)
    before, after = (table[f"accuracy_{stage}"] for stage in STAGES)
    table["collapsed"] = collapsed(before * table["images"], after * table["images"])
    return table.loc[(after - before).sort_values(kind="stable").index]


def _class_table(classes: pd.DataFrame, measure: Measure) -> Table:
    def moved(column: str) -> formats.Cell:
        return lambda row: " to ".join(f"{row[f'{column}_{stage}']:.1%}" for stage in STAGES)

    columns = {
        "Class": text("class"),
        "Photos": text("images"),
        "Clean accuracy": lambda row: moved("accuracy")(row) + " (collapsed)" * row["collapsed"],
        measure.words.capitalize(): formats.figure(moved("robust_accuracy")),
    }
    caption = "Each class, from the original to the hardened model. Those that lost the most come first."
    return Table("hardening_by_class", caption, classes, columns)


def _verdict(gain: Estimate, guessing: bool, fallen: pd.DataFrame) -> str:
    if guessing:
        return "Hardening did not help: the new model is near chance, and a guess is hard to change."
    if len(fallen):
        named = [
            f"{row['class']} ({row['accuracy_original']:.0%} to {row['accuracy_hardened']:.0%})"
            for row in fallen.head(NAMED).to_dict("records")
        ]
        others = [f"{len(fallen) - NAMED} more"] if len(fallen) > NAMED else []
        return f"Hardening did not help: clean accuracy collapsed in {formats.listing(named + others)}."
    words = "Hardening did not help by more than these photos' noise"
    if gain.high < 0:
        words = "Hardening did not help: the new model is less robust"
    elif gain.low > 0:
        words = "Hardening helped"
    return marked(words, gain.loose) + "."


def _next(run: Run, helped: bool) -> Note:
    summary, settings = run.summary, run.summary["settings"]
    if not summary["hardened"]:
        return Note("What now?", f"Keep the original. {SMALLER}")
    file = str(Path(summary["folder"], summary["hardened"]))
    if not helped:
        milder = ", or one of the milder models under The trade" * (len(summary["stages"]) > 1)
        return Note("What now?", f"Keep the original{milder}. {SMALLER} The new model is {file}.")
    if summary.get("record", {}).get("in_memory"):  # no command can name an object
        return Note("What now?", f"The hardened model is {file}. advdim.load_model opens it.")
    model = [file] if summary["stands_alone"] else [settings["model"], "--weights", file]
    own = ["--transform", settings["transform"]] if settings["transform"] else []
    budget = ["--eps", show_budget(summary["budget"]), "--norm", settings["norm"]]
    noise = ["--sigma", f"{summary['smoothing']['sigma']:g}"] if "smoothing" in summary else []
    commands = (
        ["measure", *model, settings["images"], *own, *budget, *["--certify"] * bool(noise), *noise],
        ["export", *model, *noise, "--out", "hardened.pt2"],
    )
    words = f"The hardened model is {file}. Measure it on its held-out photos, or export it:"
    return Note("What now?", words, tuple(shlex.join(["advdim", *command]) for command in commands))
