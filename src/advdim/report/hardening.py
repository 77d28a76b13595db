"""The page of `advdim harden`: clean and robust accuracy, before and after."""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from advdim.analysis.calls import per_call
from advdim.analysis.chance import near_chance
from advdim.analysis.loose import is_loose, loose_column, marked
from advdim.analysis.seeds import as_columns
from advdim.bounds.budget import chances_at, paired_change, robust_share
from advdim.bounds.quantile import Estimate
from advdim.plots.accuracy import Curve, accuracy_figure
from advdim.report import account, formats
from advdim.report.blocks import Note, Plot, Report, Section, Table
from advdim.report.checks import checks
from advdim.report.formats import interval, text, with_mark
from advdim.runs.run import Run
from advdim.settings.typed import show_budget

TITLE = "Hardening"
STAGES = ("original", "hardened")
# A class has collapsed if at most this share of its right answers is left. To lose fewer photos is noise.
COLLAPSED, FEWEST_LOST = 0.5, 3
NAMED = 3  # collapsed classes in the verdict
SMALLER = "Try a smaller --eps, more photos or more --epochs."


def report(run: Run) -> Report:
    settings, rows = run.summary["settings"], run.tables.get("samples")
    others = [_training(run), account.data(run)]
    if rows is None or set(rows["regime"]) != set(STAGES):
        answer = "The model was trained, but the attacks failed, so nothing is known of its robustness."
        return Report(TITLE, answer, [*account.failures(run), *others])
    eps, budget = settings["eps"], show_budget(settings["eps"], settings["norm"])
    distances = {stage: per_call(rows[rows["regime"] == stage].sort_values("file")) for stage in STAGES}
    count = rows["file"].nunique()
    loose = {stage: is_loose(rows[rows["regime"] == stage]) for stage in STAGES}
    table = pd.DataFrame(
        {"model": stage, "images": count}
        | as_columns("accuracy", robust_share(distances[stage], 0))
        | as_columns("robust_accuracy", robust_share(distances[stage], eps))
        | {"loose": loose[stage]}
        for stage in STAGES
    )
    clean, robust = (paired_change(*(chances_at(distances[s], at) for s in STAGES)) for at in (0, eps))
    robust = replace(robust, loose=is_loose(rows))
    last = rows[rows["regime"] == STAGES[1]]
    guessing = near_chance(list(last["label"]), list(last["prediction"]), len(run.summary["data"]["classes"]))
    classes = _by_class(rows, eps, run.summary["data"]["classes"])
    collapsed = classes[classes["collapsed"]]
    helped = robust.low > 0 and not guessing and collapsed.empty

    def moved(column: str, gain: Estimate) -> str:
        points = (
            f"{100 * gain.value:+.1f} points, 95% interval {100 * gain.low:+.1f} to {100 * gain.high:+.1f}"
        )
        before, after = (
            marked(f"{row[column]:.1%}", gain.loose and row["loose"]) for row in table.to_dict("records")
        )
        return f"from {before} to {after} ({points})"

    answer = (
        f"{_verdict(robust, guessing, collapsed)} On {count:,} held-out photos, robust accuracy at {budget} "
        f"went {moved('robust_accuracy', robust)}."
    )
    columns = {
        "Model": text("model"),
        "Clean accuracy": interval("accuracy", ".1%"),
        f"Robust accuracy at {budget}": formats.figure(interval("robust_accuracy", ".1%")),
    }
    caption = "Shares of all held-out photos, under the default attack, with exact 95% intervals."
    shown = Table("hardening", caption, table, columns)
    curves = [Curve(distances[stage], marked(stage, loose[stage])) for stage in STAGES]
    figure = Plot(
        "accuracy",
        with_mark(
            "Accuracy at every budget, with 95% bands. The dotted line is the budget of training.", rows
        ),
        partial(accuracy_figure, curves, settings["norm"], budgets=[eps]),
    )
    results = {"results": table.to_dict("records"), "helped": helped, "collapsed": list(collapsed["class"])}
    return Report(
        TITLE,
        answer,
        [
            Section("Before and after", [shown, figure, _class_table(classes)]),
            others[0],
            checks(run),
            others[1],
        ],
        results
        | {
            "gain": as_columns("accuracy", clean) | as_columns("robust_accuracy", robust) | loose_column(rows)
        },
        shown,
        [f"Clean accuracy went {moved('accuracy', clean)}."],
        [_next(run, helped)],
    )


def _by_class(rows: pd.DataFrame, eps: float, names: list[str]) -> pd.DataFrame:
    """Each class's accuracy, clean and at `eps`. Those that lost the most come first."""
    records = []
    for label, own in rows.groupby("label"):
        record = {"class": names[int(str(label))], "images": own["file"].nunique(), "loose": is_loose(own)}
        for stage in STAGES:
            distances = per_call(own[own["regime"] == stage])
            record[f"accuracy_{stage}"] = robust_share(distances, 0).value
            record[f"robust_accuracy_{stage}"] = robust_share(distances, eps).value
        records.append(record)
    table = pd.DataFrame(records)
    before, after = (table[f"accuracy_{stage}"] for stage in STAGES)
    lost = ((before - after) * table["images"]).round()
    table["collapsed"] = (after <= COLLAPSED * before) & (lost >= FEWEST_LOST)
    return table.loc[(after - before).sort_values(kind="stable").index]


def _class_table(classes: pd.DataFrame) -> Table:
    def moved(column: str) -> formats.Cell:
        return lambda row: " to ".join(f"{row[f'{column}_{stage}']:.1%}" for stage in STAGES)

    columns = {
        "Class": text("class"),
        "Photos": text("images"),
        "Clean accuracy": lambda row: moved("accuracy")(row) + " (collapsed)" * row["collapsed"],
        "Robust accuracy": formats.figure(moved("robust_accuracy")),
    }
    caption = "Each class, from the original to the hardened model. Those that lost the most come first."
    return Table("hardening_by_class", caption, classes, columns)


def _verdict(gain: Estimate, guessing: bool, collapsed: pd.DataFrame) -> str:
    if guessing:
        return "Hardening did not help: the new model is near chance, and a guess is hard to change."
    if len(collapsed):
        named = [
            f"{row['class']} ({row['accuracy_original']:.0%} to {row['accuracy_hardened']:.0%})"
            for row in collapsed.head(NAMED).to_dict("records")
        ]
        others = [f"{len(collapsed) - NAMED} more"] if len(collapsed) > NAMED else []
        return f"Hardening did not help: clean accuracy collapsed in {formats.listing(named + others)}."
    words = "Hardening did not help by more than these photos' noise"
    if gain.high < 0:
        words = "Hardening did not help: the new model is less robust"
    elif gain.low > 0:
        words = "Hardening helped"
    return marked(words, gain.loose) + "."


def _next(run: Run, helped: bool) -> Note:
    summary, settings = run.summary, run.summary["settings"]
    file = str(Path(summary["folder"], summary["hardened"]))
    if not helped:
        return Note("What now?", f"Keep the original. {SMALLER} The new model is {file}.")
    model = [file] if summary["stands_alone"] else [settings["model"], "--weights", file]
    own = ["--transform", settings["transform"]] if settings["transform"] else []
    budget = ["--eps", show_budget(settings["eps"]), "--norm", settings["norm"]]
    commands = (
        ["measure", *model, settings["images"], *own, *budget],
        ["export", *model, "--out", "hardened.pt2"],
    )
    words = f"The hardened model is {file}. Measure it on its held-out photos, or export it:"
    return Note("What now?", words, tuple(shlex.join(["advdim", *command]) for command in commands))


def _training(run: Run) -> Section:
    notes, settings, counts = (run.summary[key] for key in ("training", "settings", "split"))
    blocks: list[Any] = [
        f"A copy of {settings['model']} was fine-tuned on {counts['train']:,} photos for {notes['epochs']} "
        f"epochs, against PGD with {notes['attack_steps']} steps, at a peak rate of "
        f"{notes['learning_rate']:.2g} with seed {settings['seed']}. Epoch {notes['best_epoch']} was kept, "
        f"for its robust accuracy on {notes['validated']:,} validation photos. The intervals are those of "
        "the sample of photos, and do not include training noise."
    ]
    if repeated := notes["repeated_epochs"]:
        blocks.append(
            f"Catastrophic overfitting set in during epoch {', then '.join(map(str, repeated))}: the model "
            "learned to defeat the short attack alone. That epoch was run again with a longer attack."
        )
    else:
        blocks.append("A longer attack after each epoch found no catastrophic overfitting.")
    held = f"{counts['test']:,} photos were held out, and neither trained on nor used to choose the epoch."
    if counts.get("copy"):
        held += (
            f" {counts['copy']:,} more were left out, as resized or recompressed copies of photos that were."
        )
    if not run.summary["split_given"]:
        held += (
            " They were drawn from the photos given. If the original model was trained on those, both rows "
            "flatter it: give a test folder of photos that it has never seen."
        )
    return Section("Training", [*blocks, held])
