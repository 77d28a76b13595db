"""Small changes that turn the smoothed model's vote: an upper bound to set beside each certificate."""

import math

import torch
from scipy.special import ndtri
from torch import Tensor

from advdim.attacks.algorithms.schedule import Effort, Efforts
from advdim.attacks.algorithms.search import Search
from advdim.attacks.constraints.feasible import Constraints
from advdim.attacks.engine.queue import Engine
from advdim.attacks.engine.sizes import batch_sizes
from advdim.attacks.engine.stepping import Network
from advdim.attacks.goal import Goal, Problem
from advdim.attacks.judging.verification import LineSearch, Verifier
from advdim.smoothing.settings import Smoothing
from advdim.smoothing.votes import Voting

GRADIENT_DRAWS = 8  # in a step; momentum averages further
SEARCH = Effort(50, rivals=1, decay=0.15)
AIM = 0.7  # how far past a tie the mean scores must go, in deviations of one draw; a vote needs a clear lead
SHARE_OF_DRAWS, LEAST_DRAWS = 0.1, 400  # for one vote along the ray: all of them cost about one certificate
ALONG_THE_RAY = LineSearch(Verifier(0, 0, False), first=0.9, tolerance=0.04, passes=8, nudge=0.05)


def least_change(voting: Voting, images: Tensor, labels: Tensor, smoothing: Smoothing) -> Tensor:
    """The L2 size of a change at which another class outvotes `labels`; infinite where none was found.

    The search follows the expected scores. Fresh votes then decide, with the certificates' confidence.
    """
    ready, count, plain = voting.ready, len(images), Constraints()
    base = ready.diagnosis.surrogate or ready.copies.exact
    engine = Engine(batch_sizes(images.device, max(1, ready.engine.slots // GRADIENT_DRAWS)))

    def expected(x: Tensor) -> Tensor:
        return base(voting.noisy(x.repeat(GRADIENT_DRAWS, 1, 1, 1))).view(GRADIENT_DRAWS, len(x), -1).mean(0)

    ones, rule = images.new_ones(count), Search(random=True)
    goal = Goal(labels, ones)
    looks = torch.stack([engine.map(expected, images) for _ in range(GRADIENT_DRAWS)])
    deviation = torch.stack([goal.margin(look) for look in looks]).std(0) * math.sqrt(GRADIENT_DRAWS)
    behind = (-goal.margin(looks.mean(0))).clamp_min(0)  # the mean scores may be wrong where the vote is not
    aims = Problem(labels, ones, images, looks.mean(0), AIM * deviation + behind)
    efforts = Efforts(*images.new_tensor([SEARCH]).expand(count, -1).T)
    rays = engine.run(
        rule,
        Network(expected),
        plain,
        lambda at: rule.start(aims.take(at), plain, efforts.take(at), None),
        images[0],
        count,
    ).best

    # Where `labels` still leads, a rival's lead has a deviation of at most the root of the draws.
    draws = max(LEAST_DRAWS, int(SHARE_OF_DRAWS * smoothing.draws))
    tests = ALONG_THE_RAY.passes * (ready.diagnosis.classes - 1)
    lead = -float(ndtri(smoothing.alpha / tests)) * math.sqrt(draws)

    def votes(x: Tensor) -> Tensor:
        return voting(x, draws).float()

    verdicts = Problem(labels, ones, images, votes(images), 2 * lead * ones)
    rows = (verdicts.margin(verdicts.logits) >= -lead).nonzero()[:, 0]
    found = Engine(batch_sizes(torch.device("cpu"), max(1, len(rows)))).run(  # votes fill their own batches
        ALONG_THE_RAY,
        Network(votes),
        plain,
        lambda at: ALONG_THE_RAY.start(verdicts.take(rows[at]), rays[rows[at]]),
        images[0],
        len(rows),
    )
    return images.new_zeros(count).index_copy_(0, rows, found.distance)
