"""What `effort` means."""

from typing import NamedTuple


class Level(NamedTuple):
    steps: float  # a factor on the length of the first search
    rivals: int  # and on the number of classes that it looks at
    nearness: float  # a factor on how far from a figure an image still counts as a near miss
    length: float  # and on the length of each tactic
    matters: float  # the typical gain for which every image gets a tactic
    moves: float  # the share by which a quantile must fall for another round
    rounds: int  # at most
    persists: bool = True  # on a rough model, every figure gets full effort


EFFORTS = {
    "quick": Level(
        steps=0.27, rivals=0, nearness=0.3, length=0.5, matters=0.15, moves=0.05, rounds=6, persists=False
    ),
    "default": Level(steps=1, rivals=1, nearness=1, length=1, matters=0.025, moves=0.01, rounds=10),
    "thorough": Level(steps=6, rivals=3, nearness=10, length=2, matters=0.01, moves=0.005, rounds=16),
}
