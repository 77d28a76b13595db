"""The paper's CERTIFY, with stops that keep its guarantee. docs/certificates.md gives the argument."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from advdim.bounds.budget import lower_bound
from advdim.progress import bar
from advdim.smoothing.settings import Smoothing
from advdim.smoothing.votes import Voting

SELECTION = 100  # draws that choose the class, as in the paper. They are not counted again
FIRST_LOOK, GROWTH = 128, 2  # draws before the count is first looked at, and from each look to the next
FUTILE = 1e-3  # the chance, at one look, of giving up on an image that all draws would have certified


class Certified(NamedTuple):
    chosen: Tensor  # the class of most votes in the selection
    radius: Tensor  # 0 where it abstains
    draws: Tensor


def _looks(smoothing: Smoothing, enough: float | None) -> tuple[list[int], float, float]:
    """The draws after which the count is looked at, and the alpha of each early look and of the last."""
    total = int(smoothing.draws)
    looks = [n for k in range(total.bit_length()) if (n := FIRST_LOOK * GROWTH**k) < total] + [total]
    if not enough or len(looks) == 1:
        return looks, 0.0, smoothing.alpha
    # A look that may certify must pay for it: half of alpha is shared among the early ones.
    return looks, smoothing.alpha / 2 / (len(looks) - 1), smoothing.alpha / 2


def ceiling(smoothing: Smoothing, enough: float | None = None) -> float:
    """The largest radius that the draws can certify, which takes every vote."""
    looks, _, alpha = _looks(smoothing, enough)
    return smoothing.sigma * float(ndtri(lower_bound(np.array(looks[-1]), looks[-1], alpha)))


def ceiling_sentence(smoothing: Smoothing, enough: float | None = None) -> str:
    return (
        f"{int(smoothing.draws):,} draws set a ceiling: they can certify no radius above "
        f"{ceiling(smoothing, enough):.3g}, however robust the model is."
    )


def certified(voting: Voting, images: Tensor, smoothing: Smoothing, enough: float | None = None) -> Certified:
    """With `enough`, an image stops once that radius is certified or out of reach."""
    total, sigma = int(smoothing.draws), smoothing.sigma
    looks, early, last = _looks(smoothing, enough)
    needed = ndtr((enough or 0) / sigma)

    chosen = voting(images, SELECTION).argmax(1)
    hits, spent, bound = np.zeros(len(images), int), np.zeros(len(images), int), np.zeros(len(images))
    rows, seen = np.arange(len(images)), 0
    with bar("Certifying", total) as advance:
        for look in looks:
            at = torch.from_numpy(rows).to(images.device)
            hits[rows] += voting(images[at], look - seen).gather(1, chosen[at, None])[:, 0].cpu().numpy()
            advance(look - seen)
            spent[rows] = seen = look
            if alpha := last if look == total else early:
                bound[rows] = np.maximum(bound[rows], lower_bound(hits[rows], look, alpha))
            highest = 1 - lower_bound(look - hits[rows], look, FUTILE)
            rows = rows[(highest > needed) & (bound[rows] <= needed)]
            if not len(rows):
                break
    radius = sigma * ndtri(bound.clip(0.5))
    radius = torch.from_numpy(np.nextafter(radius.astype(np.float32), 0))  # rounding must not enlarge it
    return Certified(chosen, radius.to(images.device), torch.from_numpy(spent + SELECTION).to(images.device))
