"""The second stage: attack the images that decide a figure just below it, for as long as it moves.

An image's gap is the share by which its distance must fall to move a figure. Each tactic takes the images
with a small gap, those that lie far out, and a sample. It then spreads to each gap within reach of its gains.
"""

import logging
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advdim.attacks.findings import Audit
from advdim.attacks.strategy.attempts import Attempts
from advdim.attacks.strategy.audit import Gains
from advdim.attacks.strategy.efforts import Level
from advdim.attacks.strategy.figures import contending
from advdim.attacks.strategy.tactics import REFINE, TACTICS, Tactic

AT_STAKE = 5.0  # times a tactic's own nearness, where a figure gets full effort
FAR_OUT = 4.0  # times the usual distance for its clean margin: the search may have stalled on such an image
REACH = 1.5  # times a tactic's large gains: an image with a smaller gap gets it
FREE_REACH = 2.5  # the same with no gradient, where gains come by luck and a sample sees few of the large
MISLEADING = 0.3  # the gap that gradients can show at a budget, on an image that queries then fool
CLEAR_WINS, CLEAR_GAIN = 3, 0.015  # of queries over gradients. On a smooth network they have none
LONGER_SAMPLE = 3  # at most, for a tactic that has already worked
# For random search at a named budget. Its gains are large and rare: a dozen images can show none of them.
QUERIED_SAMPLE = 24
LEAST_SAMPLE = 2  # however small the job
LEAST_WAVE = 12  # images that get a tactic before its gains are looked at again
NOTICEABLE = 0.005  # a gain that luck in the last digits does not explain, and a gap that such luck decides
LEAST_ALLOWANCE = 1500  # passes: the samples of a small job take half of these
LINEAR_LENGTH = 0.3  # of each tactic, on a model for which the first search is all but exact
SLIP, LEAP = 0.02, 0.1  # gains after which an image is refined, and after which it gets the same tactic again
log = logging.getLogger(__name__)


@dataclass
class Turn:
    """How far one tactic has got."""

    tactic: Tactic
    level: int  # the place of its length in `tactic.lengths`
    near: float  # the gap up to which an image gets it at that length, before any gain is known
    waiting: Tensor  # (N,) bool: the images that have not had it at that length
    due: Tensor  # (N,) bool: those that get it whatever their gap
    worked: bool = False  # it has moved a figure
    merit: float = 0.0  # its gain for each pass, the last time

    @property
    def length(self) -> float:
        return self.tactic.lengths[self.level]

    @property
    def longest(self) -> bool:
        return self.level == len(self.tactic.lengths) - 1


class Challenge:
    def __init__(self, attempts: Attempts, rows: Tensor, effort: Level, earlier: Audit | None) -> None:
        self.attempts, self.standing, self.results = attempts, attempts.standing, attempts.results
        self.effort = effort
        self.gains = Gains(earlier)
        nobody = torch.zeros_like(self.results.rows, dtype=torch.bool)
        self.open, self.attacked = nobody.index_fill(0, rows, True), nobody.clone()
        diagnosis = self.results.ready.diagnosis
        blind = diagnosis.blind
        self.length = effort.length * (LINEAR_LENGTH if diagnosis.affine else 1)
        searched = float(self.results.steps.sum())
        self.limit = searched + max(
            LEAST_ALLOWANCE, effort.allowance * searched
        )  # on the passes of both stages
        self.cut_short = False  # a tactic that had worked was refused further images
        self.turns = {
            tactic: Turn(
                tactic,
                level=1 if blind and tactic.gradient_free else 0,
                near=1.0 if blind and tactic.gradient_free else tactic.near * effort.nearness,
                waiting=self.open.clone(),
                due=nobody.clone(),
            )
            for tactic in TACTICS
        }

    def run(self) -> Audit:
        history = [self.results.distance.clone()]
        for _ in range(self.effort.rounds):
            by_merit = sorted(self.turns.values(), key=lambda turn: turn.merit, reverse=True)
            goes_on = [self.exhaust(turn) for turn in by_merit]
            falling = self.standing.figures.fell(history[-1], self.results.distance, self.effort)
            history.append(self.results.distance.clone())
            if self.spent or not (falling or any(goes_on) or any(turn.due.any() for turn in by_merit)):
                break
        logs = torch.stack(history)[:, self.attacked].log()
        falls = logs.diff(dim=0).nan_to_num(0, 0, 0).sum(1) / max(1, logs.shape[1])
        return Audit(
            images=logs.shape[1],
            gains=[abs(math.expm1(fall)) for fall in falls.tolist()],
            rounds=len(falls) - 1,
            settled=not (falling or self.cut_short),
            tactics=self.gains.table,
        )

    @property
    def spent(self) -> bool:
        """Then each tactic gets its first sample, and no more."""
        return float(self.results.steps.sum()) > self.limit

    def exhaust(self, turn: Turn) -> bool:
        """While a tactic lowers the typical image, it goes on. Others would only share the same gain."""
        while True:
            level, goes_on = turn.level, self.give(turn)
            if self.spent or turn.level == level or not self.matters(turn.tactic, level):
                return goes_on

    def give(self, turn: Turn) -> bool:
        """Give a tactic to every image that it may move. Returns whether it has earned a longer run."""
        results, name = self.results, turn.tactic.name
        before, passes = results.distance.clone(), float(results.steps.sum())
        rows, gains = self.first_wave(turn), list[Tensor]()
        if not len(rows):  # an earlier part of the job may have shown what it gains
            rows = self.next_wave(turn, LEAST_WAVE)
        while len(rows) and not (gains and self.spent):
            gains.append(self.attack(turn, rows))
            rows = self.next_wave(turn, max(LEAST_WAVE, sum(map(len, gains))))
        if not gains:
            return False
        gained, passes = torch.cat(gains), float(results.steps.sum()) - passes
        turn.merit = float(gained.sum()) / max(1, passes)
        log.debug(
            "%s, length %g: %d images, %d passes, mean gain %.4f",
            name,
            turn.length,
            len(gained),
            passes,
            gained.mean(),
        )

        matters = self.matters(turn.tactic, turn.level)
        misled = matters and turn.tactic is not REFINE  # a gain of that one says only that it stopped early
        if self.effort.persists and (misled or self.gains.typical(name, turn.level) > LEAP):
            self.standing.rough = True
        if matters:
            results.findings["spot_check" if turn.tactic.gradient_free else "audit"] = int(self.open.sum())
        worked = matters or self.standing.figures.fell(before, results.distance, self.effort)
        self.cut_short |= worked and self.spent
        turn.worked |= worked
        if goes_on := worked or (self.promising(turn) and not turn.longest):
            self.lengthen(turn)
        return goes_on

    def lengthen(self, turn: Turn) -> None:
        """At its longest, a tactic runs again from new starts."""
        tactic = turn.tactic
        # A longer run of gradients adds less than the shorter one gained. More queries add more.
        turn.near = self.reach(turn) if tactic.gradient_free else self.gains.typical(tactic.name, turn.level)
        turn.near = max(turn.near, tactic.near if self.standing.rough else NOTICEABLE)
        turn.waiting = self.open.clone()
        if turn.longest:
            self.gains.of(tactic.name, turn.level).clear()
        else:
            turn.level += 1

    def attack(self, turn: Turn, rows: Tensor) -> Tensor:
        """Returns the gain of each row."""
        standing, tactic = self.standing, turn.tactic
        radius = standing.radius()
        before = standing.nearness(radius)
        tactic.run(self.attempts, rows, self.length * turn.length)
        gain = (standing.nearness(radius) - before - self.attempts.luck())[rows].nan_to_num(0).clamp(0, 1)
        self.gains.add(tactic.name, turn.level, gain)
        turn.waiting[rows], turn.due[rows], self.attacked[rows] = False, False, True
        if standing.figures.least:
            turn.due[rows[gain > LEAP]] = True
            if self.effort.persists:  # so does an image that has just gained more than it lacks
                turn.due[rows[gain > standing.gap()[rows]]] = True
            if tactic is not REFINE:
                self.turns[REFINE].due[rows[gain > SLIP]] = True
        return gain

    def first_wave(self, turn: Turn) -> Tensor:
        standing = self.standing
        # What a random model's luck alone decides is no near miss.
        gap, resisting = standing.gap() + self.attempts.luck(), self.open & standing.resisting()
        waiting = turn.waiting & resisting
        near = (gap <= turn.near) | self.suspect(turn)
        if turn.level == 0:
            near |= self.far_out(resisting)
            if turn.tactic.guards_quantiles and self.effort.persists:
                near |= contending(standing.figures.quantiles, self.results.distance)
            if turn.tactic.in_a_ball:
                near |= standing.at_stake() & (gap <= AT_STAKE * turn.near)
            elif standing.rough and not standing.figures.least:  # there a miss says little about the gap
                near |= resisting
        chosen = ((waiting & near) | (turn.due & resisting)) & (not self.spent)
        turn.due &= resisting

        sample = turn.tactic.sample if turn.level == 0 else min(turn.tactic.sample, LONGER_SAMPLE)
        if turn.level == 0 and turn.tactic.guards_budgets and standing.asked().any():
            sample = QUERIED_SAMPLE
        sample = min(sample, max(LEAST_SAMPLE, round(self.effort.sampled * len(gap))))
        lacking = sample - len(self.gains.of(turn.tactic.name, turn.level))
        loosest_first = -self.results.distance if standing.figures.least else gap
        chosen[sample_of(waiting.nonzero()[:, 0], loosest_first, lacking)] = True
        return chosen.nonzero()[:, 0]

    def suspect(self, turn: Turn) -> Tensor:
        """Once queries have beaten the gradients, a named budget cannot rest on the gaps that those show."""
        beaten = turn.worked or self.gains.count(turn.tactic.name, CLEAR_GAIN) >= CLEAR_WINS
        if not (beaten and turn.tactic.guards_budgets and self.effort.persists):
            return torch.zeros_like(self.open)
        return self.standing.asked() & (self.standing.gap() <= MISLEADING)

    def next_wave(self, turn: Turn, most: int) -> Tensor:
        gap, waiting = self.standing.gap(), turn.waiting & self.standing.resisting()
        if not self.matters(turn.tactic, turn.level):
            waiting &= gap < self.reach(turn)
        rows = waiting.nonzero()[:, 0]
        return rows[gap[rows].argsort(stable=True)[:most]]

    def far_out(self, resisting: Tensor) -> Tensor:
        slowness = self.standing.estimate() / self.results.problem.clean_margin
        usual = slowness.masked_fill(~resisting, torch.nan).nanmedian()
        return slowness > usual * FAR_OUT / min(1, self.effort.nearness)

    def reach(self, turn: Turn) -> float:
        """The largest gap that is worth the tactic."""
        large = self.gains.large(turn.tactic.name, turn.level)
        if self.standing.figures.least and large < self.effort.moves:
            return 0.0
        return FREE_REACH * large if turn.tactic.gradient_free else REACH * large / math.sqrt(turn.length)

    def matters(self, tactic: Tactic, level: int) -> bool:
        """Whether every image should get it: all distances are reported, and it lowers the typical one.

        A longer run must gain more, unless the model leaves no other way.
        """
        cost = 1 if self.results.ready.diagnosis.blind else tactic.lengths[level]
        typical = self.gains.typical(tactic.name, level)
        return self.standing.figures.least and typical > cost * self.effort.matters

    def promising(self, turn: Turn) -> bool:
        """Whether a longer run may move a figure, though this one did not."""
        standing = self.standing
        gap = standing.gap()[self.open & standing.resisting()]
        if turn.tactic.gradient_free:  # it has beaten the gradients, and left an image within its reach
            beaten = self.gains.large(turn.tactic.name, turn.level) >= NOTICEABLE
            return bool(self.suspect(turn).any()) or (beaten and bool((gap < self.reach(turn)).any()))
        if not standing.figures.least:
            hair_counts = self.effort.persists and not self.attempts.deviation  # luck is wider than a hair
            return hair_counts and bool((gap <= NOTICEABLE).any())
        # On a rough model each run is a draw, so one that failed says little about the next.
        return standing.rough and bool((gap <= turn.tactic.near).any())


def sample_of(rows: Tensor, key: Tensor, count: int) -> Tensor:
    """Through all ranks of `key`, from the least, and denser there."""
    places = torch.arange(max(0, min(count, len(rows))), device=rows.device)
    ranks = ((places / max(1, len(places))).square() * len(rows)).long().maximum(places)
    return rows[key[rows].argsort(stable=True)[ranks]]
