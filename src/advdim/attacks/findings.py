"""What a report says for each diagnostic: what was seen, and what was done about it."""

import math
from itertools import zip_longest
from typing import NotRequired, TypedDict

LOOSE_SENTENCE = (
    "These figures are loose: they were still falling when the effort ran out, or no gradient showed the "
    "way. The model may be far less robust."
)
FINDINGS = {
    "probabilities": ("The model returns probabilities.", "The logits behind them were attacked."),
    "random": (
        "The model is random at inference.",
        "Accuracy is what one call gets. Gradients were averaged over draws, and a distance is that at which "
        "most draws are surely fooled.",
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
        "Every image also got long searches that need no gradient.",
    ),
    "ranked": (
        "The model takes medians or sorts, so its gradient holds for tiny steps only.",
        "Smoothed gradients and restarts were used as far as they gained.",
    ),
    "no_gradient": ("The model gives no usable gradient.", "Every image got long searches that need none."),
    "masked": (
        "The gradient misses jumps in the scores, or drowns in ripples.",
        "Every image also got long searches that need no gradient.",
    ),
    "poor_fit": (
        "The gradient vanished or led nowhere.",
        "Those images got smoothed gradients, restarts from noise and from other classes and, if need be, a "
        "gradient-free search.",
    ),
    "no_room": (
        "The first search found no example inside the subspace, which may hold none.",
        "Those images got restarts from noise and from other classes, and longer ones if any worked.",
    ),
    "audit": (
        "Attacks of other kinds found smaller examples for the typical image.",
        "Every image got them, for as long as they gained.",
    ),
    "spot_check": (
        "A search with no gradient beat the gradient search.",
        "It went on for as long as it gained.",
    ),
    "outdone": (
        "A gradient-free spot check beat the chosen method.",
        "Nothing: the distances are that method's own. Use the method auto.",
    ),
}


class Audit(TypedDict):
    """What the challenge of a job's figures did."""

    images: int  # that were attacked again
    gains: list[float]  # the share by which each round lowered their geometric-mean distance
    rounds: int  # after the first
    settled: bool  # whether the figures held in the last
    tactics: NotRequired[dict[str, list[list[float]]]]  # the latest gains of each, at each of its lengths


def merged(earlier: Audit | None, later: Audit | None) -> Audit | None:
    """Of two parts of one job."""
    if not (earlier and later):
        return earlier or later
    images = earlier["images"] + later["images"]
    share = later["images"] / max(1, images)
    pairs = zip_longest(earlier["gains"], later["gains"], fillvalue=0.0)
    return Audit(
        images=images,
        gains=[1 - (1 - first) ** (1 - share) * (1 - second) ** share for first, second in pairs],
        rounds=max(earlier["rounds"], later["rounds"]),
        settled=earlier["settled"] and later["settled"],
        tactics=later["tactics"],
    )


def audit_sentence(audit: Audit) -> str:
    images, rounds = audit["images"], audit["rounds"] + 1
    gain = 1 - math.prod(1 - gain for gain in audit["gains"])
    who = "1 image" if images == 1 else f"{images} images"
    when = "1 round" if rounds == 1 else f"{rounds} rounds"
    end = (
        "In the last round the figures held."
        if audit["settled"]
        else "The figures were still falling at the end."
    )
    lowered = f"lowered their geometric-mean distance by {gain:.1%}"
    return f"An audit searched {who} again, in {when}, and {lowered}. {end}"
