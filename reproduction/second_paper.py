"""The predictions of Dohmatob, Guo and Goibert, beside the fooling rates of a real network."""

import numpy as np
import pandas as pd
from claims import Claim, Test, markdown, number, shown

from advdim import bounds
from advdim.analysis import viability
from advdim.analysis.bootstrap import Resampling, estimate
from advdim.analysis.loose import is_loose
from advdim.analysis.seeds import share_over_seeds
from advdim.runs.run import Run

BOUND_AT = 0.5  # each subspace is read at the radius where the paper's lower bound is this rate


def _subspaces(run: Run) -> dict[tuple[str, int], pd.DataFrame]:
    rows = run.samples[run.samples["family"] != "full"]
    return dict(list(rows.groupby(["family", "k"], sort=False)))


def claims(run: Run | None) -> list[Claim]:
    viable, bounded, aligned = [], [], []
    subspaces = _subspaces(run) if run else {}
    for (family, k), rows in subspaces.items():
        name, delta = f"{family}, k = {k}", run.summary["settings"]["delta"]
        (row,) = viability.viability_table(rows, delta, BOUND_AT).to_dict("records")
        if family == "random":
            alpha = float(bounds.blog_alpha(k, row["dimension"], delta))
            viable.append(
                Test(name, share_over_seeds(rows, rows["alignment"] >= alpha), 1 - delta, least=1 - delta)
            )
        radii = np.geomspace(1e-3, 1e3, 2000)
        promised = viability.theory_curves(rows, radii, delta)["linear"]
        if promised[-1] >= BOUND_AT:
            place = np.searchsorted(promised, BOUND_AT)
            fooled = share_over_seeds(rows, rows["distance"] <= radii[place])
            bounded.append(
                Test(f"{name}, radius {radii[place]:.2g}", fooled, promised[place], least=promised[place])
            )
        if family == "eigen" and ("random", k) in subspaces:
            resampling = Resampling(rows["file"])
            own, other = (resampling.quantile(one, 0.5, "distance") for one in (rows, subspaces["random", k]))
            aligned.append(Test(f"k = {k}", estimate(own / other), most=1))
    return [
        Claim(
            "A random subspace holds enough of the gradient",
            "The share of photos whose alignment reaches the published bound. "
            "The claim is at least the promised share.",
            viable,
            "Promised",
        ),
        Claim(
            "The fooling rate is at least the plotted lower bound",
            "The share of photos fooled, at the radius where that bound is about a half.",
            bounded,
            "The bound",
        ),
        Claim(
            "The gradients' leading eigenvectors make a better subspace",
            "The median radius in it, over that in a random subspace of the same size. The claim is under 1.",
            aligned,
        ),
    ]


def prediction_table(run: Run) -> str:
    records = []
    for (family, k), rows in _subspaces(run).items():
        predicted = rows["linear_distance"] / rows["alignment"]
        radius = float(predicted.median())
        records.append(
            {
                "Subspace": family,
                "k": k,
                "L2 radius": number(radius),
                "Predicted": f"{(predicted <= radius).mean():.0%}",
                "Measured": shown(share_over_seeds(rows, rows["distance"] <= radius), "{:.0%}".format)
                + " (loose)" * is_loose(rows),
            }
        )
    return markdown(pd.DataFrame(records))
