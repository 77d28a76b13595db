"""Where a perturbation may lie: the norm, the box, a subspace and a grid, in any sound combination."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.constraints.stairs import Stairs
from advdim.attacks.constraints.subspaces import Groups, Subspace
from advdim.attacks.rowwise import TOP_LEVEL, on_grid_, size
from advdim.errors import InputError

LEAK = 1e-4  # the share of a perturbation's length that rounding may put outside its subspace
ROUNDING = 1e-7  # and the share of the image's length, which float32 loses in adding the two
INTERIOR = (1e-20, 1 - 2.0**-24)  # nearer to 0 would be slow denormals; the last float32 under 1
BOUNDLESS = 1e15  # stands for no box, and still has a finite square


@dataclass(frozen=True)
class Constraints:
    norm: str = "l2"
    quantize: bool = False
    subspace: Subspace | None = None
    box: bool = True
    basis: Subspace | None = None  # the directions that SimBA tries
    stairs: Stairs | None = None  # of a model that rounds its input: changes stop just over an edge
    enough: float = 0.0  # an example of this size ends its image's search
    levels: int = TOP_LEVEL  # of the grid that `quantize` keeps to

    def __post_init__(self) -> None:
        if self.coupled and (self.quantize or self.norm == "l0"):
            what = "8-bit image" if self.quantize else "sparse change"
            raise InputError(f"This subspace holds almost no {what}. Use pixels, a mask or upsampling.")
        if self.quantize and not self.box:
            raise InputError("8-bit images lie in [0,1]: quantize=True cannot go with box=False.")

    @property
    def coupled(self) -> bool:
        """Whether clipping one value can take a perturbation out of the subspace."""
        return self.subspace is not None and not isinstance(self.subspace, Groups)

    @property
    def discrete(self) -> bool:
        """Whether `point` rounds, so that the change which counts is not the perturbation itself."""
        return self.quantize or self.stairs is not None

    def room(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The lower and upper bounds on a perturbation of `x`."""
        down, up = (x, 1 - x) if self.box else (torch.full_like(x, BOUNDLESS),) * 2
        if isinstance(self.subspace, Groups):
            down, up = self.subspace.tightest(down), self.subspace.tightest(up)
        return -down, up

    def project(self, vectors: Tensor) -> Tensor:
        return self.subspace.project(vectors) if self.subspace else vectors

    def point(self, x: Tensor, delta: Tensor) -> Tensor:
        """The image that the model is shown."""
        point = x + (self.stairs.at(x).snap(delta)[0] if self.stairs else delta)
        if self.quantize:
            point = on_grid_(point, self.levels)
        return point.clamp_(0, 1) if self.box else point

    def off_the_walls_(self, point: Tensor) -> Tensor:
        """Clip in place, to just inside the box. On a wall, a model's own `clamp(0, 1)` has no gradient."""
        return point.clamp_(*INTERIOR) if self.box else point

    def holds(self, x: Tensor, point: Tensor) -> Tensor:
        """Whether each perturbation lies in the subspace, up to float32 rounding."""
        if self.subspace is None:
            return x.new_ones(len(x), dtype=torch.bool)
        delta = point - x
        return size(delta - self.project(delta)) <= LEAK * size(delta) + ROUNDING * size(point)
