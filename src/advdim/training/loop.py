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
from advdim.progress import bar, log_line

SAVE_EVERY = 20.0  # seconds
WARM_UP = 0.3  # of the steps
SETTLED = 0.75  # of the steps. An earlier epoch that scores best has only been lucky on few photos
WEIGHT_DECAY, LARGEST_GRADIENT = 0.01, 1.0  # AdamW's default; the usual clip on the norm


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


@dataclass(frozen=True)
class Stage:
    done: float  # the share of all steps
    setbacks: int  # epochs that were taken back so far


def rate_share(done: float) -> float:
    if done < WARM_UP:
        return done / WARM_UP
    return (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2


def optimize(
    model: nn.Module,
    groups: list[dict[str, Any]],
    schedule: Schedule,
    loss: Callable[[np.ndarray, Stage], Tensor],
    score: Callable[[], tuple[float, ...]] | None,
    progress_file: Path | None,
    sound: Callable[[Stage], bool] | None = None,
) -> dict[str, Any]:
    """AdamW under a cosine schedule. With a `score`, `model` ends as it was after its best epoch.

    An epoch after which the model is not `sound` is taken back, and run again with one more setback.
    """
    parameters = [p for group in groups for p in group["params"]]
    device, peaks = parameters[0].device, [group["lr"] for group in groups]
    optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
    total = schedule.per_epoch * schedule.epochs

    losses = torch.zeros(schedule.epochs, device=device)  # the mean of each epoch

    def state(step: int) -> dict[str, Any]:
        weights = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        return {"step": step, "losses": losses} | weights

    def restore(earlier: dict[str, Any]) -> int:
        model.load_state_dict(earlier["model"])
        optimizer.load_state_dict(copy.deepcopy(earlier["optimizer"]))  # it would go on in those tensors
        losses.copy_(earlier.get("losses", losses))
        return earlier["step"]

    step = 0
    kept: dict[str, Any] = {"best": None, "score": (), "epoch": 0, "setbacks": []}
    if progress_file and zipfile.is_zipfile(progress_file):  # one that was cut short is not, and starts over
        kept |= torch.load(progress_file, map_location=device, weights_only=True)
        step = restore(kept)

    last_save = time.monotonic()
    with bar("Training", total - step) as advance, devices.repeatable():
        while step < total:
            if sound and step % schedule.per_epoch == 0:
                kept["sound"] = copy.deepcopy(state(step))
            stage = Stage((step + 0.5) / total, len(kept["setbacks"]))
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * rate_share(stage.done)
            with devices.seeded(schedule.seed * 1_000_003 + step, device), torch.enable_grad():
                optimizer.zero_grad()
                of_batch = loss(schedule.rows(step), stage)
                of_batch.backward(inputs=parameters)
                losses[step // schedule.per_epoch] += of_batch.detach() / schedule.per_epoch
                nn.utils.clip_grad_norm_(parameters, LARGEST_GRADIENT)
                optimizer.step()
                step += 1
                advance(1)
                epoch, place = divmod(step, schedule.per_epoch)
                if place == 0:
                    if not math.isfinite(mean := float(losses[epoch - 1])):
                        raise ArithmeticError("Training diverged. Lower learning_rate.")
                    log_line(f"Trained epoch {epoch} of {schedule.epochs}, with a loss of {mean:.3g}")
                    model.eval()
                    settled = stage.done > SETTLED or step == total
                    if sound and not sound(stage):
                        kept["setbacks"].append(epoch)
                        step = restore(kept["sound"])
                        advance(-schedule.per_epoch)
                    elif score and settled and (found := score()) > kept["score"]:
                        kept |= {"score": found, "epoch": epoch, "best": copy.deepcopy(model.state_dict())}
            if progress_file and time.monotonic() - last_save > SAVE_EVERY:
                content = io.BytesIO()  # so that a full disk is an OSError, as everywhere else
                torch.save(kept | state(step), content)
                storage.write_bytes(progress_file, content.getbuffer())
                last_save = time.monotonic()
    notes: dict[str, Any] = {"epochs": schedule.epochs, "losses": losses.tolist()}
    if score:
        model.load_state_dict(kept["best"])
        notes |= {"best_epoch": kept["epoch"], "validation_score": kept["score"][0]}
    model.eval().zero_grad()
    return notes | ({"repeated_epochs": kept["setbacks"]} if sound else {})
