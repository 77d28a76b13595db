"""What a report says for each diagnostic: what was seen, and what was done about it."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

SAMPLE = 8  # images in an audit. Where other starts help at all, they help about every second one
FINDINGS = {
    "probabilities": ("The model returns probabilities.", "The logits behind them were attacked."),
    "random": (
        "The model is random at inference.",
        "Gradients were averaged over draws. A distance counts if it fools the model in at least 60% of "
        "256 draws, so that it does in at least half of all draws. At a budget, half of "
        "them suffice.",
    ),
    "batch": ("An image's scores depend on the rest of its batch.", "Images were attacked one at a time."),
    "rounding": ("The model rounds its input.", "The search stepped just over the edges of its levels."),
    "blocked": ("A step function blocks the gradient.", "It was given the gradient of the identity."),
    "bypassed": (
        "No gradient crosses the model's preprocessing.",
        "The preprocessing was given a linear gradient.",
    ),
    "twin": (
        "The model gives no gradient of its own.",
        "The search took that of a differentiable twin, and the outputs of the model itself.",
    ),
    "wrong_gradient": (
        "The gradient disagrees with finite differences.",
        "It was replaced with one that agrees.",
    ),
    "misleading": (
        "The gradient disagrees with finite differences, and could not be repaired.",
        "A gradient-free search went on from its examples.",
    ),
    "ranked": (
        "The model takes medians or sorts, so its gradient holds for tiny steps only.",
        "Every image got blurred gradients and restarts.",
    ),
    "no_gradient": ("The model gives no usable gradient.", "A gradient-free search was used."),
    "poor_fit": (
        "The gradient vanished or led nowhere.",
        "Those images got blurred gradients, restarts from noise and from other classes and, if need be, a "
        "gradient-free search.",
    ),
    "no_room": (
        "The first search found no example inside the subspace, which may hold none.",
        "Those images got restarts from noise and from other classes, and longer ones if any worked.",
    ),
    "audit": (
        "The audit found smaller examples from other starts.",
        "Every image got long searches with blurred gradients, from noise and from other classes.",
    ),
    "spot_check": (
        "A gradient-free spot check beat the gradient search.",
        "The images of its batch got those searches, and a gradient-free search if it won again.",
    ),
    "masked": (
        "Within the budget, the gradient misses jumps in the scores, or random search does as well as it.",
        "The images that were left got the minimum-norm search, and those in reach 5,000 queries of random "
        "search.",
    ),
    "outdone": (
        "A gradient-free spot check beat the chosen method.",
        "Nothing: the distances are that method's own. Use the method auto.",
    ),
}


class Verdict(TypedDict):
    """Of an audit."""

    images: int  # in its sample
    gains: list[float]  # the share by which each pass over the sample lowered its geometric-mean distance
    rounds: int  # of the remedies, which every image then got
    settled: bool  # whether the last pass gained too little to matter


def shared(verdict: Verdict | None) -> Verdict | None:
    """The verdict, if its sample was full and it can stand for the rest of the job."""
    return verdict if verdict and verdict["images"] >= SAMPLE else None


def audit_sentence(verdict: Verdict) -> str:
    images, gains, rounds = verdict["images"], verdict["gains"], verdict["rounds"]
    first = (
        f"An audit searched {images} image{'s' * (images != 1)} again, from noise with blurred gradients and "
        f"from an image of another class. That lowered the geometric-mean distance by {gains[0]:.1%}"
    )
    if not rounds:
        return f"{first}, too little to change the answer."
    return (
        f"{first}, so every image got {rounds} round{'s' * (rounds != 1)} of longer searches from such "
        f"starts. One more, on the sample, gained {gains[-1]:.1%}"
        f"{'' if verdict['settled'] else ': smaller examples remain'}."
    )


def loose(networks: Iterable[Mapping[str, Any]]) -> bool:
    """Whether any network of a run's summary has distances that say little about the least."""
    return any(
        name in network["findings"]
        for network in networks
        for name in ("no_gradient", "misleading", "outdone")
    )
