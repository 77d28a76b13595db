"""What a report says for each diagnostic: what was seen, and what was done about it."""

from collections.abc import Iterable, Mapping
from typing import Any

FINDINGS = {
    "probabilities": ("The model returns probabilities.", "The logits behind them were attacked."),
    "random": (
        "The model is random at inference.",
        "Gradients were averaged over draws. An example counts if it fools the model in at least 60% of "
        "256 draws, so that it does in at least half of all draws.",
    ),
    "batch": ("An image's scores depend on the rest of its batch.", "Images were attacked one at a time."),
    "rounding": ("The model rounds its input.", "The search stepped just over the edges of its levels."),
    "blocked": ("A step function blocks the gradient.", "It was given the gradient of the identity."),
    "bypassed": (
        "No gradient crosses the model's preprocessing.",
        "The preprocessing was given a linear gradient.",
    ),
    "ranked": (
        "The model takes medians or sorts, so its gradient holds for tiny steps only.",
        "Every image got smoothed gradients and restarts.",
    ),
    "no_gradient": ("The model gives no usable gradient.", "A gradient-free search was used."),
    "poor_fit": (
        "The gradient vanished, misjudged the distance or led nowhere.",
        "Those images got a restart from noise and, unless it agreed, smoothed gradients, large steps and "
        "starts from other classes.",
    ),
    "no_room": (
        "The first search found no example inside the subspace, which may hold none.",
        "Those images got a restart from noise, with large steps.",
    ),
    "spot_check": (
        "A gradient-free spot check beat the gradient search.",
        "The images of its batch got the remedies for a poor fit, and a gradient-free search if it won "
        "again.",
    ),
    "outdone": (
        "A gradient-free spot check beat the chosen method.",
        "Nothing: the distances are that method's own. Use the method auto.",
    ),
}


def loose(networks: Iterable[Mapping[str, Any]]) -> bool:
    """Whether any network of a run's summary has distances that say little about the least."""
    return any(name in network["findings"] for network in networks for name in ("no_gradient", "outdone"))
