"""Two pretend GPUs, so that advdim's CUDA branches run on a machine that has none.

    with pretend_gpu() as machine:
        machine.cards[0].capacity = 2**20
        advdim.attack(model, images, device="cuda")

All values stay on the host, and the CPU computes them. Only the rules of a GPU are imitated:

    machine.py   the cards, their memory, and what a wait for the host does
    tensors.py   which device a tensor is on, and what may not be done with it there
    graphs.py    CUDA graphs, their streams and their pools
    private.py   all that needs a private part of PyTorch

It cannot show speed, a kernel's own rounding, a race between streams, or anything inside a backward pass.
The cards draw random numbers from the host's generator, and `torch.compile` changes nothing.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch

from advdim.attacks.engine.graphs import _idle_streams
from pretend_gpu.graphs import Graph, Pool, Stream
from pretend_gpu.machine import Machine
from pretend_gpu.tensors import OnCards

REAL = torch.cuda.is_available()


@contextmanager
def some_gpu():
    """The real one, if there is one."""
    with nullcontext() if REAL else pretend_gpu():
        yield


@contextmanager
def pretend_gpu():
    """Gives the `Machine`. A broken rule fails the test at the end, even if advdim has caught the error."""
    machine = Machine()
    with (
        mock.patch.multiple(torch.cuda, **cuda_functions(machine)),
        mock.patch.object(torch.autocast, "__init__", on_the_host(torch.autocast.__init__)),
        mock.patch.object(torch, "compile", lambda function, **options: function),
        # With these two, optimizers and recurrent layers would go on to ask the real driver.
        mock.patch.object(torch.accelerator, "current_accelerator", lambda check_available=False: None),
        mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False),
        # advdim keeps its streams for the next job, and a real GPU's job must not get a pretend one.
        mock.patch.dict(_idle_streams, clear=True),
        OnCards(machine),
    ):
        yield machine
    assert not machine.violations, machine.violations


def cuda_functions(machine):
    """What takes the place of each name in `torch.cuda`."""
    card = machine.card
    return {
        "is_available": lambda: True,
        "device_count": lambda: len(machine.cards),
        "device": lambda device: machine.using(current=card(device)),
        "get_device_name": lambda device=None: "Pretend GPU",
        "get_device_capability": lambda device=None: card(device).capability,
        "mem_get_info": lambda device=None: (card(device).free, card(device).capacity),
        "memory_allocated": lambda device=None: card(device).allocated,
        "memory_reserved": lambda device=None: card(device).reserved,
        "empty_cache": lambda: None,
        "synchronize": lambda device=None: card(device).check_alive(),
        "get_sync_debug_mode": lambda: machine.sync_debug_mode,
        "set_sync_debug_mode": machine.set_sync_debug_mode,
        "default_generators": [torch.Generator() for _ in machine.cards],
        "get_rng_state": lambda device=None: None,
        "set_rng_state": lambda state, device=None: None,
        "Stream": Stream,
        "stream": lambda stream: machine.using(stream=stream),
        "current_stream": lambda device=None: machine.stream or Stream(device),
        "is_current_stream_capturing": lambda: machine.capturing,
        "graph_pool_handle": Pool,
        "CUDAGraph": partial(Graph, machine),
    }


def on_the_host(start_autocast):
    def start(self, device_type, *arguments, **options):
        start_autocast(self, "cpu", *arguments, **options)

    return start
