"""Choosing a device, and borrowing PyTorch's global state without leaving a trace."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from advdim import memory
from advdim.errors import InputError, first_line

REDUCED = ("tf32", "bf16")
NO_MEMORY = ("out of memory", "allocate memory", "alloc_failed")  # as CUDA, the host and cuBLAS say it
BFLOAT16_FROM = (8, 0)  # Ampere's compute capability. An older card only emulates it, and cuDNN does not


def resolve(name: str | torch.device | None) -> torch.device:
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Device {str(name)!r} cannot be used: {first_line(error)}") from error


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    return device.type


def has_bfloat16(device: torch.device) -> bool:
    """Whether this is a GPU with kernels for it."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= BFLOAT16_FROM


def free_memory(device: torch.device) -> int:
    """Bytes. What PyTorch holds in its own cache counts as free."""
    if device.type != "cuda":
        return memory.available()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return named or any(words in text for words in NO_MEMORY)


def gpu_is_lost() -> bool:
    """After a fatal error, such as an illegal address, every CUDA call fails until the process ends."""
    # Only those in use are asked, since asking any other would take memory on it.
    used = [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
    try:
        for index in used:
            torch.cuda.synchronize(index)
    except RuntimeError:
        return True
    return False


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators that work on `device` draws from, and restore them afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index or 0].manual_seed(seed)
        yield


@contextmanager
def true_float32() -> Iterator[None]:
    """Forbid TF32 and bfloat16 inside float32 kernels. GPUs convolve in TF32 by default.

    A setting reads as its parent's unless it has a value of its own, and writing that back would pin it.
    So parents come first: a setting that is still reduced after them does have its own.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with ExitStack() as stack:
        stack.enter_context(_without_tf32_switch())
        stack.enter_context(backends.flags(fp32_precision="ieee"))
        if mkldnn.fp32_precision in REDUCED:  # assigning to this one would change its parent
            stack.enter_context(mkldnn.flags(mkldnn.enabled, mkldnn.deterministic, None, "ieee"))
        for setting in (cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.matmul):
            if setting.fp32_precision in REDUCED:
                stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield


def _without_tf32_switch() -> AbstractContextManager[None]:
    """A model may call `cudnn.flags`, which fails unless `allow_tf32` agrees with `fp32_precision`."""
    cudnn: Any = torch.backends.cudnn
    try:
        allowed = cudnn.allow_tf32
    except RuntimeError:  # the caller's own settings disagree already
        return nullcontext()
    if not allowed:
        return nullcontext()
    return cudnn.flags(
        enabled=cudnn.enabled,
        benchmark=cudnn.benchmark,
        benchmark_limit=cudnn.benchmark_limit,
        deterministic=cudnn.deterministic,
        allow_tf32=False,
        fp32_precision="ieee",
    )


@contextmanager
def repeatable() -> Iterator[None]:
    """cuDNN's deterministic kernels, so that training twice gives the same network."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
