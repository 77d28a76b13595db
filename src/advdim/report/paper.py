"""The paper's figures and tables on the most robust networks, with a panel or a block for each data set."""

from collections.abc import Callable, Mapping
from functools import partial

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advdim.analysis import calls, curves, targeted
from advdim.analysis.loose import is_loose, marked
from advdim.bounds.quantile import show
from advdim.plots import style
from advdim.report import formats
from advdim.report.blocks import Cell, Plot, Table
from advdim.report.formats import network_name, text, with_mark
from advdim.report.targeted import CASES, draw_case

type Sets = Mapping[str, pd.DataFrame]  # the rows of each data set's most robust networks, by its name
PANELS_ACROSS = 3
OVERHEADS: dict[str, tuple[str, Callable[[float], str]]] = {
    "T": ("t", show),
    "T - U": ("gap", show),
    "T / U": ("ratio", partial(formats.number, spec=".2f")),
}


def _draw_rates(axes: Axes, rows: pd.DataFrame, *, risk: bool) -> None:
    rows = curves.untargeted(rows)
    table, grid = curves.network_table(rows).sort_values("resolution"), style.log_grid(rows["mse"])
    for network, shade in zip(table.to_dict("records"), style.ramp(len(table)), strict=True):
        own = rows[rows["resolution"] == network["resolution"]]
        values = calls.per_call(own, "mse").ravel() if risk else curves.correct(own)["mse"]
        label = f"{network['resolution']} px, {style.literal(network_name(network), 26)}"
        if not risk:
            label += f"\nMSE90 {show(network['mse90'])}, SAcc {network['accuracy']:.0%}"
        share = curves.share_within(values, grid)
        axes.plot(grid, share, color=shade, label=marked(label, is_loose(own)), drawstyle="steps-post")
    style.rate_axes(axes, grid, "MSE", "Risk" if risk else "ASR", None if risk else curves.RATE)


def _side_by_side(sets: Sets, draw: Callable[[Axes, str], None]) -> Figure:
    lines = 2 * max(rows["resolution"].nunique() for rows in sets.values())
    height = style.row_height(len(sets)) + 0.6 + style.LEGEND_LINE * lines
    figure, axes = style.panels(len(sets), columns=PANELS_ACROSS, height=height, sharey=True)
    for panel, name in zip(axes, sets, strict=True):
        draw(panel, name)
        panel.set_title(style.literal(name, 30))
        if panel is not axes[0]:
            panel.set_ylabel("")
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.25), fontsize=7)
    return figure


def rate_plots(sets: Sets) -> list[Plot]:
    """The paper's Figures 2 and 3."""
    rows = curves.untargeted(pd.concat(sets.values()))

    def plot(name: str, what: str, risk: bool) -> Plot:
        caption = with_mark(f"{what} against MSE, for the most robust network at each resolution.", rows)
        draw = partial(_side_by_side, sets, lambda axes, one: _draw_rates(axes, sets[one], risk=risk))
        return Plot(name, caption, draw)

    return [plot("most_robust_asr", "Attack success rate", False), plot("most_robust_risk", "Risk", True)]


def case_plots(sets: Sets, overheads: Sets) -> list[Plot]:
    """The paper's Figures 5 and 6."""
    aimed = {name: sets[name].merge(own[curves.NETWORK].drop_duplicates()) for name, own in overheads.items()}
    rows = targeted.targeted(pd.concat(aimed.values()))

    def draw(case: str, axes: Axes, name: str) -> None:
        draw_case(axes, aimed[name], overheads[name], case)

    return [
        Plot(f"targets_{case}", with_mark(words, rows), partial(_side_by_side, aimed, partial(draw, case)))
        for case, words in CASES.items()
    ]


def overhead_grid(overheads: Sets) -> Table:
    """The paper's Table VI, with a column for each resolution. `overheads` are tables of `overhead_table`."""
    records, networks = [], []
    for name, overhead in overheads.items():
        by_case = dict(list(overhead.groupby("case")))
        lines = [("", "U", by_case["average"], "u")]
        lines += [
            (case, head, by_case[case], column) for case in CASES for head, (column, _) in OVERHEADS.items()
        ]
        for case, quantity, rows, column in lines:
            record = {"data_set": name, "case": case, "quantity": quantity}
            for row in rows.to_dict("records"):
                loose = row.get(f"{column}_loose", row["loose"])
                record |= {f"{row['resolution']} px": row[column], f"loose_{row['resolution']}": loose}
            records.append(record)
        networks.append(_whose(by_case["average"]) + f" on {name}" * (len(overheads) > 1))

    def cell(resolution: int) -> Cell:
        def shown(row: dict) -> str:
            value, form = row[f"{resolution} px"], OVERHEADS.get(row["quantity"], ("u", show))[1]
            return "n/a" if pd.isna(value) else form(value)

        return formats.figure(shown, f"loose_{resolution}")

    columns = {"Data set": text("data_set")} if len(overheads) > 1 else {}
    columns |= {"Case": text("case"), "Quantity": text("quantity")}
    columns |= {f"{r} px": cell(r) for r in sorted(pd.concat(overheads.values())["resolution"].unique())}
    caption = f"Untargeted (U) and targeted (T) MSE90 of the most robust networks: {'; '.join(networks)}."
    table = pd.DataFrame(records)
    return Table(
        "overhead_grid",
        caption,
        table.assign(loose=table.filter(like="loose_").eq(True).any(axis=1)),
        columns,
    )


def _whose(rows: pd.DataFrame) -> str:
    resolutions: dict[str, list[str]] = {}
    for row in rows.to_dict("records"):
        resolutions.setdefault(network_name(row), []).append(str(row["resolution"]))
    return ", ".join(f"{name} at {formats.listing(own)} px" for name, own in resolutions.items())
