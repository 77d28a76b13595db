"""One perturbation for all images."""

from torch import Tensor

from advdim.attacks.attacker import Attacker
from advdim.attacks.constraints import subspaces
from advdim.attacks.goal import Goal
from advdim.attacks.rowwise import unit

PASSES = 6


def fooled_by(attacker: Attacker, images: Tensor, before: Tensor, change: Tensor, box: bool) -> Tensor:
    """Whether `change` moves each image off its prediction `before`."""
    return Goal(before, images.new_ones(len(images))).fooled(attacker.logits(_moved(images, change, box)))


def _moved(images: Tensor, change: Tensor, box: bool) -> Tensor:
    return (images + change).clamp(0, 1) if box else images + change


def fit_universal(
    attacker: Attacker, images: Tensor, gradients: Tensor, radius: float, *, box: bool
) -> Tensor:
    """A perturbation of length `radius`, like one image, that changes many predictions.

    It starts along the top eigenvector of the `gradients`, with the better of its two signs, and then
    turns toward the images that it has not fooled yet.
    """
    before = attacker.logits(images).argmax(1)
    top = subspaces.eigen(gradients, 1).expand(images.new_ones(1, 1)).view(1, *images.shape[1:])
    change = max(
        (radius * top, -radius * top), key=lambda v: int(fooled_by(attacker, images, before, v, box).sum())
    )
    best, most = change, -1
    for turn in range(PASSES + 1):
        margins, slopes = attacker.margin_gradients(_moved(images, change, box), before)
        if (count := int((margins < 0).sum())) > most:
            best, most = change, count
        if count == len(images):
            break
        pull = unit(unit(slopes[margins >= 0]).mean(0, keepdim=True))
        change = radius * unit(change / radius - pull / (1 + turn / 2))
    return best[0]
