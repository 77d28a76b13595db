"""The one training loop: seeded step by step, so that it resumes exactly where it was stopped."""

import copy
import io
import math
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advdim import devices, storage
from advdim.progress import bar

SAVE_EVERY = 20.0  # seconds
WARM_UP = 0.3  # of the steps
SETTLED = 0.75  # of the steps. An earlier epoch that scores best has only been lucky on few photos


@dataclass(frozen=True)
class Schedule:
    examples: int
    batch: int
    epochs: int
    seed: int

    @property
    def per_epoch(self) -> int:
        return max(1, self.examples // self.batch)

    def rows(self, step: int) -> np.ndarray:
        epoch, place = divmod(step, self.per_epoch)
        order = np.random.default_rng([self.seed, epoch]).permutation(self.examples)
        return order[place * self.batch : (place + 1) * self.batch]


def optimize(
    model: nn.Module,
    groups: list[dict[str, Any]],
    schedule: Schedule,
    loss: Callable[[np.ndarray], Tensor],
    score: Callable[[], tuple[float, ...]],
    progress_file: Path,
) -> dict[str, Any]:
    """AdamW under a cosine schedule. `model` ends as it was after the epoch with the best `score`."""
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(groups, weight_decay=0.01, fused=True)
    peaks = [group["lr"] for group in groups]
    total = schedule.per_epoch * schedule.epochs
    saved: dict[str, Any] = {"step": 0, "best": None, "score": (), "epoch": 0}
    if zipfile.is_zipfile(progress_file):  # one that was cut short is not, and training starts over
        saved = torch.load(progress_file, map_location=device, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    last_save = time.monotonic()
    with bar("Training", total - saved["step"]) as advance, devices.repeatable():
        for step in range(saved["step"], total):
            done = (step + 0.5) / total
            share = (
                done / WARM_UP
                if done < WARM_UP
                else (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2
            )
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * share
            with devices.seeded(schedule.seed * 1_000_003 + step, device), torch.enable_grad():
                optimizer.zero_grad()
                loss(schedule.rows(step)).backward()
                nn.utils.clip_grad_norm_([p for group in groups for p in group["params"]], 1.0)
                optimizer.step()
                if (step + 1) % schedule.per_epoch == 0 and (done > SETTLED or step + 1 == total):
                    model.eval()
                    if (result := score()) > tuple(saved["score"]):
                        epoch = (step + 1) // schedule.per_epoch
                        saved |= {"score": result, "epoch": epoch, "best": copy.deepcopy(model.state_dict())}
            advance(1)
            if time.monotonic() - last_save > SAVE_EVERY:
                saved |= {"step": step + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
                content = io.BytesIO()  # so that a full disk is an OSError, as everywhere else
                torch.save(saved, content)
                storage.write_bytes(progress_file, content.getbuffer())
                last_save = time.monotonic()
    model.load_state_dict(saved["best"])
    model.eval()
    return {"epochs": schedule.epochs, "best_epoch": saved["epoch"], "validation_score": saved["score"][0]}
