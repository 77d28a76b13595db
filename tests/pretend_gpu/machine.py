"""The state of the pretend machine. Tests may set any public attribute."""

import inspect
import warnings
import weakref
from pathlib import Path
from unittest import mock

import torch

HOST = torch.device("cpu")
SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}
WAITED = "called a synchronizing CUDA operation"


class Card:
    def __init__(self, index):
        self.device = torch.device("cuda", index)
        self.capacity = 2**34  # bytes that other processes leave to this one
        self.allocated = 0
        self.cached = 0  # bytes that PyTorch has taken from the card, and that hold no tensor
        self.refuses = lambda size: False  # whether an allocation fails although it would fit
        self.failures = 0  # allocations that have failed
        self.capability = (9, 0)  # an H100's
        self.fatal_error = None  # once there is one, all further work raises it

    @property
    def reserved(self):
        return self.allocated + self.cached

    @property
    def free(self):
        return self.capacity - self.reserved

    def allocate(self, size):
        if self.allocated + size > self.capacity or self.refuses(size):
            self.failures += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.allocated += size

    def run_out_in(self, function):
        """`function`, such that the first allocation inside it fails, once. `failures` then counts it."""

        def starved(*args, **kwargs):
            with mock.patch.object(self, "refuses", lambda size: not self.failures):
                return function(*args, **kwargs)

        return starved

    def check_alive(self):
        if self.fatal_error:
            raise RuntimeError(f"CUDA error: {self.fatal_error}")


class Machine:
    def __init__(self):
        self.cards = [Card(0), Card(1)]
        self.current = self.cards[0]  # the one that "cuda" stands for
        self.stream = None  # unless it is the default one
        self.capturing = False
        self.sync_debug_mode = 0
        self.violations = []
        self._placed = {}  # by the id of a storage: its card, and a weak reference that gives its bytes back

    def card(self, device):
        """None for a device that is no GPU."""
        if isinstance(device, int):
            return self.cards[device]
        device = torch.device(device or "cuda")
        if device.type != "cuda":
            return None
        return self.current if device.index is None else self.cards[device.index]

    def card_of(self, tensor):
        """None on the host. The storage decides, so that a view is where its base is."""
        card, _ = self._placed.get(id(storage_of(tensor)), (None, None))
        return card

    def place(self, tensor, card):
        """Count a new tensor's memory as the card's, for as long as it lives."""
        storage = storage_of(tensor)
        if storage is None or id(storage) in self._placed:
            return
        key, size = id(storage), storage.nbytes()

        def free(_):
            card.allocated -= size
            del self._placed[key]

        card.allocate(size)
        self._placed[key] = card, weakref.ref(storage, free)

    def using(self, **settings):
        return mock.patch.multiple(self, **settings)

    def set_sync_debug_mode(self, mode):
        self.sync_debug_mode = SYNC_DEBUG_MODES.get(mode, mode)

    def wait_for_host(self):
        if self.capturing:
            self.forbid("CUDA error: operation not permitted when stream is capturing")
        if self.sync_debug_mode == SYNC_DEBUG_MODES["error"]:
            raise RuntimeError(WAITED)
        if self.sync_debug_mode:
            warnings.warn(WAITED, stacklevel=_depth_of_caller())

    def forbid(self, message):
        self.violations.append(message)
        raise RuntimeError(message)


def storage_of(tensor):
    """None for the kinds that have none of their own, such as sparse tensors and those of a tracer."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
        return tensor.untyped_storage()
    return None


def _depth_of_caller():
    """A real warning names the line that waits, which is the first outside this package."""
    frame, depth = inspect.currentframe(), 0
    while Path(frame.f_code.co_filename).parent == Path(__file__).parent:
        frame, depth = frame.f_back, depth + 1
    return depth
