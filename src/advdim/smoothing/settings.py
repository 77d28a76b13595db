"""What defines a smoothed model and its certificates."""

from dataclasses import dataclass
from math import inf
from numbers import Real

from advdim.errors import InputError

MOST_DRAWS = 10**8  # days on a GPU for a single image


@dataclass(frozen=True)
class Smoothing:
    sigma: float = 0.25  # of the noise, on pixels in [0,1]
    draws: int = 10_000
    alpha: float = 0.001  # the chance that one image's certificate is wrong

    def __post_init__(self) -> None:
        if not (isinstance(self.sigma, Real) and 0 < self.sigma < inf):
            raise InputError(f"sigma must be a number above 0, got {self.sigma!r}.")
        if not (isinstance(self.alpha, Real) and 0 < self.alpha < 0.5):
            raise InputError(
                f"alpha is the chance of a wrong certificate, such as 0.001; got {self.alpha!r}."
            )
        if not (isinstance(self.draws, Real) and 1 <= self.draws <= MOST_DRAWS and self.draws % 1 == 0):
            raise InputError(f"draws must be a whole number from 1 to {MOST_DRAWS:,}, got {self.draws!r}.")
        if self.alpha ** (1 / self.draws) <= 0.5:
            raise InputError(f"{self.draws} draws can certify nothing at alpha {self.alpha}. Use more.")
