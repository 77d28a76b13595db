"""A pool of Ray workers. They read and write the run folder themselves, and send back only notes."""

import heapq
import logging
import os
import pickle
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import torch

from advdim import storage
from advdim.errors import InputError, first_line, import_extra
from advdim.jobs.execution import GpuLost, InProcess, Outcome, Pool, attempt
from advdim.jobs.job import Job
from advdim.settings.common import Scalable

LOCAL = "local"
MOST_CPUS = 4  # that a job gains from
RETRIES = 3  # of a job whose worker, or its GPU, was lost
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps a cluster on loopback
    # Ray asks cloud metadata addresses even with reporting off. Through no valid proxy, nothing is sent.
    "http_proxy": "off://off",
    "no_proxy": "127.0.0.1,localhost",
}
ASKED_AHEAD = 64  # workers that wait for room at once


@contextmanager
def pool_for(settings: Scalable, device: torch.device, work: Path, paths: Sequence[Path]) -> Iterator[Pool]:
    """`paths` are what the workers must be able to read, besides `work`."""
    if settings.ray is None:
        yield InProcess()
        return
    if device.index:
        raise InputError("Ray hands out the GPUs itself. Choose among them with CUDA_VISIBLE_DEVICES.")
    with _environment(PRIVATE):  # Ray reads its switch on import. It has no effect on joining a cluster
        ray = import_extra("ray", "ray")
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _connect(ray, settings.ray)
        pool = RayPool(ray, device)
        stack.callback(pool.cancel)
        if settings.device == "auto" and device.type == "cpu" and "GPU" in ray.cluster_resources():
            raise InputError(
                "The cluster has GPUs and this machine has none. Start on a GPU node, or pass --device cpu."
            )
        pool.check_storage(work, paths)
        yield pool


def _connect(ray: Any, address: str) -> None:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address != LOCAL:
        try:
            ray.init(address, **quiet)
        except ray.exceptions.AuthenticationError as error:
            raise InputError(
                f"Cannot authenticate to the Ray cluster at {address}. Put its token in RAY_AUTH_TOKEN or "
                "~/.ray/auth_token, or set RAY_AUTH_MODE=disabled if the cluster was started so."
            ) from error
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(f"Cannot reach a Ray cluster at {address}: {first_line(error)}") from error
        return
    if not ip_address(ray.util.get_node_ip_address()).is_loopback:
        raise InputError(
            "Ray was imported before advdim could keep it on loopback, so a cluster would listen on the "
            "network. Leave out that import, or call ray.init yourself."
        )
    with _environment(PRIVATE):
        ray.init(LOCAL, include_dashboard=False, **quiet)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        _restore(before)


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def demand(nodes: Sequence[dict[str, float]], device: torch.device) -> dict[str, int]:
    """What a worker asks of Ray, cut to our own threads and to what each node has for one of its GPUs."""
    gpus = int(device.type == "cuda")
    shares = [
        node["CPU"] / (node["GPU"] if gpus else 1)
        for node in nodes
        if "CPU" in node and node.get("GPU", 0) >= gpus
    ]
    if not shares:
        raise InputError(f"The Ray cluster has no node with a {'GPU. Pass --device cpu' if gpus else 'CPU'}.")
    return {"num_gpus": gpus, "num_cpus": max(1, min(MOST_CPUS, torch.get_num_threads(), int(min(shares))))}


class RayPool:
    """Workers live as long as the pool, one for each GPU, and keep their latest network."""

    def __init__(self, ray: Any, device: torch.device) -> None:
        self.ray, self.device = ray, device
        self.idle: list[Any] = []
        self.awaited: dict[
            Any, tuple[Any, int | None]
        ] = {}  # each answer's worker, and its job unless it is starting
        self.nodes = {
            node["NodeID"]: node for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]
        }
        self.proxies = {name: os.environ.get(name) for name in ("http_proxy", "no_proxy")}

    def check_storage(self, work: Path, paths: Sequence[Path]) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

        token = work / f"{storage.PARTIAL}{uuid.uuid4().hex}"
        storage.write_text(token, "")
        look = self.ray.remote(_first_unseen)
        try:
            answers = [
                look.options(num_cpus=0, scheduling_strategy=OnNode(name, soft=False)).remote(
                    Path.cwd(), [token, *paths]
                )
                for name in self.nodes
            ]
            for node, answer in zip(self.nodes.values(), answers, strict=True):
                host = node["NodeManagerHostname"]
                try:
                    unseen = self.ray.get(answer)
                except self.ray.exceptions.RayError as error:
                    cause = str(error).strip().splitlines()[-1]
                    raise InputError(f"The node {host} cannot run advdim: {cause}") from error
                if unseen:
                    where = work.parent if unseen == token else unseen
                    raise InputError(
                        f"The node {host} cannot see {where}. All nodes must share it, at that path."
                    )
        finally:
            token.unlink()

    def load(self, jobs: Sequence[Job]) -> None:
        try:
            plan = self.ray.cloudpickle.dumps(jobs)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise InputError(
                f"The model cannot be sent to Ray ({first_line(error)}). Name it as file.py:factory."
            ) from error
        self.jobs, self.plan, self.name = jobs, self.ray.put(plan), uuid.uuid4().hex
        self.ready, self.losses = list[int](), Counter[int]()

    def start(self, place: int) -> None:
        heapq.heappush(self.ready, place)

    def finish(self) -> tuple[int, Outcome]:
        while True:
            self._hand_out()
            (answer,), _ = self.ray.wait(list(self.awaited))
            worker, place = self.awaited.pop(answer)
            try:
                outcome = self.ray.get(answer)
                lost = isinstance(outcome, GpuLost)  # the worker lives, but would fail every later job
            except self.ray.exceptions.RayError as error:
                outcome, lost = error, True
            if not lost:
                self.idle.append(worker)
                if place is not None:
                    return place, outcome
                continue
            self.ray.kill(worker)
            if place is None and self.ready:  # a worker that cannot start counts against the next job
                place = heapq.heappop(self.ready)
            if place is not None:
                self.losses[place] += 1
                if self.losses[place] > RETRIES:
                    return place, outcome
                self.start(place)

    def _hand_out(self) -> None:
        """The worker that finished last gets the earliest job, which is likely of the same network."""
        while self.ready and self.idle:
            worker, place = self.idle.pop(), heapq.heappop(self.ready)
            self.awaited[worker.work.remote(self.name, self.plan, place)] = worker, place
        needs = demand([node["Resources"] for node in self.nodes.values()], self.device)
        starting = sum(place is None for _, place in self.awaited.values())
        for _ in range(min(len(self.ready), ASKED_AHEAD) - starting):
            worker = self.ray.remote(**needs)(_Worker).remote()
            self.awaited[worker.settle.remote(needs["num_cpus"], Path.cwd(), self.proxies)] = worker, None

    def cancel(self) -> None:
        for worker in (*self.idle, *(worker for worker, _ in self.awaited.values())):
            self.ray.kill(worker)


def _enter(folder: Path) -> None:
    with suppress(FileNotFoundError):  # only relative paths need it, and those are checked
        os.chdir(folder)


def _first_unseen(folder: Path, paths: Sequence[Path]) -> Path | None:
    _enter(folder)
    return next((path for path in paths if not path.exists()), None)


class _Worker:
    name = ""  # of the plan that it holds

    def settle(self, threads: int, folder: Path, proxies: dict[str, str | None]) -> None:
        _enter(folder)
        torch.set_num_threads(threads)
        if os.environ.get("http_proxy") == PRIVATE["http_proxy"]:
            _restore(proxies)

    def work(self, name: str, plan: bytes, place: int) -> Outcome:
        if name != self.name:
            self.name, self.jobs = name, pickle.loads(plan)
        outcome = attempt(self.jobs[place])
        if isinstance(outcome, Exception) and not isinstance(outcome, InputError | OSError | GpuLost):
            # The driver may be unable to import a model's own kind of error.
            return RuntimeError(f"{type(outcome).__name__}: {first_line(outcome)}")
        return outcome
