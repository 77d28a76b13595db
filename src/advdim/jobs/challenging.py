"""The last step of a job in shards: the challenge of its quantiles, on the photos that decide them."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from advdim.attacks.findings import Audit
from advdim.attacks.judging.results import Results
from advdim.attacks.runner import Columns
from advdim.attacks.strategy.stages import Scope
from advdim.data.collection import Photo
from advdim.errors import InputError
from advdim.jobs.rows import Attacks, as_table, reported_quantiles


def challenge_rows(
    attacks: Attacks, photos: Sequence[Photo], rows: pd.DataFrame, earlier: Audit | None, most: int
) -> tuple[pd.DataFrame, Audit | None]:
    """All `rows` of the job with what was gained, and the audit of that. It holds `most` rows at a time."""
    attacks = replace(attacks, recipe=replace(attacks.recipe, pgd=None))  # which would find the same again
    by_name = {photo.name: photo for photo in photos}
    target, prediction = _integers(rows["target"].fillna(-1)), _integers(rows["prediction"])
    quantiles = reported_quantiles(target, _integers(rows["label"].fillna(rows["prediction"])), prediction)

    def attack(some: Tensor, known: Tensor, scope: Scope) -> tuple[Results, Columns]:
        places, files = pd.factorize(rows["file"].iloc[some.numpy()])
        read = attacks.subject.read([by_name[file] for file in files])
        if read.skipped:
            raise InputError(f"{next(iter(read.skipped))} could be read at first, and now cannot.")
        return attacks.chunk(attacks.clean(read), torch.tensor(places), target[some], known, scope)

    runner = attacks.runner(attack, len(rows), quantiles, earlier)
    runner.go_on_from(torch.tensor(rows["distance"].to_numpy(), dtype=torch.float32), most)
    gained = as_table({name: values[runner.filled] for name, values in runner.columns.items()})
    gained.index = rows.index[runner.filled.numpy()]
    updated = rows.copy()
    for column in gained:
        updated.loc[gained.index, column] = gained[column]
    steps, loose = rows["steps"] + runner.steps.numpy(), runner.loose or rows["loose"].any()
    return updated.assign(steps=steps, loose=loose), runner.audit


def _integers(column: pd.Series) -> Tensor:
    return torch.tensor(column.to_numpy("int64"))
