"""How much work a device takes at once. It follows from sizes and free memory, and never from timings."""

import torch
from torch import Tensor

from advdim import devices

BUFFERS = 16  # image-sized tensors that a slot needs besides the model's activations
CPU_BYTES, CPU_SLOTS = 320 * 2**20, (4, 256)  # a larger batch only loses the caches
CPU_LEAST_BYTES = 2**32  # the fewest slots above must still fit into this
GPU_BYTES, GPU_SHARE = 16 * 2**30, 0.15  # a step this large hides its launches; the most of what is free
GPU_SLOTS = (16, 2048)  # under 16, a step is no faster
REFILLS, SMALL_JOB = 4, 128  # a job fills its slots this often, so that few idle; a smaller one runs at once
CPU_CHUNK, GPU_CHUNK = 2**27, 2**31  # bytes of images
CHUNK_SHARE = 1 / 32  # of the free memory: a challenge holds up to 25 tensors of this size


def batch_sizes(device: torch.device, slots: int) -> tuple[int, ...]:
    """Descending from `slots`. A new size costs a CPU one step, so it has two for each doubling. On a GPU
    each makes cuDNN plan its kernels again, so there are three.
    """
    if device.type == "cpu":
        steps = {part << shift for shift in range(slots.bit_length()) for part in (1, 3)}
    else:
        steps = {2 ** ((slots * GPU_SLOTS[0]).bit_length() // 2), GPU_SLOTS[0]}
    return (slots, *sorted((size for size in steps if size < slots), reverse=True))


def slots_for(device: torch.device, activations: int, image: Tensor, attacks: int) -> int:
    """The largest batch."""
    need = activations + BUFFERS * image.nbytes
    if device.type != "cuda":
        return min(CPU_SLOTS[1], max(CPU_BYTES // need, min(CPU_SLOTS[0], CPU_LEAST_BYTES // need), 1))
    fits = int(GPU_SHARE * devices.free_memory(device)) // need
    wanted = min(GPU_SLOTS[1], GPU_BYTES // need, max(attacks // REFILLS, min(2 * attacks - 1, SMALL_JOB)))
    return _power_of_two(min(fits, max(GPU_SLOTS[0], wanted)))


def largest_chunk(dimension: int, device: torch.device) -> int:
    """Attacks on images of so many values. Shards follow this, so that a run resumes on a fuller card too."""
    return max(1, (GPU_CHUNK if device.type == "cuda" else CPU_CHUNK) // (4 * dimension))


def chunk_size(dimension: int, device: torch.device) -> int:
    """Attacks held on the device at once, so that working memory does not grow with their number."""
    if device.type != "cuda":
        return largest_chunk(dimension, device)
    room = _power_of_two(int(CHUNK_SHARE * devices.free_memory(device)))
    return max(1, min(largest_chunk(dimension, device), room // (4 * dimension)))


def _power_of_two(most: int) -> int:
    """Rounded down, so that a little more or less free memory seldom changes a result."""
    return 2 ** (max(1, most).bit_length() - 1)
