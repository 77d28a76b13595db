"""Small networks trained on scikit-learn's digits, and an attack that shares no code with advdim."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

ORDERS = {"l2": 2, "linf": torch.inf, "l1": 1, "l0": 0}


@cache
def digits():
    data = load_digits()
    return (torch.tensor(data.images[:, None] / 16 * 255).round() / 255).float(), torch.tensor(data.target)


@cache
def network(blind=0.0):
    """With `blind`, it ignores changes of about that size to a pixel, as L-infinity training teaches."""
    images, labels = digits()
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(0)
        convolutions = [nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()]
        model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 10))
        model = nn.Sequential(nn.Hardtanh(blind, 1 - blind), model) if blind else model
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for rows in torch.randint(100, len(images), (200, 64)):
            optimizer.zero_grad()
            functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return model.eval().requires_grad_(False)


def _projected(delta, radius, norm):
    if norm == "l2":
        return delta * (radius / delta.norm(dim=1, keepdim=True).clamp_min(1e-12)).clamp(max=1)
    if norm == "linf":
        return delta.clamp(-radius, radius)
    ranked = delta.abs().sort(descending=True).values
    if norm == "l0":
        return delta * (delta.abs() >= ranked.gather(1, radius.ceil().long().clamp(1, delta.shape[1]) - 1))
    excess = (ranked.cumsum(1) - radius) / torch.arange(1, delta.shape[1] + 1)
    return delta.sign() * (delta.abs() - excess.amax(1, keepdim=True).clamp_min(0)).clamp_min(0)


def long_attack(model, images, target, norm, steps=400):
    """Projected gradient descent on a ball that shrinks after a success and grows after a failure.

    Without a `target` it runs toward every other class, and keeps the least distance.
    """
    own = model(images).argmax(1)
    goals = target[:, None] if target is not None else (own[:, None] + torch.arange(1, 10)) % 10
    x, goal = images.repeat_interleave(goals.shape[1], 0).flatten(1), goals.reshape(-1, 1)
    delta, best = torch.zeros_like(x), torch.full((len(x),), torch.inf)
    radius = torch.full((len(x), 1), {"l2": 1.0, "linf": 0.2, "l1": 4.0, "l0": 8.0}[norm])
    for step in range(steps):
        logits = model((x + delta.requires_grad_()).view(-1, *images.shape[1:]))
        rest = logits.scatter(1, goal, -torch.inf).amax(1, keepdim=True)
        if target is None:
            rest = logits.gather(1, own.repeat_interleave(9)[:, None])
        margin = rest - logits.gather(1, goal)
        (gradient,), delta, fooled = torch.autograd.grad(margin.sum(), delta), delta.detach(), margin < 0
        best = best.minimum(delta.norm(ORDERS[norm], dim=1).where(fooled[:, 0], torch.inf))
        left = (1 - step / steps) ** 2
        radius = radius * torch.where(fooled, 1 - 0.05 * left - 0.001, 1 + 0.05 * left + 0.001)
        rate = {"l0": 2 * left + 0.3}.get(norm, left + 0.01)
        moved = delta - rate * functional.normalize(gradient)
        delta = _projected((x + moved).clamp(0, 1) - x, radius, norm)
    return best.view(len(images), -1).amin(1)


def ratio(found, reference):
    """Of the geometric means, over the images that the reference fooled."""
    return float((found / reference)[reference.isfinite()].log().mean().exp())
