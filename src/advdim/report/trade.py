"""The sections of `advdim harden` on its stages: what each model trades, and how it was trained."""

from functools import partial
from typing import Any

import pandas as pd

from advdim.analysis.calls import per_call
from advdim.analysis.loose import is_loose
from advdim.analysis.seeds import as_columns
from advdim.bounds.budget import robust_share
from advdim.plots.training import loss_figure, trade_figure
from advdim.report import formats
from advdim.report.blocks import Block, Plot, Section, Table
from advdim.report.formats import interval, listing, text, with_mark
from advdim.runs.run import Run
from advdim.settings.typed import show_budget


def _name(stage: dict[str, Any], summary: dict[str, Any]) -> str:
    return "on noise" if "smoothing" in summary else f"trained at {show_budget(stage['eps'])}"


def trade(run: Run) -> tuple[Section, Table] | None:
    """None if there was one stage, or if the attacks on the others failed."""
    summary, stages = run.summary, run.summary["stages"]
    if "trade" not in run.tables:
        return None
    rows, budgets = pd.concat([run.samples, run.tables["trade"]]), [stage["eps"] for stage in stages]
    models = [("original", "original", "")] + [(_name(s, summary), s["regime"], s["file"]) for s in stages]
    records = []
    for name, regime, file in models:
        if len(own := rows[rows["regime"] == regime]):
            record = {
                "model": name,
                "file": file,
                "kept": file == summary["hardened"],
                "loose": is_loose(own),
            }
            record |= as_columns("accuracy", robust_share(per_call(own), 0))
            for eps in budgets:
                record |= as_columns(f"robust_at_{eps:g}", robust_share(per_call(own), eps))
            records.append(record)
    table, shown = pd.DataFrame(records), {show_budget(eps): f"robust_at_{eps:g}" for eps in budgets}
    columns = {
        "Model": lambda row: row["model"] + " (kept)" * row["kept"],
        "Clean accuracy": interval("accuracy", ".1%"),
        **{f"At {budget}": formats.figure(formats.percent(column)) for budget, column in shown.items()},
        "File": text("file"),
    }
    caption = "Each model's accuracy on the held-out photos: clean, and under attack at each budget."
    listed = Table("trade", caption, table, columns)
    robust = {budget: list(table[column]) for budget, column in shown.items()}
    plot = Plot(
        "trade",
        with_mark("What robustness costs. Further up and further right is better.", rows),
        partial(trade_figure, list(table["model"]), list(table["accuracy"]), robust),
    )
    return Section("The trade", [_choice(summary), plot, listed]), listed


def _choice(summary: dict[str, Any]) -> str:
    words = "Training went through rising budgets, and each left a finished model that can be exported."
    if (max_drop := summary["settings"]["max_drop"]) is None:
        return f"{words} The last is the one kept. --max-drop would choose by the clean accuracy instead."
    stages = summary["stages"]
    after = listing(f"{stage['validation']['accuracy']:.1%}" for stage in stages)
    return (
        f"{words} On {stages[0]['validated']:,} validation photos, clean accuracy went from "
        f"{stages[0]['original']['accuracy']:.1%} to {after}. It could lose {100 * max_drop:g} points."
    )


def how_trained(summary: dict[str, Any]) -> str:
    """The end of a sentence."""
    stages, settings = summary["stages"], summary["settings"]
    epochs = listing(str(stage["epochs"]) for stage in stages)
    length = "1 epoch" if epochs == "1" else f"{epochs} epochs"
    how = f"for {length} with AdamW at a peak learning rate of {stages[-1]['learning_rate']:.2g}"
    if "smoothing" in summary:
        sigma = summary["smoothing"]["sigma"]
        return f"{how}, on Gaussian noise of sigma {sigma:g} with a consistency loss (Jeong and Shin, 2020)"
    steps = max(stage["attack_steps"] for stage in stages)
    budgets = listing(show_budget(stage["eps"], settings["norm"]) for stage in stages)
    return f"{how}, against PGD with up to {steps} steps, at {budgets}{' in turn' * (len(stages) > 1)}"


def training(run: Run) -> Section:
    summary = run.summary
    stages, settings, counts = (summary[key] for key in ("stages", "settings", "split"))
    blocks: list[Block] = [
        f"A copy of {settings['model']} was fine-tuned on {counts['train']:,} photos {how_trained(summary)}. "
        f"The seed was {settings['seed']}. The intervals are those of the sample of photos, and do not "
        "include training noise."
    ]
    if losses := {_name(stage, summary): stage["losses"] for stage in stages if stage["losses"]}:
        caption = "The mean loss of each epoch. It may rise while the task grows harder, early in a stage."
        blocks.append(Plot("training", caption, partial(loss_figure, losses)))
    if repeats := sum(len(stage.get("repeated_epochs", ())) for stage in stages):
        blocks.append(
            "Catastrophic overfitting set in: the model learned to defeat the short attack alone. Epochs "
            f"that were run again with a longer attack: {repeats}."
        )
    elif "smoothing" not in summary:
        blocks.append("A longer attack after each epoch found no catastrophic overfitting.")
    held = f"{counts['test']:,} photos were held out, and neither trained on nor used to choose the model."
    if counts.get("copy"):
        held += (
            f" {counts['copy']:,} more were left out, as resized or recompressed copies of photos that were."
        )
    if not summary["split_given"]:
        held += (
            " They were drawn from the photos given. If the original model was trained on those, every row "
            "flatters it: give a test folder of photos that it has never seen."
        )
    return Section("Training", [*blocks, held])
