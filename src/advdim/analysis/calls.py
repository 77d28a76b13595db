"""What one call of a model gets, from untargeted rows. Only a random model's calls differ."""

import numpy as np
import pandas as pd

from advdim.bounds.budget import call_distances

RIGHT_CHANCE, REACH = "right_chance", "reach_"  # a random model's columns; the second is one for each call


def is_random(rows: pd.DataFrame) -> bool:
    return RIGHT_CHANCE in rows and bool(rows[RIGHT_CHANCE].notna().any())


def right(rows: pd.DataFrame) -> np.ndarray:
    """(N,): the chance that one call gives the label, or without one the prediction."""
    usual = (rows["label"].fillna(rows["prediction"]) == rows["prediction"]).astype(float)
    return (rows[RIGHT_CHANCE].fillna(usual) if is_random(rows) else usual).to_numpy(float)


def per_call(rows: pd.DataFrame, column: str = "distance") -> np.ndarray:
    """(N, calls): the distance, or the "mse", at which each call goes wrong."""
    values = rows[column].to_numpy(float)
    if not is_random(rows):
        return values[:, None]
    power = 2 if column == "mse" else 1
    return call_distances(values ** (1 / power), rows.filter(regex=f"^{REACH}[0-9]+$")) ** power
