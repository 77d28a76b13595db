"""The budgets at which a page may print a robust accuracy: those at which the attack was challenged."""

import numpy as np
import pandas as pd

from advdim.analysis.curves import NETWORK
from advdim.runs.run import Run

SAME_BUDGET = 1e-6  # as a ratio: a radius that is computed from an MSE differs in its last digits


def is_challenged(run: Run, rows: pd.DataFrame, eps: float) -> bool:
    """For every network among `rows`, with each of its seeds."""
    networks = set(rows[NETWORK].drop_duplicates().itertuples(index=False, name=None))
    return all(
        np.isclose(entry["challenged"], eps, rtol=SAME_BUDGET, atol=0).any()
        for entry in run.summary["networks"]
        if tuple(entry[key] for key in NETWORK) in networks
    )


def challenged(run: Run, budgets: dict[str, float]) -> dict[str, float]:
    """Those of the named `budgets` at which every network was challenged."""
    return {name: eps for name, eps in budgets.items() if is_challenged(run, run.samples, eps)}


def left_out(names: str, norm: str) -> str:
    return (
        f"Robust accuracy at {names} is left out, since the attack was not challenged there. To get it, run "
        f"advdim measure with --norm {norm} and those budgets as --eps."
    )
