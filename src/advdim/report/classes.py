"""The sections on the weakest classes and the most fragile photos."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from advdim.analysis import curves
from advdim.analysis.classes import class_table, most_fragile
from advdim.analysis.loose import is_loose, marked
from advdim.analysis.seeds import first_seed, seed_count
from advdim.plots import style
from advdim.report import formats
from advdim.report.blocks import Block, Cell, Plot, Section, Table
from advdim.report.formats import SIZE_NAMES, network_columns, text, with_mark
from advdim.report.pictures import fragile_figure
from advdim.runs.run import Run

LEAST_PHOTOS = 5  # a class with fewer is listed but never called weak: its median is mostly luck
DRAWN, NAMED, OPEN_ROWS = 15, 3, 24  # classes in a panel and in a sentence, and rows of an unfolded table
Names = Mapping[str, Sequence[str]]  # of each model's classes


def _named(table: pd.DataFrame, names: Names, *columns: str) -> pd.DataFrame:
    """Class indices become names. ImageNet's lists of synonyms stay whole in the CSV."""
    return table.assign(
        **{
            column: [
                None if pd.isna(index) else names[model][int(index)]
                for model, index in zip(table["model"], table[column], strict=True)
            ]
            for column in columns
            if column in table
        }
    )


def _class(column: str) -> Cell:
    return lambda row: "n/a" if pd.isna(row[column]) else row[column]


def _becomes(row: dict) -> str:
    return "n/a" if pd.isna(row["becomes"]) else f"{row['becomes']} ({row['becomes_share']:.0%})"


def _figure(table: pd.DataFrame, norm: str) -> Figure:
    groups, names = list(curves.networks(table)), style.distinct(table["model"])
    height = 0.9 + 0.24 * min(DRAWN, max(len(group) for _, group in groups))
    figure, axes = style.panels(len(groups), columns=1, height=height)
    for index, (panel, (network, group)) in enumerate(zip(axes, groups, strict=True)):
        shown = group.head(DRAWN)
        low, middle, high = (shown[name].replace(np.inf, np.nan) for name in ("size25", "size50", "size75"))
        labels = [style.literal(name.split(",")[0], 24) for name in shown["class"]]
        if "becomes" in shown:
            turns = [
                "" if pd.isna(n) else " → " + style.literal(n.split(",")[0], 24) for n in shown["becomes"]
            ]
            labels = [label + turn for label, turn in zip(labels, turns, strict=True)]
        places = np.arange(len(shown))
        panel.hlines(places, low, high.fillna(middle), color=style.color(index), alpha=0.35, linewidth=5)
        panel.plot(middle, places, "o", color=style.color(index), clip_on=False)
        panel.set_yticks(places, labels)
        panel.set(xlim=(0, None), ylim=(len(shown) - 0.5, -0.5), xlabel=SIZE_NAMES[norm])
        name = formats.network_name(network | {"model": names[network["model"]]})
        panel.set_title(marked(f"{name}, {network['resolution']} px", is_loose(group)))
    return figure


def _sentence(classes: pd.DataFrame, whose: str) -> str:
    """`classes` are one network's, the weakest first."""

    def described(row: dict) -> str:
        if not row["size50"]:
            return f"{row['class']!r} (only {row['accuracy']:.0%} right with no change at all)"
        turn = row.get("becomes")
        return repr(row["class"]) + (f" (it most often becomes {turn!r})" if pd.notna(turn) else "")

    weakest = [described(row) for row in classes.head(min(NAMED, len(classes) // 2)).to_dict("records")]
    verb = "class is" if len(weakest) == 1 else "classes are"
    sturdiest = marked(repr(classes["class"].iloc[-1]), is_loose(classes))
    return f"{whose} weakest {verb} {formats.listing(weakest)}. The sturdiest is {sturdiest}."


def sections(run: Run, leaders: pd.DataFrame, names: Names, budgets: dict[str, float]) -> list[Section]:
    """`leaders` are the networks that the top of the page speaks of."""
    rows, norm = curves.untargeted(run.samples), run.summary["settings"]["norm"]
    table = _named(class_table(rows, norm, budgets), names, "class", "becomes")
    known = table.merge(leaders[curves.NETWORK]).query("photos >= @LEAST_PHOTOS")
    known = known[known.groupby(curves.NETWORK)["class"].transform("size") > 1]
    labelled, blocks = rows["label"].notna().all(), list[Block]()
    for network, classes in curves.networks(known):
        one = table.groupby(curves.NETWORK).ngroups == 1
        blocks.append(
            _sentence(
                classes,
                "The" if one else f"For {formats.network_name(network)} at {network['resolution']} px, the",
            )
        )
    if len(known):
        caption = (
            "The change that fools the median photo of each class, with a bar over the middle half of its "
            "photos." + " A photo that is wrong already counts as 0." * bool(labelled)
        )
        caption += " After the arrow is what the class most often becomes." * ("becomes" in known)
        many = known.groupby(curves.NETWORK).size().max() > DRAWN
        caption += f" These are the {DRAWN} weakest of those with {LEAST_PHOTOS} photos or more." * bool(many)
        blocks.append(Plot("classes", with_mark(caption, known), partial(_figure, known, norm)))
    else:
        blocks.append(f"No class is ranked: that takes two classes of at least {LEAST_PHOTOS} photos each.")
    columns = network_columns(table) | {"Class": text("class"), "Photos": text("photos")}
    columns |= {"Accuracy": formats.percent("accuracy")} if labelled else {}
    columns |= {f"At {name}": formats.figure(formats.percent(name)) for name in budgets}
    columns |= {
        f"Median {SIZE_NAMES[norm][0].lower()}{SIZE_NAMES[norm][1:]}": formats.figure(formats.size("size50"))
    }
    columns |= {"Becomes": _becomes} if "becomes" in table else {}
    caption = f"Each {'class' if labelled else 'predicted class'}, the weakest first."
    blocks.append(Table("by_class", caption, table, columns, folded=len(table) > OPEN_ROWS))
    fragile = _fragile(rows.merge(leaders[curves.NETWORK]), names, norm, run.tables.get("thumbnails"))
    return [Section("Classes", blocks), *fragile]


def _fragile(rows: pd.DataFrame, names: Names, norm: str, thumbnails: pd.DataFrame | None) -> list[Section]:
    table = _named(most_fragile(first_seed(rows), norm), names, "class", "fooled_as")
    if not len(table):
        return []
    columns = network_columns(table) | {
        "File": text("file"),
        SIZE_NAMES[norm]: formats.figure(formats.size("size")),
    }
    columns |= {"L2 radius": formats.figure(formats.fixed("distance"))} if norm == "l2" else {}
    columns |= {"Class": text("class")} | ({"Becomes": _class("fooled_as")} if "fooled_as" in table else {})
    whom = formats.network_name(table.iloc[0].to_dict()) if table["model"].nunique() == 1 else "each model"
    caption = f"The photos on which the smallest changes fool {whom}"
    caption += ", with its first seed" * (seed_count(rows) > 1)
    if rows["label"].notna().all():
        caption += ", among those classified correctly. Look at them for ambiguous subjects and wrong labels"
    blocks: list[Block] = [Table("fragile", f"{caption}.", table, columns)]
    if thumbnails is not None and len(shown := table.merge(thumbnails)):
        words = "The most fragile first, unchanged, each with its class and what that becomes."
        blocks.insert(0, Plot("fragile", with_mark(words, shown), partial(fragile_figure, shown)))
    return [Section("Most fragile photos", blocks)]
