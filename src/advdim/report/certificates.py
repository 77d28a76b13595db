"""The section on the smoothed model: its certified and its attacked accuracy, with the truth between them."""

from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from advdim.analysis import curves
from advdim.analysis.seeds import as_columns
from advdim.bounds.budget import robust_share
from advdim.plots import style
from advdim.plots.accuracy import ACROSS, Curve, budget_grid, draw_accuracy
from advdim.report import formats
from advdim.report.blocks import Block, Plot, Section, Table
from advdim.report.formats import interval, listing, percent
from advdim.smoothing.sampling import ceiling, ceiling_sentence
from advdim.smoothing.settings import Smoothing

RADII = (0.5, 1, 2, 3)  # in units of sigma. 10,000 draws certify no more than 3.2


def radius_table(rows: pd.DataFrame, settings: dict[str, Any]) -> pd.DataFrame:
    """At the budgets of --eps where those are in L2, as certificates are.

    `above_ceiling` marks a budget that the draws could not have certified for any model.
    """
    asked = settings.get("eps") if settings["norm"] == "l2" else None
    top = ceiling(Smoothing(settings["sigma"], settings["draws"]))
    usual = [radius for step in RADII if (radius := settings["sigma"] * step) < top]
    records = []
    for network, group in curves.networks(rows):
        about = {"images": len(group), "abstained": group["prediction"].isna().mean()}
        for eps in sorted({0.0, *(asked or usual)}):
            certified, attacked = (robust_share(group[column], eps) for column in ("radius", "distance"))
            shares = as_columns("certified", certified) | as_columns("attacked", attacked)
            records.append(network | about | {"eps": eps, "above_ceiling": eps >= top} | shares)
    return pd.DataFrame(records)


def _figure(rows: pd.DataFrame, up: str, top: float) -> Figure:
    groups, names = list(curves.networks(rows)), style.distinct(rows["model"])
    figure, axes = style.panels(len(groups), height=2.8, extra=0.6, sharey=True)
    for panel, (network, group) in zip(axes, groups, strict=True):
        pair = [
            Curve(group["distance"], "Attacked: at most this", color=style.color(1)),
            Curve(
                group["radius"], "Certified: at least this", certified=True, color=style.color(2), ceiling=top
            ),
        ]
        draw_accuracy(panel, pair, "l2", budget_grid(pair))
        panel.set_title(f"Smoothed {names[network['model']]}, {network['resolution']} px")
    style.finish_panels(figure, ACROSS["l2"], up)
    return figure


def sentence(table: pd.DataFrame, leaders: pd.DataFrame, sigma: float, labelled: bool) -> str:
    """Of the least radius above 0, for the networks that the top of the page speaks of."""
    table = table.merge(leaders[curves.NETWORK])
    if not len(table):
        return ""
    eps = table["eps"].where(table["eps"] > 0).min() if table["eps"].any() else 0.0
    rows = table[table["eps"] == eps].to_dict("records")
    shares = listing(
        f"between {row['certified']:.0%} (certified) and {row['attacked']:.0%} (attacked)"
        + f" for {row['model']}" * (len(rows) > 1)
        for row in rows
    )
    beyond = " The draws were too few to certify that radius." * rows[0]["above_ceiling"]
    return (
        f"Smoothing with noise of {sigma:g} makes another model, whose "
        f"{'accuracy' if labelled else 'share of predictions that hold'} at L2 {eps:g} lies {shares}. The "
        f"plain model has no certificate.{beyond}"
    )


def _certified(row: dict[str, Any]) -> str:
    return "too few draws" if row["above_ceiling"] else interval("certified", ".1%")(row)


def section(rows: pd.DataFrame, table: pd.DataFrame, summary: dict[str, Any]) -> Section:
    smoothing, labelled = Smoothing(**summary["smoothing"]), rows["label"].notna().all()
    measure = "Accuracy" if labelled else "Predictions that hold"
    words = (
        "This section is about the smoothed model, and says nothing of the plain one that the rest of the "
        "page measures. The smoothed model answers with the class that the plain one gives most often under "
        f"Gaussian noise of standard deviation {smoothing.sigma:g} (Cohen, Rosenfeld and Kolter, 2019). "
        f"Each certificate rests on up to {smoothing.draws:,} draws, and is wrong with probability at "
        f"most {smoothing.alpha:g}. Where the draws cannot tell, it abstains, which certifies nothing. A "
        "model that was not trained on such noise often loses most of its accuracy to it."
    )
    caption = (
        "The smoothed model. No attack can bring it under the certified line, and one that was run brought "
        "it down to the attacked line, so on these photos the truth lies between them. Bands are 95% "
        f"intervals. {ceiling_sentence(smoothing)} The certified line ends there."
    )
    columns = formats.network_columns(table) | {"L2 radius": formats.fixed("eps")}
    columns |= {"Certified": _certified, "Attacked": interval("attacked", ".1%")}
    blocks: list[Block] = [
        words,
        Plot("certified", caption, partial(_figure, rows, f"{measure}, smoothed", ceiling(smoothing))),
        Table(
            "certified",
            f"{measure}, over all photos, for the smoothed model.",
            table,
            columns | {"Abstains": percent("abstained")},
        ),
    ]
    return Section("The smoothed model", blocks)
