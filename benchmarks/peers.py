"""Other libraries' attacks, each as a function (model, images, labels, targeted) -> examples.

docs/performance.md says how to install them.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor, nn

# adversarial-library imports visdom, which no longer builds.
sys.modules.setdefault("visdom", SimpleNamespace(Visdom=None))  # type: ignore[arg-type]

from adv_lib import attacks  # noqa: E402

Peer = Callable[..., Tensor]
ORDERS = {"l2": 2, "linf": float("inf"), "l1": 1, "l0": 0}


def ddn(steps: int, *, levels: int | None = None) -> Peer:
    return partial(attacks.ddn, steps=steps, levels=levels)


def fmn(steps: int, norm: str = "l2") -> Peer:
    return partial(attacks.fmn, steps=steps, norm=ORDERS[norm], α_init=10 if norm == "linf" else 1)


def primal_dual(steps: int, norm: str) -> Peer:
    if norm == "l2":
        return partial(attacks.pdgd, num_steps=steps)
    return partial(attacks.pdpgd, num_steps=steps, norm=ORDERS[norm])


def sigma_zero(steps: int) -> Peer:
    return partial(attacks.sigma_zero, num_steps=steps)


def in_norm(steps: int, norm: str) -> dict[str, Peer]:
    """adversarial-library's best for untargeted attacks in a norm."""
    second = {"l2": ("DDN", ddn(steps)), "l0": ("sigma-zero", sigma_zero(steps))}
    return dict([("FMN", fmn(steps, norm)), second.get(norm, ("PDPGD", primal_dual(steps, norm)))])


def alma(steps: int) -> Peer:
    """Its defaults are for 1,000 steps. Less smoothing lets a short run settle."""
    return partial(attacks.alma, num_steps=steps, init_lr_distance=0.1, α=0.5)


def foolbox_ddn(steps: int) -> Peer:
    import foolbox

    def run(model: nn.Module, images: Tensor, labels: Tensor, targeted: bool) -> Tensor:
        goal = (foolbox.TargetedMisclassification if targeted else foolbox.Misclassification)(labels)
        wrapped = foolbox.PyTorchModel(model, (0, 1), device=images.device)
        return foolbox.attacks.DDNAttack(steps=steps).run(wrapped, images, goal)

    return run


def fab(steps: int) -> Peer:
    import torchattacks

    def run(model: nn.Module, images: Tensor, labels: Tensor, targeted: bool) -> Tensor:
        return torchattacks.FAB(model, norm="L2", eps=1e3, steps=steps)(images, labels)

    return run


def art_deepfool(steps: int, classes: int) -> Peer:
    from art.attacks.evasion import DeepFool
    from art.estimators.classification import PyTorchClassifier

    def run(model: nn.Module, images: Tensor, labels: Tensor, targeted: bool) -> Tensor:
        about = {"clip_values": (0, 1), "device_type": "gpu" if images.is_cuda else "cpu"}
        wrapped = PyTorchClassifier(model, nn.CrossEntropyLoss(), images.shape[1:], classes, **about)
        attack = DeepFool(wrapped, steps, nb_grads=min(10, classes), batch_size=len(images), verbose=False)
        return torch.from_numpy(attack.generate(images.cpu().numpy())).to(images)

    return run


def plain_pgd(
    model: nn.Module, images: Tensor, labels: Tensor, targeted: bool, step: float = 0.01, steps: int = 5000
) -> Tensor:
    """The paper's attack as one would first write it. Images that are fooled leave the batch."""
    examples, active = images.clone(), torch.arange(len(images), device=images.device)
    for _ in range(steps):
        x = examples[active].requires_grad_()
        logits = model(x)
        going = (logits.argmax(1) == labels[active]) != targeted
        if not going.any():
            break
        # In float64, or the loss of a confident model has no gradient.
        loss = nn.functional.cross_entropy(logits.double(), labels[active], reduction="sum")
        (gradient,) = torch.autograd.grad(-loss if targeted else loss, x)
        direction = gradient / gradient.flatten(1).norm(dim=1).clamp_min(1e-30).view(-1, 1, 1, 1)
        active = active[going]
        examples[active] = (x.detach() + step * direction).clamp(0, 1)[going]
    return examples


def for_l2(steps: int, classes: int, *, targeted: bool) -> dict[str, Peer]:
    """Those that can attack such a model with such a goal."""
    able = {"DDN": ddn(steps), "FMN": fmn(steps), "ALMA": alma(steps), "Foolbox DDN": foolbox_ddn(steps)}
    able["plain PGD"] = plain_pgd
    if not targeted:
        able["ART DeepFool"] = art_deepfool(steps, classes)
    if not targeted and classes <= 10:  # each of their steps takes a gradient for every class
        able |= {"SuperDeepFool": partial(attacks.sdf, steps=steps), "torchattacks FAB": fab(steps)}
    return able
