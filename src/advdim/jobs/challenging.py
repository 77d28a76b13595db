"""The last step of a job in shards: the challenge of its quantiles, on the photos that decide them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from advdim.attacks.findings import Audit, merged
from advdim.attacks.strategy.audit import Gains
from advdim.attacks.strategy.figures import Quantile, contenders
from advdim.jobs.rows import Batch, reported_quantiles

# Attacks some pairs of a place among these files and a target, which is -1 if there is none.
type Again = Callable[[Sequence[str], Tensor, tuple[Quantile, ...], Audit | None], Batch]
ABOUT_THE_PHOTO = ["image", "label", "prediction", "target", "steps", "loose"]


def challenge_rows(
    rows: pd.DataFrame,
    earlier: Audit | None,
    most: int,
    again: Again,
    example: Callable[[str, int | None], Path],
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """All `rows` of the job, with what `again` improved, and the job's notes. It takes `most` rows at a time.

    A saved `example` is kept only if its row was improved.
    """
    rows, audit, loose = rows.copy(), None, bool(rows["loose"].any())
    target, prediction = _integers(rows["target"].fillna(-1)), _integers(rows["prediction"])
    quantiles = reported_quantiles(target, _integers(rows["label"].fillna(rows["prediction"])), prediction)
    distance = torch.tensor(rows["distance"].to_numpy(), dtype=torch.float32)
    for some in contenders(quantiles, distance, most, Gains(earlier).largest()):
        old = rows.iloc[some.numpy()]
        places, files = pd.factorize(old["file"])
        pairs = torch.stack([torch.tensor(places), target[some]], 1)
        batch = again(list(files), pairs, tuple(q.among(some, distance) for q in quantiles), audit or earlier)
        audit, loose = merged(audit, batch.notes["audit"]), loose or bool(batch.rows["loose"].any())

        new = batch.rows.set_index(old.index)
        better = new["distance"] < old["distance"]
        for column in new.columns.difference(ABOUT_THE_PHOTO):
            rows.loc[new.index[better], column] = new.loc[better, column]
        rows.loc[old.index, "steps"] += new["steps"]
        distance[some] = torch.tensor(rows.loc[old.index, "distance"].to_numpy(), dtype=torch.float32)
        for file, goal in old.loc[~better, ["file", "target"]].itertuples(index=False):
            example(file, None if pd.isna(goal) else goal).unlink(missing_ok=True)
    return rows.assign(loose=loose), {"audit": audit}


def _integers(column: pd.Series) -> Tensor:
    return torch.tensor(column.to_numpy("int64"))
