"""Another library's attack, given as a function, under our verification."""

from collections.abc import Callable

import torch
from torch import Tensor

from advdim.attacks.ledger import Ledger
from advdim.errors import InputError
from advdim.models.contract import Logits, scores_of


class _AsModule(torch.nn.Module):
    """A module that returns logits, as other libraries expect."""

    def __init__(self, logits: Logits, device: torch.device) -> None:
        super().__init__()
        self.logits = logits
        self.anchor = torch.nn.Parameter(torch.empty(0, device=device))  # they read the device from it
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(images)


def run(ledger: Ledger, rows: Tensor, attack: Callable[..., Tensor], logits: Logits) -> None:
    model = _AsModule(logits, rows.device)
    for targeted in (False, True):
        chosen = rows[(ledger.problem["sign"][rows] < 0) == targeted]
        for batch in chosen.split(ledger.judge.engine.slots) if len(chosen) else ():
            x, label = ledger.problem["x"][batch], ledger.problem["label"][batch]
            with torch.enable_grad():
                output = attack(model, x.clone(), label, **({"targeted": True} if targeted else {}))
            examples = scores_of(output).detach().to(x)
            if examples.shape != x.shape:
                raise InputError(
                    f"Expected the attack to return {tuple(x.shape)}, got {tuple(examples.shape)}."
                )
            delta = examples.nan_to_num() - x
            # Other attacks stop on the boundary itself, short of our margin. A real miss stays a miss.
            near = ledger.judge.fooled(ledger.constraints.point(x, delta * 1.03), ledger.part(batch))
            ledger.offer_or_lengthen(batch, delta, near)
            ledger.offer(batch, delta, ~near)
