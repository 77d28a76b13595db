"""Fooling rates and viability, from the rows of a subspace run."""

import numpy as np
import pandas as pd

from advdim import bounds
from advdim.analysis.curves import share_band, share_within
from advdim.analysis.loose import is_loose
from advdim.bounds.quantile import quantile

SUBSPACE = ["resolution", "dimension", "family", "k"]


def fooling_rate(rows: pd.DataFrame, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean over draws, and a band: the range of the draws, or the images' 95% interval where wider."""
    draws = np.array([share_within(draw["distance"], radii) for _, draw in rows.groupby("draw")])
    low, high = share_band(draws.mean(0), rows["file"].nunique())
    return draws.mean(0), np.minimum(low, draws.min(0)), np.maximum(high, draws.max(0))


def viability_table(rows: pd.DataFrame, delta: float, rate: float) -> pd.DataFrame:
    records = []
    for key, group in rows.groupby(SUBSPACE, sort=False):
        about = dict(zip(SUBSPACE, key, strict=True))
        k, n, captured = about["k"], about["dimension"], min(1.0, float((group["alignment"] ** 2).mean()))
        records.append(
            about
            | {
                "draws": group["draw"].nunique(),
                "success": np.isfinite(group["distance"]).mean(),
                "radius": quantile(group["distance"], rate).value,
                "linearized_radius": quantile(
                    (group["linear_distance"] / group["alignment"]).fillna(np.inf), rate
                ).value,
                "captured": captured,
                "alpha": _alpha(group, delta),
                "beta_alpha": float(bounds.viable_alpha(k, n, delta)),
                "blog_alpha": float(bounds.blog_alpha(k, n, delta)),
                "markov_alpha": float(bounds.eigen_alpha(captured, delta)),
                "law": group["law"].iloc[0],
                "loose": is_loose(group),
            }
        )
    return pd.DataFrame(records)


def _alpha(rows: pd.DataFrame, delta: float) -> float:
    """The largest alignment that all but a share `delta` of the samples reach."""
    return float(np.sort(rows["alignment"])[int(delta * len(rows))])


def smallest_k_table(table: pd.DataFrame, budgets: dict[int, list[float]]) -> pd.DataFrame:
    """For each resolution, budget and family: the least k tested whose radius at the wanted rate fits."""
    families = table[table["family"] != "full"].groupby(["resolution", "family"], sort=False)
    return pd.DataFrame(
        {
            "resolution": resolution,
            "budget": budget,
            "family": family,
            "k": rows["k"][rows["radius"] <= budget].min(),
            "largest_tested": rows["k"].max(),
            "loose": is_loose(rows),
        }
        for (resolution, family), rows in families
        for budget in budgets[resolution]
    )


def theory_curves(rows: pd.DataFrame, radii: np.ndarray, delta: float) -> dict[str, np.ndarray]:
    """The prediction and the bounds for one subspace. Their constants are sampled, so they are estimates."""
    distance, alpha = rows["linear_distance"], _alpha(rows, delta)
    probed = rows[rows["probe_length"] > 0]
    theta = float(probed["gradient_change"].max()) if len(probed) else np.inf
    lipschitz = float((probed["gradient_change"] / probed["probe_length"]).max()) if len(probed) else np.inf
    beta = float(np.sort(rows["slope"])[int(delta * len(rows))])
    reach = float(rows["probe_length"].max())
    return {
        "linearized": bounds.linearized_rate(radii, distance, rows["alignment"]),
        "linear": bounds.linear_rate(radii, distance, alpha, delta),
        "lipschitz": bounds.lipschitz_rate(radii, distance, rows["slope"], alpha, delta, lipschitz),
        "almost_affine": bounds.almost_affine_rate(
            radii, distance, alpha, delta, theta=theta, beta=beta, rho=delta, reach=reach
        ),
        "convex": bounds.convex_rate(radii, distance, float(rows["alignment"].max())),
    }
