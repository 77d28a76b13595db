"""What `effort` means."""

import math
from typing import NamedTuple

STRAGGLERS = 0.002  # of the images: in a large job, a few more fall in every round


class Level(NamedTuple):
    """The defaults are those of the default effort."""

    # The first stage, for least distances.
    steps: float = 1.0  # a factor on the length of the search
    rivals: int = 1  # and on the number of classes that it looks at

    # The first stage, at a budget.
    hope: float = math.inf  # an ascent gives up if its first steps leave more than this share of the margin
    rivals_gap: float = 0.5  # after one ascent, an image with no larger a gap is near
    smoothed_steps: int = 30  # of a further ascent for those images
    rivals_of_near: int = 9  # classes that they are attacked toward
    rivals_of_far: int = 2  # and that the others are

    # The challenge.
    sampled: float = 1.0  # the largest share of the images that a tactic's sample takes
    nearness: float = 1.0  # a factor on how far from a figure an image still counts as a near miss
    length: float = 1.0  # and on the length of each tactic
    matters: float = 0.025  # the typical gain for which every image gets a tactic
    moves: float = 0.01  # the share by which a quantile must fall for another round
    stragglers: float = STRAGGLERS  # that may fall at a budget which nobody named, and earn no round
    allowance: float = math.inf  # the passes that it may take, for each one of the first stage
    rounds: int = 10  # at most
    persists: bool = True  # on a rough model, every figure gets full effort


EFFORTS = {
    "quick": Level(
        steps=0.65,
        hope=0.7,
        rivals_gap=0.35,
        smoothed_steps=10,
        rivals_of_near=3,
        rivals_of_far=0,
        sampled=0.005,
        nearness=0.3,
        length=0.3,
        matters=0.15,
        moves=0.05,
        stragglers=0.02,
        allowance=0.5,
        rounds=3,
        persists=False,
    ),
    "default": Level(),
    "thorough": Level(
        steps=6,
        rivals=3,
        rivals_gap=1,
        nearness=10,
        length=2,
        matters=0.01,
        moves=0.005,
        rounds=16,
    ),
}
