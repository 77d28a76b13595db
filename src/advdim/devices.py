"""Choosing a device, and borrowing PyTorch's global state without leaving a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from advdim import memory
from advdim.errors import InputError, first_line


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


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory.available()


def total_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return named or "out of memory" in text or "allocate memory" in text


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
    """Forbid TF32 and bfloat16 inside float32 kernels. GPUs convolve in TF32 by default."""
    backends: Any = torch.backends
    kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    kernels += [backends.mkldnn.matmul, backends.mkldnn.conv]
    before = [(kernel, kernel.fp32_precision) for kernel in kernels]
    # cuDNN also has an older switch. Reading it, as `cudnn.flags` does, fails unless the two agree.
    switched = backends.cudnn.conv.fp32_precision == backends.cudnn.rnn.fp32_precision == "tf32"
    try:
        if switched:
            backends.cudnn.allow_tf32 = False
        for kernel in kernels:
            if kernel.fp32_precision in ("tf32", "bf16"):
                kernel.fp32_precision = "ieee"
        yield
    finally:
        if switched:
            backends.cudnn.allow_tf32 = True
        for kernel, precision in before:
            if kernel.fp32_precision != precision:
                kernel.fp32_precision = precision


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
