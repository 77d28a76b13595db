"""The ways to attack an image again. They fail differently, so every model gets all of them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from advdim.attacks.algorithms.base import LEAST_QUERIES
from advdim.attacks.algorithms.hopskipjump import HopSkipJump
from advdim.attacks.algorithms.restarts import Restarts, Start
from advdim.attacks.algorithms.schedule import Effort
from advdim.attacks.strategy.attempts import Attempt, Attempts, Origin

type Run = Callable[[Attempts, Tensor, float], None]  # on some rows, with a factor on its length
GENTLE = 0.15  # the decay of a restart, which should keep most of where it began
DECIDING = 0.022  # the gap of an image that is itself a quantile, with room for rounding
QUERIES = 128  # at the first length, for a search with no gradient
# For an image in one step of random search. In a long run few of them help, so many can be tried at once.
PROPOSALS, MORE_PROPOSALS, LONG = 8, 16, 4
# Where it has earned its longest run, an image that is left with this gap is mostly stuck by luck.
LONGEST, STUCK = 16, 0.04
FURTHER_STARTS: tuple[Origin, ...] = ("stripes", "stripes", "nearest")


class Tactic(NamedTuple):
    name: str
    run: Run
    near: float  # an image with no larger a gap gets it on any model. A quantile's own gap is 0.02
    sample: int  # the fewest images on which its gains are measured
    lengths: tuple[float, ...] = (1, 2)  # each time that it has worked, it goes on to the next
    gradient_free: bool = False
    in_a_ball: bool = True  # and so aims at the figure itself, not at the least distance
    guards_quantiles: bool = False  # its gains are too rare for a sample, so all that contend get it
    guards_budgets: bool = False  # it finds what gradients miss there, so a named budget gets more of it


def searches(*starts: Start) -> Run:
    """The minimum-norm search again, from each of these starts."""

    def run(attempts: Attempts, rows: Tensor, length: float) -> None:
        longer = [Start(origin, effort.longer(length)) for origin, effort in starts]
        Restarts(attempts.results, attempts.standing.exact)(rows, longer)

    return run


def ascents(*runs: Attempt, exact: bool = False) -> Run:
    """Projected gradient ascent in the ball just below the figure."""

    def run(attempts: Attempts, rows: Tensor, length: float) -> None:
        attempts.ascend(rows, [one._replace(steps=length * one.steps) for one in runs], exact=exact)

    return run


def other_rivals(attempts: Attempts, rows: Tensor, length: float) -> None:
    """A short look at three, and a longer one where two turn out about equally near."""
    ascents(Attempt(1, 16, blur=0.5), Attempt(2, 16, blur=0.3), Attempt(3, 16, blur=0.3))(
        attempts, rows, length
    )
    standing = attempts.standing
    contested = standing.contested() & (standing.gap() <= DECIDING)
    ascents(Attempt(1, 50), Attempt(2, 50))(attempts, rows[contested[rows]], length)


def random_search(attempts: Attempts, rows: Tensor, length: float) -> None:
    """It starts from the best that gradients found, so any gain shows what they miss."""
    proposals = PROPOSALS if length < LONG else MORE_PROPOSALS
    steps = length * QUERIES / proposals
    runs = [Attempt(0, steps, "nearest")]
    if attempts.results.ready.diagnosis.blind:  # then their best may face the wrong class
        runs += [Attempt(rank, steps / 2, "stripes") for rank in (1, 2, 3)]
    attempts.query(rows, runs, proposals)
    if length >= LONGEST:
        standing = attempts.standing
        near = standing.asked() & (standing.gap() <= STUCK)
        again = [Attempt(0, 2 * steps, origin) for origin in FURTHER_STARTS]
        attempts.query(rows[near[rows]], again, proposals)


def boundary_walk(attempts: Attempts, rows: Tensor, length: float) -> None:
    """It needs only the predicted class."""
    HopSkipJump(max(LEAST_QUERIES, int(length * QUERIES))).run(attempts.results, rows)


REFINE = Tactic(
    "refined search",
    searches(Start("best", Effort(24, rivals=1, decay=GENTLE, blur=1))),
    near=0.04,
    sample=6,
    lengths=(1, 2, 4, 8),
    in_a_ball=False,
)
TACTICS = [
    REFINE,
    Tactic(
        "sharp ascent", ascents(Attempt(0, 20, "nearest", stride=1), Attempt(0, 20)), near=DECIDING, sample=4
    ),
    Tactic(
        "smoothed ascent",
        ascents(Attempt(0, 25, blur=1), Attempt(0, 20, "other image", blur=0.3)),
        near=DECIDING,
        sample=4,
    ),
    Tactic("other rivals", other_rivals, near=DECIDING, sample=4, guards_quantiles=True),
    Tactic(
        "restarts",
        searches(Start("noise", Effort(20, decay=GENTLE, blur=3)), Start("other class", Effort(16))),
        near=0.01,
        sample=5,
        lengths=(1, 2, 4),
        in_a_ball=False,
    ),
    # What is left of a very near miss may be a matter of digits. The samples above stand for this one.
    Tactic(
        "long ascents",
        ascents(
            Attempt(0, 20, "other image", blur=1),
            Attempt(1, 20, blur=0.5),
            Attempt(0, 20, "nearest", blur=0.1),
            exact=True,
        ),
        near=0.006,
        sample=0,
        lengths=(4,),
    ),
    Tactic(
        "random search",
        random_search,
        near=0.03,
        sample=3,
        lengths=(1, LONG, LONGEST),
        gradient_free=True,
        guards_budgets=True,
    ),
    Tactic("boundary walk", boundary_walk, near=0.0, sample=1, lengths=(1, 8, 40), gradient_free=True),
]
