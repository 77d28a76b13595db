"""Concentration on the cube [0,1]^n, in log space. `mse` is the squared radius over the dimension."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import digamma, log_ndtr, ndtr, ndtri, ndtri_exp, wrightomega

from advdim.bounds.arguments import Values, within
from advdim.errors import InputError, choose

ROOT_TWO_PI = math.sqrt(2 * math.pi)
TAILS = ("published", "exact")
FORMS = ("published", "tight", "isoperimetric")


@dataclass(frozen=True)
class Bound:
    """The statement P >= 1 - exp(log_miss). It is vacuous unless `log_miss` is negative."""

    log_miss: Values

    @property
    def vacuous(self) -> Values:
        return self.log_miss >= 0

    @property
    def probability(self) -> Values:
        """0 where the bound is vacuous."""
        return 0.0 - np.expm1(np.minimum(self.log_miss, 0))

    def __str__(self) -> str:
        pairs = zip(np.ravel(self.log_miss), np.ravel(self.probability), strict=True)
        return ", ".join(f"vacuous (z = {z:.4g})" if z >= 0 else f"{p:.6g}" for z, p in pairs)


def _squared_radius(mse: ArrayLike, dimension: ArrayLike) -> Values:
    return within("mse", mse, 0) * within("dimension", dimension, 1)


def cube_concentration(radius: ArrayLike, *, form: str = "published", log: bool = False) -> Values:
    """The most mass that can lie farther than `radius` from a set of half the cube's volume."""
    radius = within("radius", radius, 0)
    value = (
        log_ndtr(-ROOT_TWO_PI * radius) if choose("form", form, TAILS) == "exact" else -math.pi * radius**2
    )
    return value if log else np.exp(value)


def cube_neighborhood(volume: ArrayLike, radius: ArrayLike) -> Values:
    """The least volume within `radius` of a set of that `volume`."""
    return ndtr(ndtri(within("volume", volume, 0, 1)) + ROOT_TWO_PI * within("radius", radius, 0))


def shafahi(
    mse: ArrayLike, dimension: ArrayLike, log_density: ArrayLike = 0.0, *, form: str = "published"
) -> Bound:
    """The chance that a sample is misclassified or can be fooled within `mse` (eq. 3 and 5).

    The class has density at most exp(log_density), and its decision region at most half the volume.
    The form "exact" stops before Mills' inequality, and is always tighter.
    """
    squared, density = _squared_radius(mse, dimension), within("log_density", log_density)
    if choose("form", form, TAILS) == "exact":
        return Bound(density + log_ndtr(-ROOT_TWO_PI * np.sqrt(squared)))
    with np.errstate(divide="ignore"):  # an MSE of 0 rightly gives infinity
        return Bound(density - math.pi * squared - math.log(2 * math.pi) - np.log(squared) / 2)


def _log_odds(probability: ArrayLike, log_density: ArrayLike) -> Values:
    return within("log_density", log_density) - np.log1p(
        -within("probability", probability, 0, 1, strict="high")
    )


def shafahi_mse(
    probability: ArrayLike, dimension: ArrayLike, log_density: ArrayLike = 0.0, *, form: str = "published"
) -> Values:
    """The least MSE at which `shafahi` reaches `probability`."""
    level, n = _log_odds(probability, log_density), within("dimension", dimension, 1)
    if choose("form", form, TAILS) == "exact":
        return ndtri_exp(np.minimum(-level, -math.log(2))) ** 2 / (2 * math.pi * n)
    # With u = 2 pi n mse the bound reads u + ln u = 2 level - ln 2 pi, which defines Wright's omega.
    return wrightomega(2 * level - math.log(2 * math.pi)) / (2 * math.pi * n)


def localized(mse: ArrayLike, dimension: ArrayLike, rate: ArrayLike, *, form: str = "published") -> Bound:
    """Eq. 12: `shafahi` for a class of volume exp(-n rate).

    That volume only bounds the density from below, so this is the most that the bound could give, and
    never a guarantee.
    """
    return shafahi(mse, dimension, within("dimension", dimension, 1) * within("rate", rate), form=form)


def localized_mse(
    probability: ArrayLike, dimension: ArrayLike, rate: ArrayLike, *, form: str = "published"
) -> Values:
    """The least MSE at which `localized` reaches `probability`."""
    return shafahi_mse(
        probability, dimension, within("dimension", dimension, 1) * within("rate", rate), form=form
    )


def targeted(mse: ArrayLike, dimension: ArrayLike, log_density: ArrayLike = 0.0) -> Bound:
    """Theorem 1's chance that a sample can be moved to any given class within `targeted_mse(mse, ...)`."""
    return Bound(within("log_density", log_density) - math.pi * _squared_radius(mse, dimension))


def targeted_mse(
    mse: ArrayLike,
    dimension: ArrayLike,
    min_volume: ArrayLike | None = None,
    *,
    log_min_volume: ArrayLike | None = None,
    form: str = "published",
) -> Values:
    """Theorem 1: the MSE that suffices for a target, if each decision region has at least `min_volume`.

    "published" has the coefficient 2, "tight" has 1, and "isoperimetric" is sharper still.
    """
    if min_volume is not None and log_min_volume is None:
        log_volume = np.log(within("min_volume", min_volume, 0, 1, strict="low"))
    elif log_min_volume is not None and min_volume is None:
        log_volume = within("log_min_volume", log_min_volume, high=0)
    else:
        raise InputError("Give either min_volume or log_min_volume.")
    form = choose("form", form, FORMS)
    if form == "isoperimetric":
        detour = np.maximum(-ndtri_exp(log_volume), 0) / ROOT_TWO_PI
    else:
        detour = (2 if form == "published" else 1) * np.sqrt(-log_volume / math.pi)
    return (np.sqrt(_squared_radius(mse, dimension)) + detour) ** 2 / np.asarray(dimension, float)


def targeted_mse_for(
    probability: ArrayLike,
    dimension: ArrayLike,
    min_volume: ArrayLike | None = None,
    log_density: ArrayLike = 0.0,
    *,
    log_min_volume: ArrayLike | None = None,
    form: str = "published",
) -> Values:
    """The targeted MSE at which Theorem 1 reaches `probability`."""
    mse = np.maximum(_log_odds(probability, log_density), 0) / (math.pi * within("dimension", dimension, 1))
    return targeted_mse(mse, dimension, min_volume, log_min_volume=log_min_volume, form=form)


def pal_rate(mse: ArrayLike) -> Values:
    """Pal's necessary condition: the least localization rate that some class needs for robustness at `mse`.

    The condition is stated inside the unit ball. Scaling the cube into it turns a radius into 2 sqrt(mse).
    """
    return 2 * np.sqrt(within("mse", mse, 0))


def pal_mse(rate: ArrayLike) -> Values:
    """The largest MSE at which that condition allows robustness, for classes of this localization `rate`."""
    return np.maximum(within("rate", rate), 0) ** 2 / 4


def sampling_inflation(samples: int, dimension: int) -> float:
    """How much a finite Gaussian sample raises the PCA box's rate, by shrinking the trailing axes."""
    within("samples", samples, dimension + 1)
    terms = digamma((samples - np.arange(1, dimension + 1)) / 2) + math.log(2 / (samples - 1))
    return float(-terms.mean() / 2)
