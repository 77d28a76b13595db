"""The CUDA graphs of one job. They share their memory, and live and die together.

No graph may end before the others: destroying one frees cuBLAS's workspace, which all of them replay into.
"""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from advdim.devices import out_of_memory
from advdim.errors import first_line

WAIT_WARNING = "called a synchronizing CUDA operation"  # PyTorch's words
log = logging.getLogger(__name__)
# A job has its stream to itself, so that the end of one inside it or beside it frees no workspace of its own.
# Streams are used again, since cuBLAS keeps a workspace for each that it has seen.
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Graphs:
    def __init__(self) -> None:
        self.steppers: dict[object, Any] = {}  # which hold the buffers that the graphs replay on
        self.open = False  # graphs may be recorded
        self._refused = False
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._pool: Any = None
        self._stream: Any = None

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Graphs are recorded only inside this context, and end with the outermost one."""
        outermost, self.open = not self.open, True
        try:
            yield
        finally:
            if outermost:
                self.open = False
                self.release()

    def release(self) -> None:
        self.steppers.clear()
        if self._graphs:
            for graph in self._graphs:
                graph.reset()
            self._graphs, self._pool = [], None  # a pool with no graph left cannot be used again
            torch.cuda.empty_cache()  # or each job would leave its pool on the card
        if self._stream is not None:
            _idle_streams[self._stream.device].append(self._stream)
            self._stream = None

    def record(self, work: Callable[[], None], device: torch.device) -> torch.cuda.CUDAGraph | None:
        """`torch.cuda.graph` would also empty the allocator's cache, which costs more than the recording."""
        if self._refused:
            return None
        if self._stream is None:
            self._stream = _idle_stream(device)
        stream = self._stream
        if not self._graphs:
            self._pool = torch.cuda.graph_pool_handle()
            _give_workspace(stream, device)
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)  # even one that fails must not end before the others
        try:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            if out_of_memory(error):
                raise
            log.info("CUDA graphs were skipped: %s", first_line(error))
            self._refused = True
            return None
        return graph


def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    try:
        return _idle_streams[device].pop()
    except IndexError:
        return torch.cuda.Stream(device)


def _give_workspace(stream: torch.cuda.Stream, device: torch.device) -> None:
    """So that cuBLAS does not take one from the graphs' pool, and hold on to that."""
    with torch.cuda.stream(stream), torch.enable_grad():
        x = torch.ones(16, 16, device=device, requires_grad=True)
        torch.nn.functional.linear(x, x, x[0]).sum().backward()
    stream.synchronize()


def recordable(work: Callable[[], object], device: torch.device) -> bool:
    """Whether `work` runs on a GPU with no wait for the host, which would abort a recording halfway."""
    if device.type != "cuda":
        return False
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")  # it holds for all threads, so it must not raise
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    wait = next((warning for warning in caught if WAIT_WARNING in str(warning.message)), None)
    if wait:
        log.info("CUDA graphs were skipped: %s:%d waits for the host", wait.filename, wait.lineno)
    return not wait
