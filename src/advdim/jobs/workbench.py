"""The network that a job works on, and the bench that keeps it ready from one job to the next."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from advdim import storage
from advdim.attacks.attacker import Attacker
from advdim.attacks.inputs import as_float
from advdim.data.collection import Photo
from advdim.data.decoding import Read
from advdim.data.saving import lossless_suffixes
from advdim.jobs.job import Job, Work
from advdim.models.contract import Model


def seed_title(seed: int | None) -> str:
    return "" if seed is None else f", seed {seed}"


@dataclass(frozen=True)
class Subject:
    """A network at one resolution, and the way to its images."""

    model: str
    regime: str
    resolution: int
    key: str  # of the network and of how its images are made
    load: Callable[[], Model]
    read: Callable[[Sequence[Photo]], Read]
    probe: Photo  # the same for every shard, so that the order of jobs cannot change a result
    outputs: dict[str, int]  # of each label
    device: torch.device
    shape: tuple[int, ...]  # of an image: (C, H, W)
    levels: int  # of the images' own grid
    needs: tuple[Job, ...] = ()
    seed: int | None = None  # of its training, in a study, unless that is the study's first

    @property
    def title(self) -> str:
        return f"{self.model}, {self.regime}, {self.resolution} px{seed_title(self.seed)}"

    @property
    def columns(self) -> dict[str, Any]:
        """What names it in the rows."""
        return {"model": self.model, "regime": self.regime, "resolution": self.resolution}

    def job(self, name: str, folder: Path, work: Work, cost: float, *needs: Job | None) -> Job:
        needed = (*self.needs, *filter(None, needs))
        return Job(name, folder, work, needed, cost, (self.model, self.resolution))

    def example_name(self, file: str, target: int | None) -> str:
        """One flat, safe name. The digest keeps a/b.jpg and a_b.png apart."""
        network = re.sub(r"[^\w-]+", "_", f"{self.model}-{self.regime}")[-40:]
        photo = re.sub(r"[^\w-]+", "_", Path(file).stem)[:40]
        goal = "" if target is None else f"-to{target}"
        seed = "" if self.seed is None else f"-seed{self.seed}"
        digest = storage.key_of(file, self.model)[:8]
        suffix = lossless_suffixes(self.shape[0], self.levels)[0]
        return f"{network}-{self.resolution}px{seed}-{photo}-{digest}{goal}{suffix}"

    def labels(self, photos: Sequence[Photo]) -> np.ndarray | None:
        return (
            np.array([self.outputs[p.label or ""] for p in photos], dtype=np.int64) if self.outputs else None
        )


class Workbench:
    """Holds the one network that is ready for attack, since consecutive shards share it."""

    def __init__(self) -> None:
        self._ready: tuple[tuple[str, int], Attacker] | None = None
        self._ahead: tuple[object, Future[Read]] | None = None

    def read(self, subject: Subject, photos: Sequence[Photo], following: Sequence[Photo]) -> Read:
        """The `following` photos are read meanwhile, so that the device does not wait for them."""
        ahead, self._ahead = self._ahead, None
        result = ahead[1].result() if ahead and ahead[0] == (subject.key, photos) else subject.read(photos)
        if following:
            reader = ThreadPoolExecutor(1)
            self._ahead = (subject.key, following), reader.submit(subject.read, following)
            reader.shutdown(wait=False)
        return result

    def attacker(self, subject: Subject, attacks: int) -> Attacker:
        if self._ready is None or self._ready[0] != (subject.key, attacks):
            self._ready = None
            probe = as_float(torch.from_numpy(subject.read([subject.probe]).pixels), subject.device)
            self._ready = (subject.key, attacks), Attacker(subject.load(), probe, attacks=attacks)
        return self._ready[1]
