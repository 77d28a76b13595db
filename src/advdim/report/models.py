"""What a report adds where a run measured several models."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from advdim.analysis.curves import NETWORK
from advdim.analysis.loose import is_loose, marked
from advdim.report import formats
from advdim.report.accuracy import budget_columns
from advdim.report.blocks import Block, Cell, Section, Table
from advdim.report.formats import SIZE_NAMES, figure, interval, text
from advdim.runs.run import Run


def _of_others(cell: Cell) -> Cell:
    return lambda row: "" if pd.isna(row.get("against")) else cell(row)


def overview(table: pd.DataFrame, paired: pd.DataFrame, norm: str, budgets: dict[str, float]) -> Table:
    """The one table. `table` has a row for each network, with its robust accuracy at `budgets`."""
    if len(paired):
        ratios = paired[[*NETWORK, "against", "typical", "typical_low", "typical_high", "loose"]]
        table = table.merge(ratios.rename(columns={"loose": "typical_loose"}), how="left")
    columns = {"Model": text("model")} | formats.network_columns(table)
    columns |= {"Accuracy": formats.accuracy()} if table["accuracy"].notna().any() else {}
    columns |= budget_columns(budgets, norm)
    columns |= {f"{SIZE_NAMES[norm]}, median": figure(formats.size("median_size"), "median_size_loose")}
    columns |= {} if budgets else {"MSE90": figure(formats.distance_interval("mse90"))}
    columns |= {"Times the first's change": _of_others(figure(interval("typical", ".2f"), "typical_loose"))}
    caption = (
        "Every model on the same photos, each with its own preprocessing; 95% intervals. The median is over "
        "all photos, with 0 for a wrong answer. The last column compares the change that a typical photo "
        "needs with the first model's, on photos that both get right: above 1 is harder to fool."
    )
    return Table("models", caption, table, columns)


def section(summary: Table, paired: pd.DataFrame, budgets: dict[str, float]) -> Section:
    blocks: list[Block] = [summary]
    if len(paired):
        columns = {"Model": text("model"), "px": text("resolution"), "Photos": text("photos")}
        if paired["accuracy_change"].notna().any():
            columns["Accuracy"] = interval("accuracy_change", ".1%")
        columns |= {f"At {name}": figure(interval(f"{name}_change", ".1%")) for name in budgets}
        columns |= {"Both right": text("pairs"), "Easier to fool on": figure(formats.percent("smaller"))}
        caption = f"Differences from {paired['against'].iloc[0]}, with 95% intervals paired by photo."
        blocks.append(Table("paired", caption, paired, columns))
    return Section("Models compared", blocks)


def verdict(paired: pd.DataFrame, leaders: pd.DataFrame) -> str:
    """Which of the `leaders` are clearly harder or easier to fool than the first model."""
    sound = leaders[~leaders["at_chance"]]
    if not len(paired) or paired["against"].iloc[0] not in set(sound["model"]):
        return ""
    rows, clauses = paired.merge(sound[NETWORK]), []
    for words, chosen in (
        ("harder", rows[rows["typical_low"] > 1]),
        ("easier", rows[rows["typical_high"] < 1]),
    ):
        if len(chosen):
            names = formats.listing(map(marked, chosen["model"], chosen["loose"]))
            clauses.append(f"{names} {'is' if len(chosen) == 1 else 'are'} clearly {words}")
    if not len(rows):
        return ""
    first, poorer = paired["against"].iloc[0], rows[rows["accuracy_change_high"] < 0]["model"]
    words = f"These photos show no model to be clearly harder or easier to fool than {first}"
    words = marked(words, is_loose(rows)) + "."
    if clauses:
        words = f"On the photos that both get right, {', and '.join(clauses)} to fool than {first}."
    if len(poorer):
        words += f" Clean accuracy is clearly lower for {formats.listing(poorer)}."
    return words


def for_each(parts: dict[str, Run], make: Callable[[Run], Section | None]) -> list[Section]:
    return merged({name: make(part) for name, part in parts.items()})


def merged(parts: dict[str, Section | None]) -> list[Section]:
    """One section from every model's. What they all say is said once, and the rest is named."""
    made = {name: section for name, section in parts.items() if section}
    if len(parts) == 1 or not made:
        return list(made.values())

    def content(block: Block) -> object:
        return (block.name, block.caption, block.data.to_csv()) if isinstance(block, Table) else block

    counts = Counter(content(block) for own in made.values() for block in own.blocks)
    first = next(iter(made.values()))
    blocks = [block for block in first.blocks if counts[content(block)] == len(parts)]
    for name, own in made.items():
        place = list(parts).index(name) + 1
        blocks += [
            f"{name}: {block}"
            if isinstance(block, str)
            else replace(block, name=f"{block.name}_model{place}", caption=f"{name}: {block.caption}")
            for block in own.blocks
            if counts[content(block)] < len(parts)
        ]
    return [Section(first.title, blocks)]
