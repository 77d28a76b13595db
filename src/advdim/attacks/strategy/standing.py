"""Where each image stands against the figures: its ball, its nearest miss, and the gap that is left."""

import torch
from torch import Tensor

from advdim.attacks.algorithms.bounded import largest_resisted
from advdim.attacks.engine.state import Found
from advdim.attacks.goal import ALL_RIVALS
from advdim.attacks.judging.results import Results
from advdim.attacks.rowwise import over, pick
from advdim.attacks.strategy.figures import Figures
from advdim.bounds.budget import within

RIVALS = 9  # the classes with the highest clean scores, as in AutoAttack
CONTESTED = 0.06  # about what a long ascent takes off the forecast of a short one
DEEPEST = 0.95  # of an image's own distance: in a smaller ball, a small gain would not show
DEEPEST_AT_STAKE = 0.88  # the same where the figure itself is the aim
JUST_BEHIND = 0.7  # of the next figure: gradients can be this far off, so that figure must not hide a budget


class Standing:
    def __init__(self, results: Results, figures: Figures, *, exact: bool = False) -> None:
        self.results, self.figures = results, figures
        self.exact = exact  # half precision is ruled out
        self.rough = False  # the first search has proved a poor guide on this model
        problem = results.problem
        self.budgets = problem.x.new_tensor([0.0, *figures.budgets])

        # Tables with a column for each rival. The first faces all of them, as every column of a target does.
        leads, clean = problem.margins(problem.logits), problem.clean_margin[:, None]
        leads, classes = leads.topk(
            min(RIVALS, leads.shape[1] - 1) if leads.shape[1] > 2 else 0, largest=False
        )
        self.rivals = torch.cat([torch.full_like(problem.label[:, None], ALL_RIVALS), classes], 1)
        self.rivals[problem.targeted] = ALL_RIVALS
        self.clean = torch.cat([clean, leads + problem.safety[:, None]], 1)
        self.clean = torch.where(problem.targeted[:, None], clean, self.clean)
        # The distance to each rival, by the secant from the clean image through the nearest miss.
        self.forecasts = torch.full_like(self.clean, torch.inf)
        self.misses = torch.zeros_like(problem.x)

    def estimate(self) -> Tensor:
        """Of each image's least distance."""
        distance = self.results.distance
        return distance if self.figures.least else distance.minimum(self.forecasts.amin(1))

    def gap(self) -> Tensor:
        """The share by which each image's distance must fall to move a figure; 1 if it can move none."""
        return (1 - over(self.figures.below(self.results.distance), self.estimate())).clamp(0, 1)

    def contested(self) -> Tensor:
        """Whether two of each image's rivals are forecast to be about as near as its boundary is thought."""
        return (self.forecasts[:, 1:] < (1 + CONTESTED) * self.estimate()[:, None]).sum(1) > 1

    def asked(self) -> Tensor:
        """Whether a budget that the user has named is each image's next figure, or lies just behind it."""
        budget = largest_resisted(self.budgets, self.results.distance)
        return (budget > 0) & (budget >= JUST_BEHIND * self.figures.below(self.results.distance))

    def at_stake(self) -> Tensor:
        """Whether each image's figure gets full effort: the user's budgets do, and on a rough model all."""
        return self.figures.below(self.results.distance) > 0 if self.rough else self.asked()

    def radius(self) -> Tensor:
        """Of the ball in which each image is attacked; 0 if nothing is asked of it."""
        distance = self.results.distance
        radius = self.figures.below(distance)
        if self.figures.least:
            aimed = self.at_stake() & (radius >= DEEPEST_AT_STAKE * distance)
            radius = torch.where(aimed, radius, radius.maximum(DEEPEST * distance.nan_to_num(posinf=0)))
        return radius.floor() if self.results.constraints.norm == "l0" else radius

    def resisting(self) -> Tensor:
        """Whether anything is still asked of each image."""
        return self.radius() > 0

    def nearness(self, radius: Tensor) -> Tensor:
        """The share of the way to each image's boundary that `radius` goes. Its rise is an attack's gain."""
        distance = self.results.distance
        if self.figures.least:
            return radius / distance
        return torch.where(within(distance, radius), 1.0, radius / self.forecasts.amin(1))

    def nearest(self, rows: Tensor) -> Tensor:
        """The most promising perturbation so far: a miss, or the example held."""
        has_missed = self.forecasts[rows].amin(1) < self.results.distance[rows]
        return pick(has_missed, self.misses[rows], self.results.delta(rows))

    def note(self, rows: Tensor, column: Tensor, radius: Tensor, found: Found) -> Tensor:
        """Enter how near some runs came, each against the rival in its `column`. Returns their forecasts."""
        missed, clean = found.distance.isinf(), self.clean[rows, column]
        # After a success, a run's margin is that in a smaller ball: the next budget, or one of its own.
        later = 0.0 if self.figures.least else largest_resisted(self.budgets, found.distance)
        radius = torch.where(missed, radius, later)
        forecast = radius * over(clean, clean - found.margin.clamp(min=0))
        forecast = forecast.where((radius > 0) & (found.margin < clean), torch.inf)

        least = self.forecasts.amin(1).scatter_reduce(0, rows, forecast, "amin")
        # A run that has won a larger budget holds that example, which is the best guide to its miss.
        nearer = ((forecast == least[rows]) & forecast.isfinite()).nonzero()[:, 0]
        self.misses[rows[nearer]] = found.best[nearer]
        self.forecasts.view(-1).scatter_reduce_(0, rows * self.rivals.shape[1] + column, forecast, "amin")
        return forecast
