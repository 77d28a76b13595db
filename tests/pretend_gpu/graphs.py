"""A pretend CUDA graph repeats the recorded operators on the recorded memory. Like a real one, it runs none
of the Python between them.
"""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from pretend_gpu.private import TorchDispatchMode
from pretend_gpu.tensors import tensors_in


class Stream:
    """All work is done at once, so there is nothing to wait for. It serves as its own event."""

    def __init__(self, device=None):
        self.device = device
        self.workspace = object()  # cuBLAS's, which the graphs that are recorded here replay into

    def record_event(self):
        return self

    def synchronize(self):
        pass


class Pool:
    def __init__(self):
        self.graphs = 0
        self.ended = False  # its last graph was destroyed


class Graph:
    def __init__(self, machine):
        self.machine, self.recorder = machine, None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        machine, pool = self.machine, pool or Pool()
        if not machine.stream:
            machine.forbid("CUDA graphs must be captured on a non-default stream")
        if pool.ended:
            machine.forbid("use_count > 0 INTERNAL ASSERT FAILED: this pool has no live graph")
        self.pool, self.stream, self.workspace = pool, machine.stream, machine.stream.workspace
        pool.graphs += 1
        machine.capturing = True
        self.recorder = Recorder().__enter__()

    def capture_end(self):
        self.recorder.__exit__(None, None, None)
        self.machine.capturing = False
        unwatched(self.recorder.undo)

    def replay(self):
        if not self.recorder:
            self.machine.forbid("Called CUDAGraph::replay without a preceding successful capture")
        if self.workspace is not self.stream.workspace:
            self.machine.forbid("The graph replays into a workspace that was freed with another graph")
        unwatched(self.recorder.replay)

    def reset(self):
        if self.recorder:
            self.recorder = None
            self.stream.workspace = object()
            self.pool.graphs -= 1
            self.pool.ended = not self.pool.graphs

    __del__ = reset


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.before = {}  # each storage that is used, with its earlier bytes; None if the graph made it
        self.random_state = torch.get_rng_state()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for tensor in tensors_in([args, kwargs]):
            if (storage := tensor.untyped_storage()) not in self.before:
                self.before[storage] = storage.clone()
        result = operator(*args, **kwargs)
        outputs = list(tensors_in([result]))
        for tensor in outputs:
            self.before.setdefault(tensor.untyped_storage(), None)
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:  # those launch no kernel
            self.calls.append((operator, pinned(args), pinned(kwargs), pinned(outputs)))
        return result

    def undo(self):
        """A real recording computes nothing."""
        for storage, earlier in self.before.items():
            if earlier is not None:
                storage.copy_(earlier)
        self.before = {}
        torch.set_rng_state(self.random_state)

    def replay(self):
        # No pinned tensor asks for a gradient. But only so does the CPU's LSTM give what its backward needs.
        with torch.enable_grad():
            for operator, args, kwargs, outputs in self.calls:
                result = operator(*args, **kwargs)
                results = [result] if isinstance(result, Tensor) else tensors_in([result])
                for output, values in zip(outputs, results, strict=False):
                    if output.data_ptr() != values.data_ptr():
                        output.copy_(values)


def pinned(value):
    """With each tensor's present address and shape, as a kernel is given them."""
    if isinstance(value, list | tuple):
        return [pinned(item) for item in value]
    if isinstance(value, dict):
        return {name: pinned(item) for name, item in value.items()}
    return value.data if isinstance(value, Tensor) else value


def unwatched(work):
    """Run `work` as a single call of PyTorch's, so that `OnCards` does not look at each of its operators."""
    handle_torch_function(work, ())
