"""Another library's attack, given as a function, under our verification."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from advdim.attacks.algorithms.base import Attack
from advdim.attacks.judging.results import Results
from advdim.attacks.rowwise import NORMS
from advdim.errors import InputError
from advdim.models.contract import Logits, scores_of

LENGTHENING = 1.03  # other attacks stop on the boundary itself, short of our margin. A real miss stays one


class _AsModule(torch.nn.Module):
    """A module that returns logits, as other libraries expect."""

    def __init__(self, logits: Logits, device: torch.device) -> None:
        super().__init__()
        self.logits = logits
        self.anchor = torch.nn.Parameter(torch.empty(0, device=device))  # they read the device from it
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(images)


@dataclass(frozen=True)
class Outside(Attack):
    function: Callable[..., Tensor]
    norms: ClassVar = NORMS
    clips: ClassVar = False
    takes_multi_hot: ClassVar = False

    def run(self, results: Results, rows: Tensor) -> None:
        model = _AsModule(results.ready.diagnosis.surrogate or results.ready.reference, rows.device)
        for targeted in (False, True):
            chosen = rows[results.problem.targeted[rows] == targeted]
            for batch in chosen.split(results.engine.slots) if len(chosen) else ():
                x, label = results.problem.x[batch], results.problem.label[batch]
                with torch.enable_grad():
                    output = self.function(
                        model, x.clone(), label, **({"targeted": True} if targeted else {})
                    )
                examples = scores_of(output).detach().to(x)
                if examples.shape != x.shape:
                    raise InputError(
                        f"Expected the attack to return {tuple(x.shape)}, got {tuple(examples.shape)}."
                    )
                results.offer(batch, examples.nan_to_num() - x, most=LENGTHENING)
