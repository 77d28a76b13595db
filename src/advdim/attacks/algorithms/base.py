"""What every attack but the default strategy declares."""

from typing import ClassVar

from torch import Tensor

from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.judging.results import Results
from advdim.errors import InputError

LEAST_QUERIES = 50  # under this, a black-box attack cannot finish its first round


class Attack:
    """Subclasses are frozen dataclasses of their settings."""

    norms: ClassVar[tuple[str, ...]]
    clips: ClassVar[bool] = True  # and so would leave a dense subspace
    needs_gradient: ClassVar[bool] = False
    takes_multi_hot: ClassVar[bool] = True

    def check(self, constraints: Constraints) -> None:
        name = type(self).__name__
        if constraints.norm not in self.norms:
            raise InputError(
                f"{name} works in {' and '.join(self.norms)}, not in {constraints.norm}. Use method 'auto'."
            )
        if self.clips and constraints.coupled and constraints.box:
            raise InputError(
                f"{name} clips, which would leave this subspace. Use 'auto' or 'simba', or box=False."
            )
        if getattr(self, "queries", LEAST_QUERIES) < LEAST_QUERIES:
            raise InputError(f"{name} needs a budget of at least {LEAST_QUERIES} queries.")

    def run(self, results: Results, rows: Tensor) -> None:
        """Offer examples for `rows` to the results."""
        raise NotImplementedError
