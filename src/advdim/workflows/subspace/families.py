"""The subspaces that a subspace run tests."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from advdim import storage
from advdim.attacks.constraints import subspaces
from advdim.attacks.constraints.subspaces import Subspace
from advdim.data.pixels import as_levels, from_stored
from advdim.data.viewing import read
from advdim.errors import InputError, first_line
from advdim.workflows.subspace.settings import SubspaceSettings

DEFAULT_FAMILIES = ("random", "pixels", "dct", "upsampled", "eigen")
DEFAULT_K = (12, 48, 192, 768, 3072)


@dataclass(frozen=True)
class Experiment:
    family: str
    k: int
    draw: int
    make: Callable[[], Subspace | None]
    key: object = None  # of whatever else decides the subspace
    law: str = "no"  # whether its alignment obeys the Beta law: exactly, nearly or no


def sizes_of(settings: SubspaceSettings, dimension: int) -> list[int]:
    return sorted(settings.k or [k for k in DEFAULT_K if k < dimension] or [1])


def resolved(
    settings: SubspaceSettings, used: Iterable[Experiment], dimensions: Iterable[int]
) -> dict[str, Any]:
    """With the families and sizes that were chosen. Sizes that differ by resolution have no one value."""
    first, *others = (sizes_of(settings, dimension) for dimension in dimensions)
    names = list(dict.fromkeys(experiment.family for experiment in used if experiment.family != "full"))
    shared = all(sizes == first for sizes in others)
    return settings.model_dump() | {
        "norm": "l2",
        "families": settings.families or names,
        "k": settings.k or (first if shared else None),
    }


def experiments(
    settings: SubspaceSettings,
    shape: tuple[int, int, int],
    gradients: Callable[[], Tensor],
    fitted_on: Sequence[object],
) -> list[Experiment]:
    """The whole space first. `gradients` gives one for each of the images that `fitted_on` identifies."""
    channels, side = shape[0], min(shape[1:])
    n = math.prod(shape)
    if settings.k and max(settings.k) > n:
        raise InputError(f"k = {max(settings.k)} is more than the {n} dimensions of a {side} px image.")
    sizes = sizes_of(settings, n)
    own = [name for name in ("mask", "basis") if getattr(settings, name)]
    families = dict.fromkeys([*(settings.families or ([] if own else DEFAULT_FAMILIES)), *own])
    squares = sorted({min(side, max(1, round(math.sqrt(k / channels)))) for k in sizes})

    found = [Experiment("full", n, 0, lambda: None, law="exactly")]
    for family in families:
        if family in ("random", "pixels"):
            for k, draw in ((k, draw) for k in sizes for draw in range(settings.draws)):
                seed = int(storage.key_of(settings.seed, k, draw)[:8], 16)
                law = (
                    "no" if family == "pixels" else "exactly" if n * k <= subspaces.DENSE_LIMIT else "nearly"
                )
                found.append(
                    Experiment(
                        family, k, draw, partial(getattr(subspaces, family), shape, k, seed=seed), seed, law
                    )
                )
        elif family == "dct":
            found += [Experiment(family, k, 0, partial(subspaces.dct, shape, k)) for k in sizes]
        elif family in ("patch", "upsampled"):
            found += [
                Experiment(family, channels * s * s, 0, partial(getattr(subspaces, family), shape, s))
                for s in squares
            ]
        elif family == "eigen":
            possible = [k for k in sizes if k <= len(fitted_on)]
            if settings.families and not possible:
                raise InputError(
                    f"{sizes[0]} eigenvectors need as many images to fit on, and there are {len(fitted_on)}."
                )
            found += [
                Experiment(family, k, 0, partial(lambda k: subspaces.eigen(gradients(), k), k), fitted_on)
                for k in possible
            ]
        else:
            path = getattr(settings, family)
            if not path:
                raise InputError(f"The subspace {family!r} needs --{family} FILE.")
            given = _from_file(Path(path), family, shape)
            found.append(
                Experiment(
                    family, given.k, 0, partial(lambda space: space, given), storage.digest_of(Path(path))
                )
            )
    return found


def _mask(path: Path, shape: tuple[int, int, int]) -> np.ndarray:
    picture = read(path)
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(as_levels(from_stored(picture)[0]))
    return np.asarray(picture.convert("L").resize(shape[:0:-1], Image.Resampling.NEAREST))


def _from_file(path: Path, family: str, shape: tuple[int, int, int]) -> Subspace:
    try:
        if family == "mask":
            values = _mask(path, shape)
        else:
            values = np.load(path, allow_pickle=False).astype(np.float32)
    except (OSError, ValueError, AttributeError, EOFError) as error:
        raise InputError(f"Cannot read the {family} {path}: {first_line(error)}") from error
    if family == "mask":
        return subspaces.mask(torch.from_numpy(values > values.max() / 2), shape)
    if values.shape[:1] != (math.prod(shape),):
        raise InputError(
            f"Expected {path} to hold a basis with {math.prod(shape)} rows, got the shape {values.shape}."
        )
    return subspaces.basis(torch.from_numpy(values))
