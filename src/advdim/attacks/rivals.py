"""Which other classes an untargeted search tries after its first round, and when it drops them."""

import torch
from torch import Tensor

from advdim.attacks.goal import split
from advdim.attacks.rowwise import TINY, State

HOPELESS = 1.5  # a rival this far past the limit speaks for the ones behind it too


def start(problem: State, most: int) -> State:
    logits, label = problem["logits"], problem["label"]
    zero = logits.new_zeros(len(logits))
    return {
        "rival": torch.full_like(label, -1),  # in the first round, all classes at once
        "rivals_left": (problem["sign"] > 0) * most,
        "seen": torch.zeros_like(logits, dtype=torch.bool).scatter(1, label[:, None], True),
        "dropped": zero > 0,
        "age": zero,  # of the round, in steps
        "doubt": zero,  # how much the model bent in the first round
        "bias": zero + 1,  # that round's forecast over its real distance
    }


def turn_to_next(state: State, logits: Tensor, ended: Tensor, fooled: Tensor) -> State:
    """Where a round has ended, take the unseen class that has closed most of its clean gap.

    `rivals_left` turns negative if there was none left to take.
    """
    own, others = split(logits, state["label"])
    clean_own, _ = split(state["logits"], state["label"])
    left = (own[:, None] - logits) / (clean_own[:, None] - state["logits"]).clamp_min(TINY)
    seen = state["seen"] | ((ended & fooled)[:, None] & (others >= own[:, None]))
    rival = left.nan_to_num(1e30, 1e30).masked_fill(seen, torch.inf).argmin(1)
    return {
        "rival": rival.where(ended, state["rival"]),
        "seen": seen | torch.zeros_like(seen).scatter(1, rival[:, None], ended[:, None]),
        "rivals_left": state["rivals_left"].minimum((~seen).sum(1)) - ended.long(),
        "age": (state["age"] + 1) * ~ended,
    }


def weigh(state: State, forecast: Tensor, distance: Tensor, ended: Tensor, *, exhaustive: bool) -> State:
    """Drop a rival whose `forecast` distance shows that it cannot beat the best.

    The more the model bent in the first round, the more the rival gets the benefit of the doubt. That
    benefit fades slowly: on robust networks the nearest class is often a slow starter.
    """
    early, steps = state["progress"] < 0.6, state["steps"]
    learning = (state["rival"] < 0) & (steps > 1) & early
    doubt = torch.lerp(state["doubt"], state["bend"].clamp(max=0.3), learning / (steps - 1).clamp_min(1))
    bias = (forecast / distance.clamp_min(TINY)).clamp(0.01, 1).where(learning, state["bias"])
    limit, left = state["distance"] * 0.999, state["rivals_left"]
    if not exhaustive:
        limit = limit * bias * (1 + doubt * torch.where(state["age"] < 2, 2.5, 1.8 - 2 * state["progress"]))
        left = left * ~(ended & (forecast > HOPELESS * limit))
    dropped = (state["rival"] >= 0) & ~(forecast <= limit) & (ended | early)
    return {"doubt": doubt, "bias": bias, "dropped": dropped, "rivals_left": left}
