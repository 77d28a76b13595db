"""Other attacks at a fixed budget. Each returns an example, or the clean image, for each of `images`."""

import torch
from pyautoattack import AutoAttack
from pyautoattack.autopgd_base import APGDAttack_targeted
from torch import Tensor, nn

MOST_TARGETS = 9  # AutoAttack's own number
MM3_STEPS, MM3_TARGETS = 20, 3
PGD_STEPS, PGD_DRAWS, PGD_STEP = 30, 8, 0.25  # the last in radii


def autoattack(
    model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float, classes: int, batch: int
) -> Tensor:
    peer = AutoAttack(model, norm=norm.title(), eps=eps, seed=0, device=images.device)
    peer.apgd_targeted.n_target_classes = peer.fab.n_target_classes = min(MOST_TARGETS, classes - 1)
    return peer.run_standard_evaluation(images, labels, batch_size=batch)[0]


class MinimumMargin(APGDAttack_targeted):
    def dlr_loss_targeted(self, logits: Tensor, labels: Tensor) -> Tensor:
        rows = torch.arange(len(logits))
        return logits[rows, self.y_target] - logits[rows, labels]


def mm3(
    model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float, classes: int, batch: int
) -> Tensor:
    """Gao et al. (2022): a short APGD on the margin toward each of the three next classes."""
    targets = min(MM3_TARGETS, classes - 1)
    peer = MinimumMargin(
        model, MM3_STEPS, norm.title(), eps=eps, n_target_classes=targets, device=images.device
    )
    return torch.cat(
        [peer.perturb(x, y) for x, y in zip(images.split(batch), labels.split(batch), strict=True)]
    )


def pgd_on_draws(
    model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float, classes: int, batch: int
) -> Tensor:
    """The usual attack on a random model, in L-infinity: each gradient is the sum over several draws."""

    def attack(clean: Tensor, truth: Tensor) -> Tensor:
        x = clean.clone()
        for _ in range(PGD_STEPS):
            x.requires_grad_()
            losses = (nn.functional.cross_entropy(model(x), truth) for _ in range(PGD_DRAWS))
            gradient = sum(torch.autograd.grad(loss, x)[0] for loss in losses)
            x = (x.detach() + PGD_STEP * eps * gradient.sign()).clamp(clean - eps, clean + eps).clamp(0, 1)
        return x

    return torch.cat(list(map(attack, images.split(batch), labels.split(batch))))
