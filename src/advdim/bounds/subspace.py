"""Viability of subspaces, and bounds on the fooling rate inside one. None of them knows of the [0,1] box.

`distance` holds each sample's margin over the length of its gradient. `alignment` is the share of that
length that lies in the subspace.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc, betaincinv, gammaln, roots_laguerre

from advdim.bounds.arguments import Values, within
from advdim.errors import InputError


def _sizes(k: ArrayLike, dimension: ArrayLike) -> tuple[Values, Values]:
    k, n = within("k", k, 1), within("dimension", dimension, 1)
    if (k > n).any():
        raise InputError("k cannot exceed the dimension.")
    return k, n


def viable_alpha(k: ArrayLike, dimension: ArrayLike, delta: ArrayLike) -> Values:
    """The alignment that a uniformly random subspace reaches with probability 1 - delta, by the Beta law."""
    (k, n), delta = _sizes(k, dimension), within("delta", delta, 0, 1, strict="high")
    return np.where(k == n, 1.0, np.sqrt(betaincinv(k / 2, np.maximum(n - k, 1) / 2, delta)))[()]


def viable_delta(k: ArrayLike, dimension: ArrayLike, alpha: ArrayLike) -> Values:
    """The chance that the alignment of a uniformly random subspace falls under `alpha`."""
    k, n = _sizes(k, dimension)
    return (k < n) * betainc(k / 2, np.maximum(n - k, 1) / 2, within("alpha", alpha, 0, 1) ** 2)


def blog_alpha(k: ArrayLike, dimension: ArrayLike, delta: ArrayLike) -> Values:
    """The same as the published bound gives it; 0 where that says nothing."""
    (k, n), delta = _sizes(k, dimension), within("delta", delta, 0, 1, strict="low high")
    return np.maximum(np.sqrt(k / n) - np.sqrt(2 * np.log(2 / delta) / n), 0)


def eigen_alpha(captured: ArrayLike, delta: ArrayLike) -> Values:
    """The alignment assured, but for `delta`, in any fixed subspace whose mean squared alignment is
    `captured`.
    """
    missing = 1 - within("captured", captured, 0, 1)
    return np.sqrt(np.maximum(1 - missing / within("delta", delta, 0, 1, strict="low high"), 0))


def _share(needed: ArrayLike, radius: ArrayLike, less: float = 0.0) -> Values:
    """The share of samples whose `needed` radius is within each `radius`, less a slack."""
    needed = np.sort(np.nan_to_num(np.ravel(needed), nan=np.inf, posinf=np.inf))
    return np.clip(
        np.searchsorted(needed, within("radius", radius, 0), side="right") / len(needed) - less, 0, 1
    )


def _over(distance: ArrayLike, share: ArrayLike) -> Values:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(distance, float) / np.maximum(share, 0.0)


def linearized_rate(radius: ArrayLike, distance: ArrayLike, alignment: ArrayLike) -> Values:
    """The fooling rate of the linearized model: exact for a linear one, and otherwise a prediction."""
    return _share(_over(distance, alignment), radius)


def linear_rate(radius: ArrayLike, distance: ArrayLike, alpha: float, delta: float) -> Values:
    """A lower bound for a linear model, from (alpha, delta)-viability alone."""
    return _share(_over(distance, alpha), radius, delta)


def lipschitz_rate(
    radius: ArrayLike, distance: ArrayLike, slope: ArrayLike, alpha: float, delta: float, lipschitz: float
) -> Values:
    """A lower bound if the gradient, of length `slope` at each sample, is Lipschitz."""
    trusted = 2 * lipschitz * np.asarray(distance) <= alpha**2 * np.asarray(slope)
    return _share(np.where(trusted, _over(distance, alpha / 2), np.inf), radius, delta)


def almost_affine_rate(
    radius: ArrayLike,
    distance: ArrayLike,
    alpha: float,
    delta: float,
    *,
    theta: float,
    beta: float,
    rho: float,
    reach: float = math.inf,
) -> Values:
    """A lower bound if the gradient changes by at most `theta` within `reach`, and all but a share `rho`
    of the gradients are at least `beta` long."""
    usable = alpha - theta / beta if beta > 0 else 0.0
    return _share(_over(distance, usable), np.minimum(radius, reach), delta + rho)


def convex_rate(radius: ArrayLike, distance: ArrayLike, most_alignment: float) -> Values:
    """An upper bound for a convex score whose alignment never exceeds `most_alignment`."""
    return _share(_over(distance, most_alignment), radius)


def equal_volume_radius(dimension: ArrayLike, log_volume: ArrayLike = 0.0) -> Values:
    """The radius of the ball with that volume; by default, the cube's."""
    n = within("dimension", dimension, 1)
    return np.exp((within("log_volume", log_volume) + gammaln(n / 2 + 1)) / n) / math.sqrt(math.pi)


def compact_region_rate(radius: ArrayLike, dimension: ArrayLike, ball_radius: ArrayLike) -> Values:
    """The share that one perturbation within `radius` can push out of a region, for samples uniform on it.

    The region has the volume of a ball of `ball_radius`.
    """
    shift = (within("radius", radius, 0) / (2 * within("ball_radius", ball_radius, 0, strict="low")))[
        ..., None
    ]
    n = within("dimension", dimension, 1)[..., None]
    depth, weight = roots_laguerre(96)  # the integral over u in (0,1), with u = exp(-depth)
    return np.minimum(betainc(0.5, (n + 1) / 2, np.minimum(1, shift**2 * np.exp(-2 * depth / n))) @ weight, 1)
