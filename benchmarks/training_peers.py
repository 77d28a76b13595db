"""The strong recipes of adversarial training, written plainly, with advdim's optimizer and shifts."""

import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div, normalize
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from advdim.training.examples import mirrored, shifted
from advdim.training.hardening import RAMP

BATCH, STEPS = 32, 10
BETA = 6.0  # TRADES' usual weight on its second term
AVERAGED = 0.1  # of all steps: the span of the weights' moving average

# The loss of a model on a batch, given the share of all steps that is done.
type Loss = Callable[[nn.Module, Tensor, Tensor, float], Tensor]


class Ball(NamedTuple):
    norm: str
    eps: float

    def grown(self, done: float) -> "Ball":
        return self._replace(eps=self.eps * min(1, done / RAMP))


def pgd(loss: Callable[[Tensor], Tensor], x: Tensor, ball: Ball) -> Tensor:
    """From a random start, with Madry's step of 2.5 eps over the number of steps."""
    (norm, eps), unit = ball, partial(normalize, dim=(1, 2, 3), eps=1e-30)
    change = eps * (2 * torch.rand_like(x) - 1)
    if norm == "l2":
        change = eps * unit(change) * torch.rand_like(x[:, :1, :1, :1])
    for _ in range(STEPS):
        point = (x + change).clamp(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(loss(point), point)
        direction = unit(gradient) if norm == "l2" else gradient.sign()
        change = point.detach() - x + 2.5 * eps / STEPS * direction
        change = change.renorm(2, 0, eps) if norm == "l2" else change.clamp(-eps, eps)
    return (x + change).clamp(0, 1)


def standard(model: nn.Module, x: Tensor, y: Tensor, done: float) -> Tensor:
    return cross_entropy(model.train()(x), y)


def madry(ball: Ball, model: nn.Module, x: Tensor, y: Tensor, done: float) -> Tensor:
    model.eval()
    return standard(model, pgd(lambda point: cross_entropy(model(point), y), x, ball.grown(done)), y, done)


def trades(ball: Ball, model: nn.Module, x: Tensor, y: Tensor, done: float) -> Tensor:
    def divergence(point: Tensor, clean: Tensor) -> Tensor:
        return kl_div(
            model(point).log_softmax(1), clean.log_softmax(1), reduction="batchmean", log_target=True
        )

    with torch.no_grad():
        fixed = model.eval()(x)
    attacked = pgd(partial(divergence, clean=fixed), x, ball.grown(done))
    clean = model.train()(x)
    return cross_entropy(clean, y) + BETA * divergence(attacked, clean)


def on_noise(sigma: float, model: nn.Module, x: Tensor, y: Tensor, done: float) -> Tensor:
    """Cohen et al.'s training for randomized smoothing."""
    return standard(model, x + sigma * torch.randn_like(x), y, done)


def trained(
    model: nn.Module, images: Tensor, labels: Tensor, loss: Loss, epochs: int, rate: float, *, mirror: bool
) -> nn.Module:
    """The moving average of a copy's weights."""
    model = copy.deepcopy(model).to(memory_format=torch.channels_last)
    optimizer, batches = torch.optim.AdamW(model.parameters(), fused=True), len(images) // BATCH
    steps = epochs * batches
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps)
    decay = get_ema_multi_avg_fn(1 - 1 / (AVERAGED * steps))
    average = AveragedModel(model, multi_avg_fn=decay, use_buffers=True)
    for _ in range(epochs):
        for rows in torch.randperm(len(images))[: batches * BATCH].split(BATCH):
            x = shifted(mirrored(images[rows]) if mirror else images[rows])
            x = x.contiguous(memory_format=torch.channels_last)
            optimizer.zero_grad()
            loss(model, x, labels[rows], (schedule.last_epoch + 1) / steps).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            average.update_parameters(model)
    return average.module.eval()
