"""Whether the gradient tells how the scores change over the length of an attack."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advdim.attacks.diagnostics.differences import difference
from advdim.attacks.engine.queue import Engine
from advdim.attacks.goal import Goal, linearize
from advdim.attacks.rowwise import dot, scaled, unit
from advdim.models.contract import Logits

LONGEST_RMS, HALVINGS = 0.1, 10  # of the path, and of the shorter ones that are tried
PIECES = 16
# The share of a path's change that one gradient for each piece leaves unexplained. Jumps leave 0.15 to 1, and
# ripples more. Steps that were given a slope on purpose, as in JPEG, leave up to 1.3.
SUSPECT, RIPPLES, RIPPLES_ON_STEPS = 0.1, 0.5, 3.0
# A trained network leaves 0.01, but now and then 0.6, where its path runs into a rough stretch. So a suspect
# path is looked at this much closer. That explains such a stretch, but no jump, and ripples are everywhere.
CLOSER = 8
CLOSEST = 32  # a network that has learned only smooth images still leaves 0.1 at the first, and 0.02 here


def masked(model: Logits, slopes: Logits, engine: Engine, photo: Tensor, *, stepped: bool) -> bool:
    """Whether the gradients of `slopes` miss jumps or drown in ripples. A `stepped` model may jump."""
    path = Path.downhill(model, slopes, engine, photo)
    share = path.unexplained(1)
    if stepped:
        return share > RIPPLES_ON_STEPS
    start = replace(path, way=path.way / CLOSER, wanted=path.wanted / CLOSER)
    if share > RIPPLES and start.unexplained(1) > RIPPLES:
        return True
    return share > SUSPECT and all(path.unexplained(samples) > SUSPECT for samples in (CLOSER, CLOSEST))


@dataclass
class Path:
    model: Logits
    slopes: Logits
    engine: Engine
    photo: Tensor
    weights: Tensor  # on the logits, for the photo's margin
    wanted: Tensor  # the change in that margin that the path should make
    way: Tensor

    @classmethod
    def downhill(cls, model: Logits, slopes: Logits, engine: Engine, photo: Tensor) -> "Path":
        """The shortest that uses up the margin, and moves it far more than rounding in the model does."""
        logits = engine.map(model, photo)
        goal = Goal(logits.argmax(1), logits.new_ones(1))
        wanted = goal.margin(logits).maximum(logits.amax(1).abs() / 2)
        path = cls(model, slopes, engine, photo, goal.against(goal.rivals(logits)), wanted, 0 * photo)

        path.way = -LONGEST_RMS * photo.numel() ** 0.5 * unit(path.gradients(photo))
        lengths = 0.5 ** torch.arange(HALVINGS, -1, -1, device=photo.device)
        ends = path.at(lengths).clamp(0, 1)
        enough = path.changes(photo.expand_as(ends), ends).abs() >= wanted
        path.way = ends[enough | (lengths == 1)][:1] - photo
        return path

    def at(self, shares: Tensor) -> Tensor:
        return self.photo + scaled(self.way.expand(len(shares), *self.way.shape[1:]), shares)

    def gradients(self, points: Tensor) -> Tensor:
        return self.engine.map(
            lambda x: linearize(self.slopes, x)[1](self.weights.expand(len(x), -1)), points
        )

    def changes(self, starts: Tensor, ends: Tensor) -> Tensor:
        return difference(self.model, self.engine, ends, starts) @ self.weights[0]

    def unexplained(self, samples: int) -> float:
        """The share of the margin's changes, piece by piece, that so many gradients on each piece miss."""
        starts = torch.arange(PIECES, device=self.photo.device) / PIECES
        changes = self.changes(self.at(starts), self.at(starts + 1 / PIECES))
        offsets = [(sample + 0.5) / (samples * PIECES) for sample in range(samples)]
        slopes = torch.stack([dot(self.gradients(self.at(starts + offset)), self.way) for offset in offsets])
        errors = changes - slopes.mean(0) / PIECES
        return float(errors.abs().sum() / changes.abs().sum().maximum(self.wanted[0]))
