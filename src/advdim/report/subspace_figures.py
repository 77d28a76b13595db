"""The figures of a subspace run."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from advdim import bounds
from advdim.analysis import curves, viability
from advdim.analysis.loose import is_loose, marked
from advdim.plots import style

THEORY = {
    "linearized": ("Linearized prediction", "-"),
    "linear": ("Lower bound, if linear", "--"),
    "lipschitz": ("Lower bound, Lipschitz (estimate)", "-."),
    "almost_affine": ("Lower bound, almost affine (estimate)", ":"),
    "convex": ("Upper bound, if convex (estimate)", "--"),
}
NAMES = {"full": "whole space", "dct": "DCT"}


def whole_space(table: pd.DataFrame) -> list[dict[str, Any]]:
    return table[(table["family"] == "full") & np.isfinite(table["radius"])].to_dict("records")


def fooling_figure(rows: pd.DataFrame, rate: float) -> Figure:
    groups = list(rows[rows["family"] != "full"].groupby("family", sort=False))
    figure, axes = style.panels(len(groups), height=2.5, sharey=True)
    radii, full = style.log_grid(rows["distance"]), rows[rows["family"] == "full"]
    sizes = sorted(rows["k"][rows["family"] != "full"].unique())
    shades, lines = dict(zip(sizes, style.ramp(len(sizes)), strict=True)), {}
    for panel, (family, group) in zip(axes, groups, strict=True):
        for k, one in group.groupby("k"):
            mean, low, high = viability.fooling_rate(one, radii)
            (lines[k],) = panel.plot(radii, mean, color=shades[k])
            panel.fill_between(radii, low, high, color=shades[k], alpha=0.13, linewidth=0)
        (whole,) = panel.plot(
            radii, curves.share_within(full["distance"], radii), "--", color="black", linewidth=1
        )
        style.rate_axes(panel, radii, "L2 radius", "Fooling rate", rate)
        panel.set_title(marked(NAMES.get(family, family), is_loose(group)))
    figure.legend(
        [*(lines[k] for k in sizes), whole],
        [*(f"k = {k}" for k in sizes), marked("Whole space", is_loose(full))],
        loc="outside lower center",
        ncols=6,
    )
    return figure


def size_figure(table: pd.DataFrame, delta: float, rate: float) -> Figure:
    figure, (left, right) = style.panels(2, height=3.3)
    n, parts = int(table["dimension"].iloc[0]), table[table["family"] != "full"]
    for index, (family, rows) in enumerate(parts.groupby("family", sort=False)):
        left.plot(
            rows["k"],
            rows["radius"].where(np.isfinite(rows["radius"])),
            "o-",
            color=style.color(index),
            label=marked(NAMES.get(family, family), is_loose(rows)),
        )
        right.plot(rows["k"], rows["alpha"].where(rows["alpha"] > 0), "o-", color=style.color(index))
    sizes = np.geomspace(parts["k"].min(), n, 100).clip(1, n)
    for row in whole_space(table):
        label = marked("Whole space, times √(n/k)", row["loose"])
        left.plot(sizes, row["radius"] * np.sqrt(n / sizes), color="0.6", linewidth=0.8, label=label)
    published = bounds.blog_alpha(sizes, n, delta)
    right.plot(
        sizes, bounds.viable_alpha(sizes, n, delta), "--", color="black", linewidth=1, label="Beta law"
    )
    right.plot(
        sizes,
        np.where(published > 0, published, np.nan),
        ":",
        color="black",
        linewidth=1,
        label="Published bound",
    )
    left.set(xscale="log", yscale="log", xlabel="k", ylabel=f"L2 radius that fools {rate:.0%}")
    right.set(xscale="log", yscale="log", xlabel="k", ylabel=f"Alignment reached by {1 - delta:.0%}")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def theory_figure(rows: pd.DataFrame, delta: float) -> Figure:
    parts = rows[rows["family"] != "full"]
    groups = list(
        parts[parts["k"] == parts.groupby("family")["k"].transform("max")].groupby(
            ["family", "k"], sort=False
        )
    )
    figure, axes = style.panels(len(groups), height=2.5, sharey=True)
    for panel, ((family, k), group) in zip(axes, groups, strict=True):
        radii = style.log_grid([*group["distance"], *(group["linear_distance"] / group["alignment"])])
        panel.plot(
            radii, viability.fooling_rate(group, radii)[0], color="black", linewidth=2, label="Measured"
        )
        for index, (name, values) in enumerate(viability.theory_curves(group, radii, delta).items()):
            panel.plot(
                radii, values, THEORY[name][1], color=style.color(index), linewidth=1.1, label=THEORY[name][0]
            )
        style.rate_axes(panel, radii, "L2 radius", "Fooling rate")
        panel.set_title(marked(f"{NAMES.get(family, family)}, k = {k}", is_loose(group)))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
